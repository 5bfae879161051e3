"""One pass over the router's queue: which requests start now, and on which routes.

Requests go in priority order, and the first that has no route holds up the rest. Five kinds wait without holding up
anybody: a suspect, for a worker of its own; a replay, while many others are being recomputed; a fork, for the prompt
that its sibling computes; one with an adapter, for a worker that holds it; and one that overflows the pool, for room
in an overflow, though no other that overflows passes it. A request that has the queue to itself may also get helpers.
"""

from collections.abc import Collection, Iterator

from .helpers import with_helpers
from .recovery import is_suspect
from .request_state import Attempt, Phase, RequestState
from .route import Route
from .routing import RouteCosts, pick_route
from .worker_state import Role, WorkerState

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

    is_overflow_awaited = False
    for state in queue:
        if not candidates:
            return
        able = _holding(state.request.adapter, candidates)
        if not able:
            continue
        is_replay = state.num_attempts > 0
        sibling = None if is_replay else _running_sibling(state)
        if sibling is None and _may_overflow(state, able):
            able = [] if is_overflow_awaited else _with_overflow_for(state, able)
            if not able:
                is_overflow_awaited = True
                continue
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


def _may_overflow(state: RequestState, workers: list[WorkerState]) -> bool:
    if workers[0].info.overflow is None and workers[0].pool_name is None:  # all are alike
        return False
    return any(len(state.tokens) > worker.window.overflow_index * worker.info.block_size for worker in workers)


def _with_overflow_for(state: RequestState, workers: list[WorkerState]) -> list[WorkerState]:
    """None, if only prefill workers have room: a long stream on one of those would slow all its prompts."""
    keys = state.keys
    with_room = [worker for worker in workers if worker.has_overflow_for(keys)]
    decoders = {worker for worker in workers if worker.role is not Role.PREFILL}
    return [] if decoders and decoders.isdisjoint(with_room) else with_room


def _running_sibling(state: RequestState) -> Attempt | None:
    for sibling in state.siblings:
        if sibling.attempt is not None:
            return sibling.attempt
    return None
