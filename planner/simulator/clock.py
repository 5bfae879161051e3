"""The simulator's virtual time: a queue of events, and a record of when each step ended."""

import heapq
from array import array
from collections.abc import Callable
from itertools import count
from typing import Any


class Clock:
    def __init__(self) -> None:
        self.now_ms = 0.0
        self.step_ends_ms = array("d")  # by the step's number
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = count()  # of events at the same time

    def at(self, when_ms: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (when_ms, next(self._order), action, arguments))

    def after(self, delay_ms: float, action: Callable[..., None], *arguments: Any) -> None:
        self.at(self.now_ms + delay_ms, action, *arguments)

    def run_next(self) -> None:
        self.now_ms, _, action, arguments = heapq.heappop(self._events)
        action(*arguments)

    def run_prelude(self) -> None:
        """Run until nothing is left to happen, and count the time from then."""
        while self._events:
            self.run_next()
        self.now_ms = 0.0

    def record_steps(self, ends_ms: list[float]) -> range:
        """Note when some steps ended, and return their numbers."""
        first = len(self.step_ends_ms)
        self.step_ends_ms.extend(ends_ms)
        return range(first, len(self.step_ends_ms))
