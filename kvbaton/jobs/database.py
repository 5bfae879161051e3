"""One job's SQLite file: its schema, and each change to it.

    uploading --start--> running --its last result--> done
                          |   ^--------retry-----------'
                   cancel v   | retry
                        cancelled

A `JobDatabase` is one transaction, and each of its changes is safe to repeat. An item is either in `queue` or in
`results`, so it has exactly one result however its cluster dies. The file has a rollback journal, with which reading
needs no free space.
"""

import secrets
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import msgspec

from ..engine.errors import NotFoundError, RequestError
from ..server.dialects.batch import CANCELLED_ERROR, JobDefaults, build_record
from ..server.json_body import Json
from .job import Item, ItemResult, Job, JobState
from .order import chain_of, rank_of
from .upload import Piece

VERSION = 1
_SCHEMA = f"""
CREATE TABLE job (
    seed INTEGER, created REAL, model TEXT, identity TEXT, state TEXT,
    num_lines INTEGER, num_items INTEGER, num_succeeded INTEGER, num_failed INTEGER
);
CREATE TABLE shared (system TEXT, settings BLOB);
CREATE TABLE items (position INTEGER PRIMARY KEY, line INTEGER UNIQUE, id BLOB, chain BLOB, rank BLOB, raw BLOB);
CREATE INDEX items_by_chain ON items (chain);
CREATE TABLE queue (rank BLOB PRIMARY KEY, position INTEGER) WITHOUT ROWID;
CREATE TABLE results (serial INTEGER PRIMARY KEY AUTOINCREMENT, position INTEGER UNIQUE, failed INTEGER, outcome BLOB);
PRAGMA user_version = {VERSION}
"""
# Only a job that has used an adapter has this table.
_ADAPTERS_SCHEMA = "CREATE TABLE IF NOT EXISTS adapters (name TEXT PRIMARY KEY, digest TEXT)"
_NEIGHBOURS = """
SELECT * FROM (SELECT chain, rank FROM items WHERE chain <= :chain ORDER BY chain DESC LIMIT 1) UNION ALL
SELECT * FROM (SELECT chain, rank FROM items WHERE chain > :chain ORDER BY chain LIMIT 1)
"""
_QUEUED = """
SELECT queue.rank, position, raw FROM queue JOIN items USING (position) WHERE queue.rank > ? ORDER BY queue.rank
"""
# Each row begins with the cursor that follows it.
_RESULTS = {
    "input": """SELECT position + 1, position, line, id, failed, outcome FROM items LEFT JOIN results USING (position)
                WHERE position >= ? ORDER BY position""",
    "finished": """SELECT serial, position, line, id, failed, outcome FROM results JOIN items USING (position)
                   WHERE serial > ? ORDER BY serial""",
}
_PAGE_ROWS = 256
_PAGE_BYTES = 1 << 20
_BUSY_S = 10  # how long to wait for another cluster's transaction

ResultOrder = Literal["input", "finished"]
Access = Literal["read", "write", "create", "overwrite"]
D = TypeVar("D", bound="JobDatabase")


class UnreadableError(RequestError):
    """A stored file is damaged, or is from a later release. It can only be deleted."""

    @classmethod
    def for_later_format(cls, name: str, version: int, last_known: int) -> Self:
        return cls(f"{name} is in format {version}, and this kvbaton reads up to {last_known}: upgrade kvbaton")


def no_such_job(job_id: str) -> NotFoundError:
    return NotFoundError(f"there is no job {job_id[:100]!r}")


@dataclass(frozen=True)
class ResultPage:
    job: Job
    records: list[Json]
    cursor: int  # asks for the next page


class JobDatabase:
    def __init__(self, job_id: str, connection: sqlite3.Connection) -> None:
        self._id = job_id
        self._execute = connection.execute

    # Reading.

    def version(self) -> int:
        """The file's format, or 0 if the file has no tables yet. Raises UnreadableError at a later release's."""
        version: int = self._execute("PRAGMA user_version").fetchone()[0]
        if version > VERSION:
            raise UnreadableError.for_later_format(self._id, version, VERSION)
        return version

    def job(self) -> Job:
        return Job(self._id, self._adapters(), *self._execute("SELECT * FROM job").fetchone())

    def defaults(self) -> JobDefaults:
        system, settings = self._execute("SELECT * FROM shared").fetchone()
        return JobDefaults(system, msgspec.json.decode(settings))

    def queued(self, after_rank: bytes) -> list[Item]:
        """The next page of the queue."""
        with closing(self._execute(_QUEUED, (after_rank,))) as rows:
            return [Item(*row) for row in first_page(rows)]

    def results(self, order: ResultOrder, cursor: int) -> ResultPage:
        """In input order, a page ends at an item with no result yet, unless the job has been cancelled."""
        job = self.job()
        records = []
        with closing(self._execute(_RESULTS[order], (cursor,))) as rows:
            for next_cursor, position, line_number, raw_id, failed, stored in first_page(rows):
                if stored is not None:
                    content = msgspec.json.decode(stored)
                elif job.state == "cancelled":
                    content = CANCELLED_ERROR
                    failed = True
                else:
                    break
                records.append(build_record(position, line_number, msgspec.json.decode(raw_id), content, failed=failed))
                cursor = next_cursor
        return ResultPage(job, records, cursor)

    # Uploading.

    def create(self, model: str, identity: str, defaults: JobDefaults) -> Job:
        """Make the tables. If they are here already, they must be for the same job."""
        if not self.version():
            for statement in _SCHEMA.split(";"):
                self._execute(statement)
            row = (secrets.randbits(62), time.time(), model, identity)
            self._execute("INSERT INTO job VALUES (?, ?, ?, ?, 'uploading', 0, 0, 0, 0)", row)
            self._execute("INSERT INTO shared VALUES (?, ?)", (defaults.system, msgspec.json.encode(defaults.settings)))
        elif self.job().identity != identity or self.defaults() != defaults:
            raise self._key_was_reused("another model, system prompt or settings")
        return self.job()

    def add(self, piece: Piece) -> Job:
        """Store a piece of the upload. Any part of it that is here already must be the same."""
        job = self.job()
        if piece.start > job.num_lines:
            raise RequestError(f"{job.id} has {job.num_lines} lines, so a piece cannot start after {piece.start}")
        query = "SELECT line, raw FROM items WHERE line > ? AND line <= ? ORDER BY line"
        stored = self._execute(query, (piece.start, piece.end)).fetchall()
        repeated = [(line.number, line.raw) for line in piece.lines if line.number <= job.num_lines]
        extends_finished_upload = piece.end > job.num_lines and job.state != "uploading"
        if stored != repeated or extends_finished_upload:
            raise self._key_was_reused("other items")

        new_lines = piece.lines[len(repeated) :]
        for position, line in enumerate(new_lines, job.num_items):
            chain = chain_of(line.prompt)
            rank = rank_of(position, chain, self._neighbours(chain))
            row = (position, line.number, line.item_id, chain, rank, line.raw)
            self._execute("INSERT INTO items VALUES (?, ?, ?, ?, ?, ?)", row)
            self._execute("INSERT INTO queue VALUES (?, ?)", (rank, position))
        update = "UPDATE job SET num_lines = max(num_lines, ?), num_items = num_items + ?"
        self._execute(update, (piece.end, len(new_lines)))
        return self.job()

    def start(self, num_lines: int) -> Job:
        """End the upload, if all of it has arrived."""
        job = self.job()
        if num_lines != job.num_lines:
            raise self._key_was_reused(f"{job.num_lines} lines, not {num_lines}")
        if job.state == "uploading":
            self._set_state_from_queue()
        return self.job()

    # Running.

    def pin_adapters(self, digests: Mapping[str, str]) -> Job:
        """Tie each name to its digest for the rest of the job, unless it is tied already."""
        self._execute(_ADAPTERS_SCHEMA)
        for name, digest in digests.items():
            self._execute("INSERT OR IGNORE INTO adapters VALUES (?, ?)", (name, digest))
        return self.job()

    def add_results(self, seed: int, results: Sequence[ItemResult]) -> bool:
        """Store results, unless the job with this seed has been cancelled or replaced. Returns whether it runs on."""
        job = self.job()
        if job.state != "running" or job.seed != seed:
            return False
        if not results:
            return True
        for result in results:
            dequeued = self._execute("DELETE FROM queue WHERE rank = ?", (result.item.rank,))
            if dequeued.rowcount:
                row = (result.item.position, result.failed, msgspec.json.encode(result.content))
                self._execute("INSERT INTO results VALUES (NULL, ?, ?, ?)", row)
                counter = "num_failed" if result.failed else "num_succeeded"
                self._execute(f"UPDATE job SET {counter} = {counter} + 1")
        self._set_state_from_queue()
        return self.job().state == "running"

    def cancel(self) -> Job:
        self._require_whole_upload()
        if self.job().state == "running":
            self._set_state("cancelled")
        return self.job()

    def retry(self) -> Job:
        """Queue the failed items again, and go on with those that a cancellation left."""
        self._require_whole_upload()
        self._execute("INSERT INTO queue SELECT rank, position FROM results JOIN items USING (position) WHERE failed")
        self._execute("DELETE FROM results WHERE failed")
        self._execute("UPDATE job SET num_failed = 0")
        self._set_state_from_queue()
        return self.job()

    def _adapters(self) -> dict[str, str]:
        if self._execute("SELECT * FROM sqlite_master WHERE name = 'adapters'").fetchone() is None:
            return {}
        return dict(self._execute("SELECT name, digest FROM adapters"))

    def _neighbours(self, chain: bytes) -> Iterable[tuple[bytes, bytes]]:
        if not chain:  # a prompt shorter than one chunk shares nothing
            return ()
        return self._execute(_NEIGHBOURS, {"chain": chain})

    def _set_state_from_queue(self) -> None:
        [(has_queued_items,)] = self._execute("SELECT EXISTS (SELECT * FROM queue)")
        self._set_state("running" if has_queued_items else "done")

    def _set_state(self, state: JobState) -> None:
        self._execute("UPDATE job SET state = ?", (state,))

    def _require_whole_upload(self) -> None:
        if self.job().state == "uploading":
            raise RequestError(f"the upload of {self._id} has not finished: submit it again with its key, or delete it")

    def _key_was_reused(self, difference: str) -> RequestError:
        remedy = "use another idempotency key, or delete that job"
        return RequestError(f"{self._id} was submitted with {difference}: {remedy}")


@contextmanager
def transaction(job_id: str, path: Path, access: Access, database_type: type[D]) -> Iterator[D]:
    """Open a job's file, and commit on the way out, or roll back at an error.

    To "overwrite" keeps no journal on disk, and so needs no free space. It is only for a change within one row.
    """
    creating = access == "create"
    if not creating and not path.exists():
        raise no_such_job(job_id)
    uri = f"{path.as_uri()}?mode={'rwc' if creating else 'rw'}"
    try:
        with closing(sqlite3.connect(uri, _BUSY_S, isolation_level=None, uri=True)) as connection, connection:
            if access == "overwrite":
                connection.execute("PRAGMA journal_mode = MEMORY")
            connection.execute("BEGIN DEFERRED" if access == "read" else "BEGIN IMMEDIATE")
            database = database_type(job_id, connection)
            if not database.version() and not creating:  # its creation was cut short
                raise no_such_job(job_id)
            yield database
    except sqlite3.DatabaseError as error:
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if primary_code == sqlite3.SQLITE_FULL and creating and not path.stat().st_size:  # no list would show it
            path.unlink()
        if primary_code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise UnreadableError(f"{path} is damaged: {error}") from None
        raise


def first_page(rows: Iterable[Any]) -> Iterator[Any]:
    """As many rows as are cheap to hold. The last column is the large one."""
    num_bytes = 0
    for num_rows, row in enumerate(rows, 1):
        yield row
        num_bytes += len(row[-1] or b"")
        if num_rows == _PAGE_ROWS or num_bytes >= _PAGE_BYTES:
            return
