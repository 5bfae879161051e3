"""The times of interactive requests as the router sees them, and how many of those keep `slo`.

A wait that is still going on counts too, once it is past its limit: streams that have stopped give no other sample.
"""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterable
from itertools import chain
from typing import Any

from ...engine.config import Slo
from ...engine.request import Failure
from ..service import Histogram, LatencyHistograms
from .request_state import RequestState

_BOUNDS_MS = (5, 10, 20, 35, 50, 75, 100, 200, 500, 1000, 2000, 3000, 5000, 10_000, 30_000, 60_000, 300_000)
_PERCENTILES = (50, 90, 99)
_WINDOW_MS = 60_000
_WINDOW_SAMPLES = 10_000
_WAITING_MS = 1000  # a stream that has had no token for this long, and for `slo.gap_ms`, is waiting


class Latency:
    """One kind of latency: recent samples for percentiles, and a histogram of all samples."""

    def __init__(self) -> None:
        self.open_waits_ms: list[float] = []
        self._counts = [0] * (len(_BOUNDS_MS) + 1)
        self._sum_ms = 0.0
        self._recent: deque[tuple[float, float]] = deque(maxlen=_WINDOW_SAMPLES)  # (when, how long), for each token

    def observe(self, elapsed_ms: float, now_ms: float, times: int = 1) -> None:
        self._counts[bisect_left(_BOUNDS_MS, elapsed_ms)] += times
        self._sum_ms += elapsed_ms * times
        self._recent.extend([(now_ms, elapsed_ms)] * times)

    def percentiles(self, now_ms: float) -> dict[str, float | None]:
        """Each percentile over the last minute, or None if that had no samples."""
        ended = (elapsed_ms for at_ms, elapsed_ms in self._recent if at_ms > now_ms - _WINDOW_MS)
        recent = sorted(chain(ended, self.open_waits_ms))
        if not recent:
            return {f"p{percent}": None for percent in _PERCENTILES}
        return {f"p{percent}": round(recent[len(recent) * percent // 100], 1) for percent in _PERCENTILES}

    def histogram(self) -> Histogram:
        return Histogram(_BOUNDS_MS, tuple(self._counts), self._sum_ms)


class TimedStream:
    """What is needed to time one request."""

    __slots__ = ("arrival_ms", "background", "had_first_token", "is_late", "last_update_ms", "state")

    def __init__(self, state: RequestState, resumed: bool, now_ms: float) -> None:
        request = state.request
        self.state = state
        self.background = request.background
        self.had_first_token = request.is_beam_step or (resumed and bool(request.output))
        self.arrival_ms = self.last_update_ms = now_ms
        self.is_late = False  # it has broken a limit of `slo`


class Latencies:
    def __init__(self) -> None:
        self.first_token, self.gap = Latency(), Latency()
        self.failures = Counter(dict.fromkeys(Failure, 0))  # of job items too
        self.num_waiting_streams = 0
        self.num_waiting_at_workers = 0  # those of them that are not queued for a replay
        self._longest_wait_ms = 0.0
        self._waited_ms = 0.0
        self._queue, self._prefill, self._handoff, self._whole = Latency(), Latency(), Latency(), Latency()
        self._verdicts = Counter(good=0, late=0)
        self._recent_verdicts: deque[tuple[float, bool]] = deque(maxlen=_WINDOW_SAMPLES)

    def tick(self, streams: Iterable[TimedStream], slo: Slo, now_ms: float, tick_ms: float) -> None:
        """Look at the waits that have not ended."""
        least_ms = min(slo.gap_ms, slo.ttft_ms)
        late = [stream for stream in streams if now_ms - stream.last_update_ms > least_ms and not stream.background]
        first_waits_ms = [now_ms - stream.last_update_ms for stream in late if not stream.had_first_token]
        gaps_ms = [now_ms - stream.last_update_ms for stream in late if stream.had_first_token]
        self.first_token.open_waits_ms = [wait_ms for wait_ms in first_waits_ms if wait_ms > slo.ttft_ms]
        self.gap.open_waits_ms = [wait_ms for wait_ms in gaps_ms if wait_ms > slo.gap_ms]

        waiting_since_ms = now_ms - max(_WAITING_MS, slo.gap_ms)
        waiting = [stream for stream in late if stream.state.has_output and stream.last_update_ms < waiting_since_ms]
        self.num_waiting_streams = len(waiting)
        self.num_waiting_at_workers = sum(not stream.state.is_queued for stream in waiting)
        self._longest_wait_ms = now_ms - min((stream.last_update_ms for stream in waiting), default=now_ms)
        self._waited_ms += len(waiting) * tick_ms

    def ended(self, stream: TimedStream, slo: Slo, now_ms: float, has_failed: bool = False) -> None:
        """It may have been cancelled, as one that meets a stop string is. Then it counts unless it left early."""
        if stream.background or stream.state.request.is_beam_step:
            return
        limit_ms = slo.gap_ms if stream.had_first_token else slo.ttft_ms
        is_late = has_failed or stream.is_late or now_ms - stream.last_update_ms > limit_ms
        if not (stream.had_first_token or is_late):
            return
        self._verdicts["late" if is_late else "good"] += 1
        self._recent_verdicts.append((now_ms, not is_late))
        if has_failed or not stream.had_first_token:
            return
        trace = stream.state.trace
        self._queue.observe(trace.queue_ms, now_ms)
        self._prefill.observe(trace.prefill_ms, now_ms)
        if trace.handoff_ms:
            self._handoff.observe(trace.handoff_ms, now_ms)
        self._whole.observe(now_ms - stream.arrival_ms, now_ms)

    def describe(self, now_ms: float) -> dict[str, Any]:
        """Its part of the status."""
        recent = [is_good for at_ms, is_good in self._recent_verdicts if at_ms > now_ms - _WINDOW_MS]
        window_ms = now_ms - self._recent_verdicts[0][0] if len(recent) == _WINDOW_SAMPLES else _WINDOW_MS
        return {
            "ttft_ms": self.first_token.percentiles(now_ms),
            "gap_ms": self.gap.percentiles(now_ms),
            "waiting_streams": {
                "count": self.num_waiting_streams,
                "longest_s": round(self._longest_wait_ms / 1000, 1),
                "total_s": self._waited_ms / 1000,
            },
            "goodput": {
                "share": round(sum(recent) / len(recent), 4) if recent else None,
                "requests_per_s": round(sum(recent) * 1000 / max(1, window_ms), 3),
                **self._verdicts,
            },
            "failed": {failure.value: count for failure, count in self.failures.items()},
        }

    def histograms(self) -> LatencyHistograms:
        latencies = (self.first_token, self.gap, self._queue, self._prefill, self._handoff, self._whole)
        return LatencyHistograms(*(latency.histogram() for latency in latencies))
