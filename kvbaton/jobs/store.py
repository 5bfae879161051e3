"""The folder of jobs, with a SQLite file and a lock file for each.

Every operation on a job is one transaction of its `JobDatabase`. Nothing is remembered between them, so clusters may
share the folder. With a file for each job, deleting one needs no free space.
"""

import fcntl
import hashlib
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, TypeVar

from ..engine.errors import DiskFullError
from ..server.dialects.batch import JobDefaults
from .batch_database import BATCH_ID_PATTERN, BATCH_ID_PREFIX, BatchDatabase
from .database import Access, JobDatabase, ResultOrder, ResultPage, no_such_job, transaction
from .folder import Folder
from .job import Item, ItemResult, Job
from .upload import Piece

T = TypeVar("T")

_JOB_ID = re.compile(f"job-[0-9a-f]{{16}}|{BATCH_ID_PATTERN}")


class JobStore:
    """Any trouble with the disk is an UnavailableError, after which nothing has changed."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    # Uploading.

    async def create(self, key: str | None, model: str, identity: str, defaults: JobDefaults) -> Job:
        """The id comes from the idempotency key, so a key that has been used finds its job."""
        key_bytes = secrets.token_bytes() if key is None else key.encode()
        job_id = "job-" + hashlib.sha256(key_bytes).hexdigest()[:16]
        await self._folder.make()
        return await self._transact(job_id, "create", lambda database: database.create(model, identity, defaults))

    async def add(self, job_id: str, piece: Piece) -> Job:
        return await self._transact(job_id, "write", lambda database: database.add(piece))

    async def start(self, job_id: str, num_lines: int) -> Job:
        return await self._transact(job_id, "write", lambda database: database.start(num_lines))

    # Running.

    async def claim(self, job_id: str) -> BinaryIO | None:
        """The right to run a job, unless another has it. It lasts until this file is closed or this process dies."""
        return await self._folder.run(lambda: self._try_lock(job_id, fcntl.LOCK_EX))

    async def is_claimed(self, job_id: str) -> bool:
        def probe() -> bool:
            lock = self._try_lock(job_id, fcntl.LOCK_SH)
            if lock is None:
                return True
            lock.close()
            return False

        return await self._folder.run(probe)

    async def defaults(self, job_id: str) -> JobDefaults:
        return await self._transact(job_id, "read", lambda database: database.defaults())

    async def queued(self, job_id: str, after_rank: bytes) -> list[Item]:
        return await self._transact(job_id, "read", lambda database: database.queued(after_rank))

    async def pin_adapters(self, job_id: str, digests: Mapping[str, str]) -> Job:
        return await self._transact(job_id, "write", lambda database: database.pin_adapters(digests))

    async def commit(self, job: Job, results: Sequence[ItemResult]) -> bool:
        """Store the results, if there are any, and return whether the job is still running."""
        access: Access = "write" if results else "read"
        return await self._transact(job.id, access, lambda database: database.add_results(job.seed, results))

    # What users ask for.

    async def ids(self) -> list[str]:
        return await self._folder.run(lambda: [path.stem for path in self._folder.path.glob("job-*.sqlite")])

    async def read(self, job_id: str) -> Job:
        return await self._transact(job_id, "read", JobDatabase.job)

    async def results(self, job_id: str, order: ResultOrder, cursor: int) -> ResultPage:
        return await self._transact(job_id, "read", lambda database: database.results(order, cursor))

    async def cancel(self, job_id: str) -> Job:
        try:
            return await self._transact(job_id, "write", JobDatabase.cancel)
        except DiskFullError:
            return await self._transact(job_id, "overwrite", JobDatabase.cancel)

    async def retry(self, job_id: str) -> Job:
        return await self._transact(job_id, "write", JobDatabase.retry)

    async def delete(self, job_id: str) -> None:
        def remove_files() -> None:
            try:
                self._path(job_id, ".sqlite").unlink()
            except (FileNotFoundError, NotADirectoryError):
                raise no_such_job(job_id) from None
            for suffix in (".sqlite-journal", ".lock"):
                self._path(job_id, suffix).unlink(missing_ok=True)

        await self._folder.run(remove_files)

    async def _transact(self, job_id: str, access: Access, operation: Callable[[JobDatabase], T]) -> T:
        database_type = BatchDatabase if job_id.startswith(BATCH_ID_PREFIX) else JobDatabase

        def run() -> T:
            with transaction(job_id, self._path(job_id, ".sqlite"), access, database_type) as database:
                return operation(database)

        return await self._folder.run(run)

    def _path(self, job_id: str, suffix: str) -> Path:
        if not _JOB_ID.fullmatch(job_id):  # an id comes from a URL, and must not lead out of the folder
            raise no_such_job(job_id)
        return self._folder.path / f"{job_id}{suffix}"

    def _try_lock(self, job_id: str, mode: int) -> BinaryIO | None:
        lock = self._path(job_id, ".lock").open("a+b")
        try:
            fcntl.flock(lock, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            return None
        return lock
