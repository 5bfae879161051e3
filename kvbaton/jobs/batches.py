"""The batches in the folder of jobs: making one from an uploaded file, and reading its output files.

A batch is published with all of its items in it, so there is no moment at which it is accepted and not yet stored.
From then on it is a job like any other, and needs its input file no more.
"""

import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, cast

from ..engine.config import Limits
from ..engine.errors import DiskFullError, NotFoundError, RequestError, UnavailableError
from ..server.dialects.batch import JobDefaults
from .batch_database import BATCH_ID_PATTERN, BATCH_ID_PREFIX, Batch, BatchDatabase, BatchTerms, OutputKind
from .database import Access, UnreadableError, transaction
from .files import File, FileStore, expiry_time, has_expired, no_such_file
from .folder import Folder
from .paging import STAMP_PATTERN, new_stamp
from .upload import read_pieces

T = TypeVar("T")

# When the batch ended, which batch it is, and which of its files.
_OUTPUT_ID = re.compile(f"file-[0-9a-f]{{16}}(?P<stamp>{STAMP_PATTERN})-(?P<kind>output|error)")


def output_ids(batch: Batch) -> dict[OutputKind, str]:
    """The ids of the output files that a batch has now."""
    if batch.ended_at is None or has_expired(expiry_time(batch.ended_at, batch.terms.output_lifetime_s)):
        return {}
    stamp = batch.job.id.removeprefix(BATCH_ID_PREFIX)
    return {kind: f"file-{batch.ended_ns:016x}{stamp}-{kind}" for kind in batch.output_sizes}


def is_output_id(file_id: str) -> bool:
    return _OUTPUT_ID.fullmatch(file_id) is not None


class BatchStore:
    def __init__(self, folder: Folder, uploads: FileStore) -> None:
        self._folder = folder
        self._uploads = uploads

    async def create(self, terms: BatchTerms, model: str, identity: str, limits: Limits) -> Batch:
        batch_id = BATCH_ID_PREFIX + new_stamp(time.time_ns())

        def write(path: Path) -> None:
            with (
                self._uploads.open(terms.input_file_id) as (_, content),
                transaction(batch_id, path, "create", BatchDatabase) as database,
            ):
                job = database.create(model, identity, JobDefaults(system=None, settings={}))
                database.make_batch(terms)
                for piece in read_pieces(content, limits):
                    job = database.add(piece)
                if not job.num_items:
                    raise RequestError(f"{terms.input_file_id} has no requests: write one on each line")
                database.start(job.num_lines)

        await self._folder.publish(self._path(batch_id).name, write)
        return await self.read(batch_id)

    async def ids(self) -> list[str]:
        pattern = f"{BATCH_ID_PREFIX}*.sqlite"
        return await self._folder.run(lambda: [path.stem for path in self._folder.path.glob(pattern)])

    async def read(self, batch_id: str) -> Batch:
        return await self.transact(batch_id, "read", BatchDatabase.batch)

    async def cancel(self, batch_id: str) -> Batch:
        try:
            await self.transact(batch_id, "write", BatchDatabase.cancel)
        except DiskFullError:
            await self.transact(batch_id, "overwrite", BatchDatabase.cancel)
        return await self.read(batch_id)

    async def transact(self, batch_id: str, access: Access, operation: Callable[[BatchDatabase], T]) -> T:
        def run() -> T:
            with transaction(batch_id, self._path(batch_id), access, BatchDatabase) as database:
                return operation(database)

        return await self._folder.run(run)

    def _path(self, batch_id: str) -> Path:
        if not re.fullmatch(BATCH_ID_PATTERN, batch_id):  # an id comes from a URL, and must not lead out of the folder
            raise NotFoundError(f"there is no batch {batch_id[:100]!r}")
        return self._folder.path / f"{batch_id}.sqlite"


class OutputFiles:
    """The output and error files of all batches, with the methods that `FileStore` has for uploaded ones."""

    def __init__(self, batches: BatchStore) -> None:
        self._batches = batches

    async def ids(self) -> list[str]:
        file_ids: list[str] = []
        for batch_id in await self._batches.ids():
            with suppress(NotFoundError, UnreadableError):
                file_ids += output_ids(await self._batches.read(batch_id)).values()
        return file_ids

    async def describe(self, file_id: str) -> File:
        batch, kind = await self._transact(file_id, "read", lambda database, kind: (database.batch(), kind))
        num_bytes = batch.output_sizes[kind] or await self._measure(file_id)
        assert batch.ended_at is not None
        expires_at = expiry_time(batch.ended_at, batch.terms.output_lifetime_s)
        return File(file_id, f"{batch.job.id}_{kind}.jsonl", "batch_output", num_bytes, batch.ended_at, expires_at)

    async def content(self, file_id: str) -> AsyncIterator[bytes]:
        cursor = 0

        def read_page(database: BatchDatabase, kind: OutputKind) -> tuple[bytes, int]:
            return database.output_page(kind, cursor)

        while True:
            lines, cursor = await self._transact(file_id, "read", read_page)
            if not lines:
                return
            yield lines

    async def delete(self, file_id: str) -> None:
        await self._transact(file_id, "write", BatchDatabase.delete_output)

    async def _measure(self, file_id: str) -> int:
        num_bytes = 0
        async for lines in self.content(file_id):
            num_bytes += len(lines)
        with suppress(UnavailableError):  # reading must need no free space
            await self._transact(file_id, "write", lambda database, kind: database.set_output_size(kind, num_bytes))
        return num_bytes

    async def _transact(self, file_id: str, access: Access, operation: Callable[[BatchDatabase, OutputKind], T]) -> T:
        """Work on the file's batch, provided that it still has this file."""
        parts = _OUTPUT_ID.fullmatch(file_id)
        assert parts is not None
        kind = cast(OutputKind, parts["kind"])

        def run(database: BatchDatabase) -> T:
            if output_ids(database.batch()).get(kind) != file_id:
                raise no_such_file(file_id)
            return operation(database, kind)

        try:
            return await self._batches.transact(BATCH_ID_PREFIX + parts["stamp"], access, run)
        except NotFoundError:
            raise no_such_file(file_id) from None
