"""Keeps one request's many choices from slowing everybody else's streams.

Beyond its first few, a request's choices only fill the time that other requests' streams leave of a step. With no such
stream on the worker they all run. A request's choices have one priority, and so are neighbours in the queue.
"""

from ..engine.scheduling.budget import Budget
from ..engine.scheduling.sequence import Priority, Sequence

_NUM_ASSURED = 4


class ChoiceLimit:
    """For the planning of one step."""

    def __init__(self, decoding: list[Sequence], budget: Budget) -> None:
        self._decoding = decoding
        self._budget = budget
        self._reserved_ms: dict[Priority, float | None] = {}

    def allows(self, choice: Sequence, planned: list[Sequence]) -> bool:
        priority = choice.priority
        if len(planned) < _NUM_ASSURED or planned[-_NUM_ASSURED].priority != priority:
            return True
        if priority not in self._reserved_ms:
            self._reserved_ms[priority] = self._time_of_streams_behind(priority)
        reserved_ms = self._reserved_ms[priority]
        return reserved_ms is None or self._budget.has_time_to_fill(reserved_ms)

    def _time_of_streams_behind(self, priority: Priority) -> float | None:
        """None if no other request has a stream here, ahead or behind."""
        others = [each for each in self._decoding if each.priority != priority and not each.priority.background]
        if not others:
            return None
        behind = (each for each in others if each.priority > priority)
        return sum(self._budget.cost.of_row(each.num_scheduled, 1) + each.own_token_ms for each in behind)
