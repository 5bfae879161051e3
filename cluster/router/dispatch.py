"""One pass over the router's queue: which requests start now, and on which routes.

Requests go in priority order, and the first that has no route holds up the rest. Four kinds wait without holding up
anybody: a suspect, for a worker of its own; a replay, while many others are being recomputed; a fork, for the prompt
that its sibling computes; and one with an adapter, for a worker that holds it. A request that has the queue to itself
may also get helpers.
"""

from collections.abc import Collection, Iterator

from .helpers import with_helpers
from .recovery import is_suspect
from .request_state import Attempt, Phase, RequestState
from .route import Route
from .routing import RouteCosts, pick_route
from .worker_state import WorkerState

_MAX_REPLAYS_PER_WORKER = 8  # being recomputed at once


def route_queue(
    queue: Collection[RequestState],
    replays: Collection[RequestState],  # that are under way
    workers: Collection[WorkerState],
    costs: RouteCosts,
    local_prefill: bool,
    long_prefill: bool,
) -> Iterator[tuple[RequestState, Route]]:
    """The caller must begin each attempt before it takes the next, whose route depends on the load."""
    num_recomputing = len([state for state in replays if not state.is_decoding])
    isolated = {state.attempt.route.decode_worker for state in replays if state.attempt and is_suspect(state)}
    candidates = [worker for worker in workers if not worker.draining and worker not in isolated]

    for state in queue:
        if not candidates:
            return
        able = _holding(state.request.adapter, candidates)
        if not able:
            continue
        is_replay = state.num_attempts > 0
        sibling = None if is_replay else _running_sibling(state)
        if is_suspect(state):
            worker = min(able, key=lambda candidate: candidate.num_sequences)
            candidates.remove(worker)  # it gets nothing new until it is empty, and the suspect can have it
            if not worker.num_sequences:
                yield state, Route.through(worker, worker)
        elif is_replay and num_recomputing >= _MAX_REPLAYS_PER_WORKER * len(candidates):
            continue
        elif sibling is not None:
            worker = sibling.route.decode_worker
            has_prompt = sibling.phase is Phase.DECODE or not sibling.route.hands_off  # or is computing it
            if has_prompt and worker in able:
                yield state, Route.through(worker, worker, num_cached_tokens=len(state.tokens) - 1)
        else:
            route = pick_route(state, able, workers, costs, local_prefill)
            if route is None:
                return
            if is_replay:
                num_recomputing += 1
            if long_prefill and len(queue) == 1:
                route = with_helpers(route, state, able, costs, local_prefill)
            yield state, route


def _holding(adapter: str | None, workers: list[WorkerState]) -> list[WorkerState]:
    if adapter is None:
        return workers
    return [worker for worker in workers if adapter in worker.adapters]


def _running_sibling(state: RequestState) -> Attempt | None:
    for sibling in state.siblings:
        if sibling.attempt is not None:
            return sibling.attempt
    return None
