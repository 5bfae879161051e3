"""First-token times and gaps of interactive requests, as the router sees them."""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, field

from ..service import Histogram, LatencyHistograms

_BOUNDS_MS = (5, 10, 20, 35, 50, 75, 100, 200, 500, 1000, 2000, 3000, 5000, 10_000, 30_000, 60_000)
_PERCENTILES = (50, 90, 99)
_WINDOW_MS = 60_000
_WINDOW_SAMPLES = 10_000


class Latency:
    """One kind of latency: recent samples for percentiles, and a histogram of all samples."""

    def __init__(self) -> None:
        self._counts = [0] * (len(_BOUNDS_MS) + 1)
        self._sum_ms = 0.0
        self._recent: deque[tuple[float, float]] = deque(maxlen=_WINDOW_SAMPLES)  # (when, how long), for each token

    def observe(self, elapsed_ms: float, now_ms: float, times: int = 1) -> None:
        self._counts[bisect_left(_BOUNDS_MS, elapsed_ms)] += times
        self._sum_ms += elapsed_ms * times
        self._recent.extend([(now_ms, elapsed_ms)] * times)

    def percentiles(self, now_ms: float) -> dict[str, float | None]:
        """Each percentile over the last minute, or None if that had no samples."""
        recent = sorted(elapsed_ms for at_ms, elapsed_ms in self._recent if at_ms > now_ms - _WINDOW_MS)
        if not recent:
            return {f"p{percent}": None for percent in _PERCENTILES}
        return {f"p{percent}": round(recent[len(recent) * percent // 100], 1) for percent in _PERCENTILES}

    def histogram(self) -> Histogram:
        return Histogram(_BOUNDS_MS, tuple(self._counts), self._sum_ms)


@dataclass(frozen=True)
class Latencies:
    first_token: Latency = field(default_factory=Latency)
    gap: Latency = field(default_factory=Latency)

    def histograms(self) -> LatencyHistograms:
        return LatencyHistograms(self.first_token.histogram(), self.gap.histogram())
