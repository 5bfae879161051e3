"""What becomes of a request when a worker that it depends on is lost.

It is replayed, unless it looks like the cause. A request that two workers in a row died under is a suspect, and is
replayed with a worker to itself. If that one dies too, the request fails.
"""

from dataclasses import dataclass

from .request_state import RequestState
from .worker_state import WorkerState

_SUSPECT_AFTER_DEATHS = 2


@dataclass(frozen=True)
class Replay:
    num_deaths: int  # that now count against the request


@dataclass(frozen=True)
class Fail:
    error: str


def is_suspect(state: RequestState) -> bool:
    return state.num_deaths >= _SUSPECT_AFTER_DEATHS


def recover(state: RequestState, lost_worker: WorkerState) -> Replay | Fail | None:
    """None if the request does not depend on that worker."""
    attempt = state.attempt
    if attempt is None or lost_worker not in attempt.depends_on:
        return None
    if lost_worker not in attempt.running_on:
        return Replay(state.num_deaths)
    num_deaths = state.num_deaths + 1
    if is_suspect(state):
        return Fail(f"{num_deaths} workers died running this request, the last with no other on it")
    return Replay(num_deaths)
