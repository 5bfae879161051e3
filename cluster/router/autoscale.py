"""How many workers a pool is to have, within `workers: {min, max}`.

A worker takes minutes to start, so a pool grows on a lasting shortage and shrinks after `timeouts.idle_s`.
"""

from collections.abc import Callable

from ...engine.config import CountRange
from .health import TICK_S
from .load import TARGET_UTILIZATION


class Autoscaler:
    def __init__(self, num_workers: int) -> None:
        self.num_workers = num_workers  # wanted
        self._range = CountRange(num_workers, num_workers)
        # For how long each of these has been called for.
        self._grow_s = 0.0
        self._shrink_s = 0.0
        self._peak_need = 0  # in workers, during `_shrink_s`

    def keep_within(self, counts: CountRange) -> None:
        self._range = counts
        self.num_workers = min(max(self.num_workers, counts.least), counts.most)

    def tick(self, utilization: Callable[[int], float], num_serving: int, patience_s: float, idle_s: float) -> None:
        """Call every `TICK_S`. `utilization` says how busy any number of workers would be."""
        need = self._num_needed(utilization, num_serving)
        self._grow_s = self._grow_s + TICK_S if need > self.num_workers else 0.0
        if need < self.num_workers:
            self._shrink_s += TICK_S
            self._peak_need = max(self._peak_need, need)
        else:
            self._shrink_s = 0.0
            self._peak_need = 0

        if self._grow_s >= patience_s:
            self._resize(need)
        elif self._shrink_s >= idle_s:
            self._resize(self._peak_need)

    def _num_needed(self, utilization: Callable[[int], float], num_serving: int) -> int:
        # A backlog overstates the need, and more so while new workers start. So it at most doubles those that serve.
        most = min(self._range.most, max(2 * num_serving, self.num_workers))
        for count in range(self._range.least, most):
            if utilization(count) <= TARGET_UTILIZATION:
                return count
        return most

    def _resize(self, num_workers: int) -> None:
        self.num_workers = num_workers
        self._grow_s = 0.0
        self._shrink_s = 0.0
        self._peak_need = 0
