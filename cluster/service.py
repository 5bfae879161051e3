"""The cluster as the HTTP server, jobs and monitoring see it.

Only immutable data crosses this interface, and every call that needs the router is awaited. So nothing above depends on
the router being in the same process. Use a `Service` and its streams from one event loop.
"""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..engine.config import Config
from ..engine.request import Request, Update


@dataclass(frozen=True)
class ClusterInfo:
    """What a front end must know for each request, as of one moment."""

    config: Config  # the settings in force, with live changes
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


class UpdateStream(Protocol):
    """One request under way. Its updates wait here, so a slow reader holds up nobody."""

    def __aiter__(self) -> AsyncIterator[list[Update]]:
        """Yield all the updates that have arrived since the last time, until the one with `finish`.

        The first update has the request's trace, and a later one has it again if it has changed.
        """

    def close(self) -> None:
        """Cancel the request if it is still running. Call this on every path: twice does no harm."""


class Service(Protocol):
    @property
    def info(self) -> ClusterInfo:
        """The latest snapshot. Reading it never waits."""

    async def open(self, requests: Sequence[Request]) -> list[UpdateStream]:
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
