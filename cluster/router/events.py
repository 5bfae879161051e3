"""What has lately happened to the cluster, for the status and the log."""

from collections import deque
from enum import StrEnum
from typing import Any, NamedTuple

_MAX_EVENTS = 50


class EventKind(StrEnum):
    WORKER_JOINED = "worker_joined"
    WORKER_LOST = "worker_lost"
    WORKER_LEFT = "worker_left"  # as it was asked to
    TRANSFER_FAILED = "transfer_failed"
    ADAPTER_FAILED = "adapter_failed"
    SUPERVISOR = "supervisor"  # it starts or gives up a process
    ROUTER_RESTARTED = "router_restarted"
    CHANGE = "change"  # of a live setting, by a user or by the balancer
    DRAIN = "drain"

    @property
    def is_routine(self) -> bool:
        return self in (EventKind.WORKER_JOINED, EventKind.CHANGE, EventKind.DRAIN)


class Cost(NamedTuple):
    """Of a worker's going."""

    replayed_requests: int = 0
    replayed_tokens: int = 0  # that their replays have to fetch or compute
    failed_requests: int = 0


class Event(NamedTuple):
    kind: EventKind
    message: str
    worker: int | None = None
    cost: Cost | None = None


class EventLog:
    """An event that repeats the one before is counted there, so that a failing link pushes nothing else out."""

    def __init__(self) -> None:
        self._entries: deque[dict[str, Any]] = deque(maxlen=_MAX_EVENTS)

    def add(self, event: Event, time_s: float) -> None:
        """`time_s` is since the epoch."""
        count = 1
        if self._entries and self._entries[-1]["message"] == event.message:
            count += self._entries.pop()["count"]
        cost = event.cost._asdict() if event.cost else None
        self._entries.append(event._asdict() | {"kind": event.kind.value, "cost": cost, "time": time_s, "count": count})

    def recent(self) -> list[dict[str, Any]]:
        """The oldest first."""
        return list(self._entries)
