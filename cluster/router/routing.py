"""Picks a request's workers by one cost in milliseconds: queue, uncached prefill, transfer, decode, and the delay to
the streams that share its prompt's steps.

Every term comes from observed times, so there are no weights to tune. A cached prefix attracts requests until the
queue in front of it costs more than fetching or computing it elsewhere. A prompt stays on its decode worker only if
that saves it more time than it takes from the streams there.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from math import inf
from operator import attrgetter
from typing import NamedTuple

from ...engine.config import PoolName, Slo
from ...engine.scheduling.budget import busy_weights_ms, step_limit_ms
from ...engine.scheduling.cost import StepCost
from .neighbours import are_neighbours, costs_when_crowded
from .prefix_index import num_matching_in_each
from .request_state import RequestState
from .route import Route
from .worker_state import Role, WorkerState, prompts_under_way

_DECODE_HORIZON_TOKENS = 64  # beyond this, today's load says little
_SPARING_TTFT_SHARE = 0.25  # the most that a prompt which can meet `slo.ttft_ms` waits, to spare streams


@dataclass(frozen=True)
class RouteCosts:
    step: StepCost  # on a worker that decodes
    step_limit_ms: float  # on a worker that has streams
    block_ms: float  # to move one block
    ttft_ms: float = inf  # the limit
    pool_steps: Mapping[PoolName | None, StepCost] = field(default_factory=dict)

    def step_in(self, pool_name: PoolName | None) -> StepCost:
        """A pool that is empty, or that the cluster lacks, leaves its work to the workers that decode."""
        return self.pool_steps.get(pool_name, self.step)


def route_costs(workers: Collection[WorkerState], slo: Slo, block_ms: float) -> RouteCosts:
    """One cost for a whole pool: a worker that once looked slow would otherwise get no work to correct that with."""
    by_pool = defaultdict(list)
    for worker, cost in zip(workers, costs_when_crowded(workers), strict=True):
        by_pool[worker.pool_name].append(cost.of_round(worker.info.num_stages))
    steps = {name: StepCost.mean(costs) for name, costs in by_pool.items()}
    step = steps.get("decode") or next(iter(steps.values()))
    return RouteCosts(step, step_limit_ms(step, slo, has_streams=True), block_ms, slo.ttft_ms, steps)


class _Option(NamedTuple):
    cost_ms: float
    route: Route


class _PrefillStart(NamedTuple):
    """Where a worker would begin a prompt."""

    cost_ms: float  # to fetch what it lacks before that point, and compute the rest
    num_tokens: int
    peer: WorkerState | None  # that it would fetch from


def pick_route(
    state: RequestState,
    candidates: Sequence[WorkerState],
    workers: Collection[WorkerState],
    costs: RouteCosts,
    local_prefill: bool,
) -> Route | None:
    """The cheapest route among `candidates`, or None if the request has to wait. Any of `workers` may send a prefix."""
    estimator = RouteEstimator(state, workers, costs)
    prefill_role = Role.PREFILL  # an enum's members are slow to look up
    prefill_workers = [worker for worker in candidates if worker.role is prefill_role]
    decode_workers = [worker for worker in candidates if worker.role is not prefill_role] or prefill_workers
    if state.draining_worker is not None:
        prefill_workers = [state.draining_worker]
    is_split = bool(prefill_workers) and prefill_workers != decode_workers
    if not is_split or state.request.is_beam_step:
        return estimator.on_one_worker(decode_workers).route

    options = []
    if state.num_tokens_left == 1 and state.draining_worker is None:  # nothing will be left to decode
        options.append(estimator.on_one_worker(prefill_workers))
    else:
        keys = estimator.keys_in_window
        with_room = [worker for worker in prefill_workers if worker.can_protect(keys, state.request.background)]
        if with_room:
            handoff = estimator.with_handoff(with_room, decode_workers)
            if local_prefill and not state.num_attempts:
                handoff = estimator.unless_in_vain(handoff, decode_workers)
            options.append(handoff)

    if state.num_attempts:  # a replay's KV may be on a decode worker
        options.append(estimator.on_one_worker(decode_workers))
    elif local_prefill:
        options.append(estimator.between_streams(decode_workers))

    possible = [option for option in options if option.cost_ms < inf]
    if not possible:
        return None
    return min(possible, key=attrgetter("cost_ms")).route


def is_first_gap_at_risk(route: Route, costs: RouteCosts) -> bool:
    """Whether a stream whose prompt is done might wait longer than a step's limit for its second token.

    A handoff arrives in mid-step, so its first gap spans two of the decode worker's steps, and any wait for room there.
    """
    if not route.hands_off:
        return False
    source = route.prefill_worker
    if source.endpoint.takes_turns and source.prefill_ms.total:  # the last blocks wait for its next step to end
        return True
    worker = route.decode_worker
    if worker.prefill_ms or worker.stats.num_waiting or worker.stats.in_long_step:
        return True
    return 2 * (busy_weights_ms(costs.step) + worker.decode_ms.total) > costs.step_limit_ms


class RouteEstimator:
    """What each kind of route would cost one request, on the best workers for it."""

    def __init__(self, state: RequestState, workers: Collection[WorkerState], costs: RouteCosts) -> None:
        self._costs = costs
        self._num_tokens = len(state.tokens)
        self._num_horizon_tokens = min(state.num_tokens_left - 1, _DECODE_HORIZON_TOKENS)
        any_worker = next(iter(workers))  # all have the same block size and window
        self._block_size = any_worker.info.block_size
        self._window = any_worker.window

        self._prompts_under_way = prompts_under_way(workers)

        keys = state.keys
        self.keys_in_window = self._window.in_window(keys, self._num_tokens)
        self._reusable_keys = [] if state.request.score_prompt else keys[: (self._num_tokens - 1) // self._block_size]
        matches = num_matching_in_each([worker.index for worker in workers], self._reusable_keys)
        self._num_cached = dict(zip(workers, matches, strict=True))

        # Most workers have none of a prompt, or the same few blocks, so each length is priced once.
        num_on_peer, peer = self._longest_fetchable()
        self._starts: dict[PoolName | None, dict[int, _PrefillStart]] = {}
        for pool_name in {worker.pool_name for worker in workers}:
            step = costs.step_in(pool_name)
            starts = self._starts[pool_name] = {}
            for num_cached in set(matches):
                start = self._start_after(step, num_cached, num_cached, 0.0, None)
                starts[num_cached] = self._or_fetching(step, start, num_cached, num_on_peer, costs.block_ms, peer)
        self._handoff_ms = {
            num_cached: self._window.num_places(num_cached, len(keys), self._num_tokens) * costs.block_ms
            for num_cached in set(matches)
        }

    # The kinds of route.

    def on_one_worker(self, workers: Sequence[WorkerState]) -> _Option:
        cost_ms, worker = self._cheapest_to_decode(workers, self._prefill_ms(workers))
        return _Option(cost_ms, self._route(worker, worker))

    def between_streams(self, workers: Sequence[WorkerState]) -> _Option:
        """On a decode worker, in the time that its streams leave of each step. With none left, the cost is infinite."""
        step_ms = self._costs.step_limit_ms
        room_ms = step_ms - busy_weights_ms(self._costs.step)
        costs_ms = []
        for worker, own_ms in zip(workers, self._own_ms(workers), strict=True):
            spare_ms = room_ms - worker.decode_ms.total
            if spare_ms > 0:
                num_whole_steps, rest_ms = divmod(worker.prefill_ms.total + own_ms, spare_ms)
                wait_ms = num_whole_steps * step_ms + rest_ms
                costs_ms.append(wait_ms + self._delay_ms(worker, own_ms, wait_ms))
            else:
                costs_ms.append(inf)
        cost_ms, worker = self._cheapest_to_decode(workers, costs_ms)
        return _Option(cost_ms, self._route(worker, worker))

    def with_handoff(self, prefill_workers: Sequence[WorkerState], decode_workers: Sequence[WorkerState]) -> _Option:
        prefill_ms, prefill_worker = _cheapest(prefill_workers, self._prefill_ms(prefill_workers))
        handoffs_ms = [self._handoff_ms[self._num_cached[worker]] for worker in decode_workers]
        decode_ms, decode_worker = self._cheapest_to_decode(decode_workers, handoffs_ms)
        # On a decode worker, the prompt would join a step that runs anyway.
        own_step_ms = self._costs.step_in(prefill_worker.pool_name).base_ms
        return _Option(own_step_ms + prefill_ms + decode_ms, self._route(prefill_worker, decode_worker))

    def unless_in_vain(self, handoff: _Option, decode_workers: Sequence[WorkerState]) -> _Option:
        """A handoff between neighbours adds no cores. With no stream to spare, the prompt is better off staying local.

        There its chunks share each reading of the weights with the streams of the prompts before it.
        """
        source = handoff.route.prefill_worker

        def gains_nothing(worker: WorkerState) -> bool:
            return are_neighbours(source, worker) and self._prompts_under_way.issuperset(worker.decode_ms)

        if not gains_nothing(handoff.route.decode_worker):
            return handoff
        return self.on_one_worker(list(filter(gains_nothing, decode_workers)))

    def _route(self, prefill_worker: WorkerState, decode_worker: WorkerState) -> Route:
        start = self._start_on(prefill_worker)
        return Route.through(prefill_worker, decode_worker, start.num_tokens, start.peer)

    # Prefill.

    def _prefill_ms(self, workers: Sequence[WorkerState]) -> list[float]:
        """For each worker, the time to compute the prompts that it has and then this one, plus the delay to others."""
        costs_ms = []
        for worker, own_ms in zip(workers, self._own_ms(workers), strict=True):
            wait_ms = worker.prefill_ms.total + own_ms
            costs_ms.append(wait_ms + self._delay_ms(worker, own_ms, wait_ms))
        return costs_ms

    def _own_ms(self, workers: Sequence[WorkerState]) -> list[float]:
        """For each worker, the time that this prompt alone would take."""
        return [self._start_on(worker).cost_ms for worker in workers]

    def _delay_ms(self, worker: WorkerState, own_ms: float, wait_ms: float) -> float:
        """What the prompt takes from the worker's streams, each of which waits for all of its chunks.

        A stream whose prompt is ahead of it here will be running by then. One whose prompt is elsewhere may not be.
        """
        streams = worker.decode_ms
        if not streams:
            return 0.0
        elsewhere = (streams.keys() & self._prompts_under_way).difference(worker.prefill_ms)
        delay_ms = own_ms * (len(streams) - len(elsewhere))
        if wait_ms > self._costs.ttft_ms:
            return delay_ms
        # The step's budget keeps the streams within their limit, so sparing them is not worth the prompt's own.
        return min(delay_ms, self._costs.ttft_ms * _SPARING_TTFT_SHARE)

    def _start_on(self, worker: WorkerState) -> _PrefillStart:
        num_cached = self._num_cached[worker]
        start = self._starts[worker.pool_name][num_cached]
        if not worker.index.tiered:
            return start
        num_loadable = worker.index.num_loadable(self._reusable_keys)
        step = self._costs.step_in(worker.pool_name)
        return self._or_fetching(step, start, num_cached, num_loadable, worker.tier_block_ms, None)

    def _longest_fetchable(self) -> tuple[int, WorkerState | None]:
        """The most blocks of the prompt that one worker could send now, and that worker."""
        longest = 0
        peer = None
        for worker, num_cached in self._num_cached.items():
            if num_cached <= longest:
                continue
            num_fetchable = worker.index.num_fetchable(self._reusable_keys)
            if num_fetchable > longest:
                longest = num_fetchable
                peer = worker
        return longest, peer

    def _or_fetching(
        self,
        step: StepCost,
        start: _PrefillStart,
        num_cached: int,
        num_blocks: int,
        block_ms: float,
        peer: WorkerState | None,
    ) -> _PrefillStart:
        """`start`, unless it is cheaper to fetch the blocks up to `num_blocks`."""
        if num_blocks <= num_cached:
            return start
        fetching = self._start_after(step, num_cached, num_blocks, block_ms, peer)
        return fetching if fetching.cost_ms < start.cost_ms else start

    def _start_after(
        self, step: StepCost, num_cached: int, num_blocks: int, block_ms: float, peer: WorkerState | None
    ) -> _PrefillStart:
        num_skipped = num_blocks * self._block_size
        fetch_ms = self._window.num_places(num_cached, num_blocks, num_skipped) * block_ms
        compute_ms = step.of_row(num_skipped, self._num_tokens - num_skipped)
        return _PrefillStart(fetch_ms + compute_ms, num_skipped, peer)

    # Decode.

    def _cheapest_to_decode(self, workers: Sequence[WorkerState], before_ms: list[float]) -> tuple[float, WorkerState]:
        """`before_ms` has, for each worker, the time until the request could begin to decode there."""
        num_tokens = self._num_horizon_tokens
        costs_ms = [ms + worker.decode_ms.total * num_tokens for worker, ms in zip(workers, before_ms, strict=True)]
        return _cheapest(workers, costs_ms)


def _cheapest(workers: Sequence[WorkerState], costs_ms: list[float]) -> tuple[float, WorkerState]:
    """The least cost and its worker: among equals, the one that was sent a request longest ago."""
    least_ms = min(costs_ms)
    tied = compress(workers, map(least_ms.__eq__, costs_ms))
    return least_ms, min(tied, key=attrgetter("last_dispatch"))
