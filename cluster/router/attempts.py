"""The attempts under way: it starts each on its route, takes it through its phases, and ends it.

With its pipelines, this is the only place that sends a worker commands about a sequence, and that charges a
worker for one. Whatever ends an attempt, `end` is what frees its workers.
"""

from collections.abc import MutableSequence
from itertools import count

from msgspec.structs import replace

from ...engine.request import Update
from ...engine.scheduling.sequence import PeerPrefix
from ...engine.step import SequenceId
from ...transfer.fetch.coordinator import Send
from ...transfer.fetch.link import link_between
from ..messages import Admitted, Announce, Computed, Prefill, Receive, Release, SequenceEvent, StageFailed
from .pipeline import Pipeline
from .request_state import Attempt, Phase, RequestId, RequestState
from .route import Route
from .routing import RouteCosts
from .worker_state import Role


class Attempts:
    def __init__(self, send: Send, first_id: int) -> None:
        self._send = send
        self._ids = count(first_id)
        self._states: dict[SequenceId, RequestState] = {}
        # Those whose next token needs only to be kept and passed on, with their requests' ids and tokens.
        self.steady: dict[SequenceId, tuple[RequestId, MutableSequence[int]]] = {}
        # Two kinds that are few, so that no decision has to go through every stream.
        self.not_decoding: dict[SequenceId, RequestState] = {}
        self.replays: dict[SequenceId, RequestState] = {}
        self._pipelined: dict[SequenceId, Attempt] = {}  # by the sequence of each stage

    def get(self, sequence_id: SequenceId) -> RequestState | None:
        """The request that the sequence is an attempt at, unless that attempt has ended."""
        return self._states.get(sequence_id)

    # The beginning and the end.

    def begin(self, state: RequestState, route: Route, costs: RouteCosts) -> Attempt:
        source = route.prefill_worker
        keys = state.keys
        # A prompt that is not admitted whole may yet wait for room, so no decode worker may hold blocks for it.
        is_admitted_whole = len(keys) <= source.window.max_blocks
        attempt = Attempt(
            SequenceId(next(self._ids)),
            route,
            state.remainder(),
            keys=source.window.in_window(keys, len(state.tokens)),
            overflow_keys={worker: keys[worker.window.overflow_index :] for worker, _ in route.legs},
            fetches_early=route.hands_off and is_admitted_whole,
        )
        self._make_way(route)
        self._states[attempt.id] = state
        self.not_decoding[attempt.id] = state
        if state.num_attempts:
            self.replays[attempt.id] = state
        state.attempt = attempt
        state.num_attempts += 1
        state.draining_worker = None
        state.trace = replace(
            state.trace,
            prefill_worker=source.id,
            decode_worker=route.decode_worker.id,
            link=link_between(source.endpoint, route.decode_worker.endpoint) if route.hands_off else None,
            pipeline_workers=(),
        )
        self._charge(state, attempt, costs)

        peer_prefix = None
        if route.prefix_source is not None:
            peer_prefix = PeerPrefix(route.prefix_source.id, route.num_cached_tokens // source.info.block_size)
        stage = self._begin_pipeline(state, attempt).last_plan if route.helpers else None
        self._send(source.id, Prefill(attempt.id, attempt.request, state.priority, route.hands_off, peer_prefix, stage))
        return attempt

    def end(self, state: RequestState) -> None:
        attempt = state.attempt
        assert attempt is not None
        self._end_pipeline(attempt)
        if attempt.phase is not Phase.DECODE:
            self._release_prompt(attempt)
        decode_worker = attempt.route.decode_worker
        del decode_worker.decode_ms[attempt.id]
        decode_worker.overflowing.remove(attempt.overflow_keys[decode_worker])
        self._send(decode_worker.id, Release(attempt.id))
        del self._states[attempt.id]
        self.steady.pop(attempt.id, None)
        self.replays.pop(attempt.id, None)
        state.attempt = None

    def _charge(self, state: RequestState, attempt: Attempt, costs: RouteCosts) -> None:
        route = attempt.route
        work_ms = {
            Role.PREFILL: _prefill_ms(state, route.num_cached_tokens, costs),
            Role.DECODE: costs.step_in(route.decode_worker.pool_name).of_row(len(state.tokens), 1),
        }
        for worker, overflow_keys in attempt.overflow_keys.items():
            worker.overflowing.add(overflow_keys)
        for worker, role in route.legs:
            worker.pending(role)[attempt.id] = work_ms[role]
            worker.index.expected.add(attempt.keys)
            worker.last_dispatch = attempt.id
            if role is Role.PREFILL and route.hands_off:
                worker.unfetched(attempt.request.background).add(attempt.keys)

    def _release_prompt(self, attempt: Attempt) -> None:
        """Undo `_charge`, except for what the decode worker has until the attempt ends."""
        del self.not_decoding[attempt.id]
        route = attempt.route
        for worker, role in route.legs:
            worker.index.expected.remove(attempt.keys)  # by now the worker has reported what it stored
            if role is not Role.PREFILL:
                continue
            del worker.prefill_ms[attempt.id]
            if route.hands_off:
                worker.overflowing.remove(attempt.overflow_keys[worker])
                worker.unfetched(attempt.request.background).remove(attempt.keys)
                self._send(worker.id, Release(attempt.id))

    # The workers' events. A worker that recomputes a sequence repeats some, which the phase tells apart.

    def admitted(self, state: RequestState, num_cached_tokens: int, costs: RouteCosts, now_ms: float) -> None:
        attempt = state.attempt
        assert attempt is not None
        if attempt.phase is not Phase.SENT:
            return
        attempt.phase = Phase.PREFILL
        state.end_phase("queue", attempt.route.prefill_worker, now_ms)
        if not state.has_output:
            state.trace = replace(state.trace, cached_tokens=num_cached_tokens)
        if attempt.pipeline is None:
            self.computed(state, num_cached_tokens, costs)
            return
        # The handoff waits for the first chunk. The decode worker may be a helper, and must find room for that first.
        attempt.pipeline.start_helpers(num_cached_tokens)
        if attempt.pipeline.is_done:
            self._end_pipeline(attempt)

    def computed(self, state: RequestState, num_tokens: int, costs: RouteCosts) -> None:
        attempt = state.attempt
        assert attempt is not None
        if attempt.phase is not Phase.PREFILL:
            return
        attempt.route.prefill_worker.prefill_ms[attempt.id] = _prefill_ms(state, num_tokens, costs)
        if attempt.pipeline is not None:
            self._last_stage_computed(state, attempt, attempt.pipeline, num_tokens)
        if attempt.fetches_early:
            self._announce(state, attempt, num_tokens, next_token=None)

    def produced(self, state: RequestState, update: Update, now_ms: float) -> None:
        attempt = state.attempt
        assert attempt is not None
        if update.token_id is not None:
            state.tokens.append(update.token_id)
        state.num_deaths = 0
        if attempt.phase is not Phase.PREFILL:
            return

        state.end_phase("prefill", attempt.route.prefill_worker, now_ms)
        state.end_any_replay(now_ms)
        if not attempt.route.hands_off:
            self._begin_decode(attempt)
        elif update.finish is None:
            attempt.phase = Phase.HANDOFF
            attempt.route.prefill_worker.prefill_ms[attempt.id] = 0.0
            self._announce(state, attempt, len(state.tokens) - 1, update.token_id)

    def received(self, state: RequestState, now_ms: float) -> None:
        assert state.attempt is not None
        state.end_phase("handoff", state.attempt.route.decode_worker, now_ms)
        self._begin_decode(state.attempt)

    def _announce(self, state: RequestState, attempt: Attempt, num_tokens: int, next_token: int | None) -> None:
        """Tell the decode worker what it can fetch. The first time, that begins the handoff."""
        route = attempt.route
        if not attempt.handoff_begun:
            attempt.handoff_begun = True
            receive = Receive(attempt.id, attempt.request, state.priority, source=route.prefill_worker.id)
            self._send(route.decode_worker.id, receive)
        if num_tokens:
            self._send(route.decode_worker.id, Announce(attempt.id, num_tokens, next_token))

    def _begin_decode(self, attempt: Attempt) -> None:
        self._release_prompt(attempt)
        attempt.phase = Phase.DECODE

    # Pipelines.

    def _begin_pipeline(self, state: RequestState, attempt: Attempt) -> Pipeline:
        workers = {SequenceId(next(self._ids)): helper for helper in attempt.route.helpers}
        workers[attempt.id] = attempt.route.prefill_worker
        attempt.pipeline = Pipeline(self._send, workers, attempt.request, state.priority)
        self._pipelined |= dict.fromkeys(workers, attempt)
        return attempt.pipeline

    def _end_pipeline(self, attempt: Attempt) -> None:
        """Free the attempt's helpers, if it has any. The attempt itself goes on."""
        if attempt.pipeline is None:
            return
        attempt.pipeline.end()
        for sequence_id in attempt.pipeline.workers:
            del self._pipelined[sequence_id]
        attempt.pipeline = None

    def _make_way(self, route: Route) -> None:
        """End every pipeline that has a stage on one of the route's workers."""
        for sequence_id, attempt in list(self._pipelined.items()):
            if attempt.pipeline and attempt.pipeline.workers[sequence_id] in (leg.worker for leg in route.legs):
                self._end_pipeline(attempt)

    def stage_event(self, event: SequenceEvent | StageFailed) -> None:
        """Hear from a helper, or that a last stage has failed. Events of any other sequence are ignored."""
        attempt = self._pipelined.get(event.sequence_id)
        if attempt is None or attempt.pipeline is None:
            return
        match event:
            case Computed():
                attempt.pipeline.computed(event.sequence_id, event.num_tokens)
            case Admitted() if attempt.pipeline.has_whole_prefix(event.num_cached_tokens):
                pass
            case _:
                self._end_pipeline(attempt)

    def _last_stage_computed(self, state: RequestState, attempt: Attempt, pipeline: Pipeline, num_tokens: int) -> None:
        state.trace = replace(state.trace, pipeline_workers=tuple(worker.id for worker in pipeline.workers.values()))
        pipeline.computed(attempt.id, num_tokens)
        if pipeline.is_done:
            self._end_pipeline(attempt)


def _prefill_ms(state: RequestState, num_computed: int, costs: RouteCosts) -> float:
    assert state.attempt is not None
    step = costs.step_in(state.attempt.route.prefill_worker.pool_name)
    return step.of_row(num_computed, len(state.tokens) - num_computed)
