"""The cluster as a front end sees it: the router's `Service`, and the `Records` that all front ends share.

Only immutable data crosses these interfaces, and every call that needs the head is awaited. So nothing above depends on
which process the head is. Use them and their streams from one event loop.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..engine.config import Config
from ..engine.request import Request, Trace, Update


@dataclass(frozen=True)
class ClusterInfo:
    """What a front end must know for each request, as of one moment."""

    config: Config  # a front end has the one that it started with, so only `status` tells of live keys
    ready: bool  # whether requests can be served
    max_model_len: int | None  # the most tokens in prompt and output together; None until a worker has joined
    batch_capacity: int  # the sum of the workers' `max_batch`
    adapters: Mapping[str, str] = field(default_factory=dict)  # the digest for `Request.adapter`, by served name


@dataclass(frozen=True)
class Histogram:
    bounds_ms: tuple[int, ...]
    counts: tuple[int, ...]  # for each bound, the samples up to it and above the one before; then all the rest
    sum_ms: float


@dataclass(frozen=True)
class LatencyHistograms:
    """The latencies of interactive requests since the router started."""

    first_token: Histogram
    gap: Histogram
    queue: Histogram
    prefill: Histogram
    handoff: Histogram
    whole: Histogram


@dataclass(frozen=True)
class LogLine:
    time: float  # seconds since the epoch
    level: str
    message: str


@dataclass(frozen=True)
class LogExcerpt:
    lines: list[LogLine]
    missed: int  # lines that were dropped before they were asked for
    cursor: str  # asks for what follows these lines


@dataclass(frozen=True)
class StoredResponse:
    """Both parts are JSON, which only a front end reads."""

    body: bytes
    history: bytes = b""  # all the items that led to it


@dataclass(frozen=True)
class RequestRecord:
    """How a request over HTTP ended, and where its time went. It has none of its text."""

    id: str  # as the log has it
    response_id: str | None  # in the body, which may say more
    request_id: str | None  # from the client's `X-Request-Id`
    time: float  # of its end, in seconds since the epoch
    path: str
    outcome: str  # its choices' finish reasons, or "cancelled", "error" or "refused"
    reason: str | None = None  # for the last two
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    total_ms: float = 0.0
    trace: Trace = Trace()  # noqa: RUF009 (it is frozen)


class UpdateStream(Protocol):
    """One request under way. Its first update has the trace, and a later one has it again if it has changed."""

    async def follow(self, take: Callable[[Update], bool]) -> None:
        """Pass each update to `take` as it arrives, until that returns False or raises. It must by the last one.

        `take` runs among other streams' updates, so it has to be quick, and must not call the service or `close`.
        Updates that nobody has taken wait for the next call.
        """

    def close(self) -> None:
        """Cancel the request if it is still running. Call this on every path: twice does no harm."""


class Service(Protocol):
    @property
    def info(self) -> ClusterInfo:
        """The latest snapshot. Reading it never waits."""

    async def open(self, requests: Sequence[Request]) -> Sequence[UpdateStream]:
        """Start all of the requests or none: raises RequestError, OverloadedError or UnavailableError.

        A call that is cancelled leaves no request running, since its caller gets no stream to close. Background
        requests do not count against the queue limits, so their sender must bound them.
        """

    async def status(self) -> dict[str, Any]:
        """The body of `GET /status`, made anew for each call."""

    async def latencies(self) -> LatencyHistograms: ...

    async def apply(self, changes: Mapping[str, Any]) -> None:
        """Change `ratio`, `workers`, `slo` or `adapters` live. It returns once every worker holds the adapters.

        Raises ConfigError, changing nothing, for any other key, or for an adapter that cannot be served.
        """


class Records(Protocol):
    """What is remembered for all front ends alike, until the head restarts."""

    async def read_log(self, cursor: str) -> LogExcerpt: ...

    def note_request(self, record: RequestRecord) -> None:
        """The oldest leave to make room. A refusal is counted too."""

    async def find_request(self, any_id: str) -> RequestRecord | None:
        """The latest that has this for any of its ids."""

    async def recent_requests(self, count: int) -> list[RequestRecord]:
        """The latest first."""

    async def store_response(self, response_id: str, response: StoredResponse) -> None:
        """The least recently used leave to make room."""

    async def find_response(self, response_id: str, with_history: bool) -> StoredResponse | None: ...

    async def delete_response(self, response_id: str) -> bool:
        """Returns whether it was there."""
