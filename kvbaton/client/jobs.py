"""Jobs as the client sees them. The logic is in `Upload` and `AsyncJob`; `Job` runs it for callers who do not await."""

import asyncio
import json
import secrets
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Protocol, Self, TypeVar
from urllib.parse import quote

from ..engine.errors import KvbatonError, NotFoundError, RequestError, UnavailableError
from .connection import Connection, error_from
from .results import Piece

T = TypeVar("T")
# A prompt, an object with `prompt` or `messages` and perhaps `id` and settings, or a line of a JSONL file.
Item = str | Sequence[int] | Sequence[Mapping[str, Any]] | Mapping[str, Any] | bytes

_PIECE_LINES, _PIECE_BYTES = 1000, 256 << 10
_FIRST_POLL_S, _LAST_POLL_S = 0.02, 0.5
_ABANDON_S = 2


@dataclass(frozen=True)
class JobProgress:
    """Where a job stood when the cluster last spoke of it."""

    state: Literal["uploading", "running", "paused", "done", "cancelled", "unreadable"]
    reason: str | None  # why it is paused or unreadable
    total: int
    succeeded: int
    failed: int
    model: str
    created: float  # in seconds since 1970

    @property
    def finished(self) -> int:
        return self.succeeded + self.failed


@dataclass(frozen=True)
class JobResult(Piece):
    """One item's whole answer, or else its `error`, with no text and "error" as its `finish_reason`."""

    index: int
    id: Any  # as the item gave it
    error: KvbatonError | None
    record: dict[str, Any] = field(repr=False)  # as `kvbaton submit` writes it, with every choice


Watcher = Callable[[JobProgress], object]


class AsyncJob:
    """A job on a cluster. It goes on whatever becomes of this object or this process."""

    def __init__(self, connection: Connection, description: Mapping[str, Any]) -> None:
        self.id: str = description["id"]
        self._connection = connection
        self._note(description)

    def __repr__(self) -> str:
        return f"<{self.id}: {self._seen.state}, {self._seen.finished} of {self._seen.total} finished>"

    async def progress(self) -> JobProgress:
        return await self._call("GET")

    async def results(
        self, *, ordered: bool = True, on_progress: Watcher | None = None
    ) -> AsyncGenerator[JobResult, None]:
        """One result for each item, in input order or as they finish. Leaving early leaves the job running.

        It waits for items that have not finished, but raises UnavailableError with the reason if the job is paused.
        """
        async with aclosing(self._pages(ordered)) as pages:
            async for page in pages:
                for result in self._unpack(page, on_progress):
                    yield result

    async def cancel(self) -> JobProgress:
        """Stop the job, keeping the results that it has."""
        return await self._call("POST", "/cancel")

    async def retry(self) -> JobProgress:
        """Run again the items that failed, and those that a cancellation left."""
        return await self._call("POST", "/retry")

    async def delete(self) -> None:
        """Stop the job, and remove it with its results."""
        await self._connection.call("DELETE", _path(self.id))

    async def _pages(self, ordered: bool) -> AsyncGenerator[list[Any], None]:
        """One page for each poll, even if it is empty."""
        cursor, pause_s = 0, _FIRST_POLL_S
        while True:
            query = f"order={'input' if ordered else 'finished'}&cursor={cursor}"
            page = await self._connection.call("GET", f"{_path(self.id)}/results?{query}")
            seen, cursor = self._note(page["job"]), page["cursor"]
            yield page["results"]
            if page["results"]:
                pause_s = _FIRST_POLL_S
            elif seen.state in ("done", "cancelled"):
                return
            elif seen.state != "running":
                raise UnavailableError(f"{self.id} is {seen.state}: {seen.reason or 'not all of its items have come'}")
            else:
                pause_s = min(2 * pause_s, _LAST_POLL_S)
            if seen.state == "running" and len(page["results"]) < 100:  # otherwise more are probably waiting
                await asyncio.sleep(pause_s)

    def _unpack(self, page: list[Any], on_progress: Watcher | None) -> Iterable[JobResult]:
        if on_progress:
            on_progress(self._seen)
        return map(_result, page)

    async def _call(self, method: str, action: str = "", body: Mapping[str, Any] | bytes | None = None) -> JobProgress:
        return self._note(await self._connection.call(method, _path(self.id) + action, body))

    def _note(self, description: Mapping[str, Any]) -> JobProgress:
        self._seen = JobProgress(**{known.name: description[known.name] for known in fields(JobProgress)})
        return self._seen


class Waiter(Protocol):
    def __call__(self, work: Coroutine[Any, Any, T], /) -> T: ...


class Job:
    """A job on a cluster. It goes on whatever becomes of this object or this process."""

    def __init__(self, job: AsyncJob, wait: Waiter) -> None:
        self.id = job.id
        self._job, self._wait = job, wait

    def __repr__(self) -> str:
        return repr(self._job)

    def progress(self) -> JobProgress:
        return self._wait(self._job.progress())

    def results(self, *, ordered: bool = True, on_progress: Watcher | None = None) -> Generator[JobResult, None, None]:
        """One result for each item, in input order or as they finish. Leaving early leaves the job running.

        It waits for items that have not finished, but raises UnavailableError with the reason if the job is paused.
        """
        pages = self._job._pages(ordered)

        async def next_page() -> list[Any] | None:
            return await anext(pages, None)

        while (page := self._wait(next_page())) is not None:
            yield from self._job._unpack(page, on_progress)

    def cancel(self) -> JobProgress:
        """Stop the job, keeping the results that it has."""
        return self._wait(self._job.cancel())

    def retry(self) -> JobProgress:
        """Run again the items that failed, and those that a cancellation left."""
        return self._wait(self._job.retry())

    def delete(self) -> None:
        """Stop the job, and remove it with its results."""
        self._wait(self._job.delete())


class Upload:
    """A job on its way up. The caller feeds it, so that the user's iterable runs in the user's own thread."""

    def __init__(self, job: AsyncJob, max_piece_bytes: int, resumable: bool) -> None:
        self._job, self._max_piece_bytes, self._resumable = job, max_piece_bytes, resumable
        self._lines: list[bytes] = []
        self._num_bytes = self._num_sent = 0

    @classmethod
    async def begin(
        cls, connection: Connection, items: object, system: str | None, key: str | None, settings: Mapping[str, Any]
    ) -> Self:
        if isinstance(items, (str, bytes, Mapping)):
            raise RequestError("a job takes a list or another iterable of items: put a single one in a list")
        body = {
            "system": system,
            "settings": {"return_token_ids": True, **settings},
            "idempotency_key": secrets.token_hex() if key is None else key,  # so that this call is safe to repeat
        }
        created = await connection.call("POST", "/jobs", body)
        return cls(AsyncJob(connection, created), created["max_piece_bytes"], resumable=key is not None)

    def add(self, item: Item) -> bool:
        """Returns whether it is time to `send`."""
        try:
            line = item.removesuffix(b"\n") if isinstance(item, bytes) else json.dumps(item, default=_plain).encode()
            if b"\n" in line:
                raise ValueError("it has more than one line")
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"item {self._num_sent + len(self._lines)} is not one JSON value: {error}") from None
        self._lines.append((line + b"\n")[: self._max_piece_bytes])  # the server fails a line that fills a piece
        self._num_bytes += len(line) + 1
        return len(self._lines) == _PIECE_LINES or self._num_bytes >= min(_PIECE_BYTES, self._max_piece_bytes)

    async def send(self) -> None:
        lines, over = self._lines, self._num_bytes > self._max_piece_bytes
        self._lines, self._num_bytes = [], 0
        for piece in filter(None, [lines[:-1], lines[-1:]] if over else [lines]):
            await self._job._call("PUT", f"/items?start={self._num_sent}", b"".join(piece))
            self._num_sent += len(piece)

    async def finish(self) -> AsyncJob:
        await self.send()
        await self._job._call("POST", "/start", {"lines": self._num_sent})
        return self._job

    async def abandon(self) -> None:
        """Remove what was sent, unless a key lets the user come back to it. If it stays, it shows as uploading."""
        if not self._resumable:
            with suppress(KvbatonError, TimeoutError):
                await asyncio.wait_for(self._job.delete(), _ABANDON_S)


async def find_job(connection: Connection, job_id: str) -> AsyncJob:
    return AsyncJob(connection, await connection.call("GET", _path(job_id)))


async def list_jobs(connection: Connection) -> list[AsyncJob]:
    return [AsyncJob(connection, description) for description in (await connection.call("GET", "/jobs"))["jobs"]]


def _path(job_id: str) -> str:
    if not job_id.startswith("job-") or "/" in job_id:  # or it could name another route
        raise NotFoundError(f"there is no job {job_id!r}")
    return f"/jobs/{quote(job_id, errors='replace')}"


def _plain(value: Any) -> Any:
    """What `json` does not know by itself: other mappings, and numpy's arrays and numbers."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def _result(record: dict[str, Any]) -> JobResult:
    if record["error"]:
        answer, error = Piece("", "", [], [], None, "error", None, None), error_from(record["error"])
    else:
        answer, error = Piece.parse(record["response"]["body"]), None
    return JobResult(**vars(answer), index=record["index"], id=record["id"], error=error, record=record)
