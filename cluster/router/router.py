"""The router owns every request until its last token, and decides where each runs.

It has no clock, thread or I/O. Its caller feeds it requests, reports and ticks, calls `dispatch`, and then takes the
commands for workers and the updates for users. Each request gets exactly one last update, unless it is cancelled.
"""

from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count
from operator import attrgetter
from typing import assert_never

from msgspec.structs import replace

from ...engine.config import Config, PoolSizes
from ...engine.errors import UnavailableError
from ...engine.kv.keys import KeyChains
from ...engine.model.adapters.adapter import Adapter
from ...engine.request import Failure, PackedUpdate, Request, Update, unpack
from ...engine.scheduling.cost import StepCost
from ...engine.scheduling.sequence import Priority
from ...engine.step import RunnerInfo, WorkerId
from ...transfer.fetch.coordinator import TransferCoordinator
from ...transfer.fetch.messages import Connected, Message, Pinned, RequestFetch, TransferDone
from .. import messages
from .adapters import Adapters
from .attempts import Attempts
from .balance import Balancer
from .dispatch import route_queue
from .events import Cost, Event, EventKind
from .health import TICK_S
from .limits import check_length, check_queue
from .load import LoadMeter
from .membership import Membership
from .recovery import Fail, Replay, recover
from .replicas import Coverage, Replicas
from .request_state import RequestId, RequestState
from .routing import RouteCosts, is_first_gap_at_risk, route_costs
from .worker_state import WorkerState

# A prompt is due this many times its own prefill time after it arrives. So a short one overtakes a long one, but only
# for so long.
_DUE_AFTER_PREFILLS = 4
_MAX_NO_WORKERS_S = 900  # how long requests wait when there is no worker at all: a large model loads slowly
_IDS_PER_EPOCH = 1 << 40


@dataclass
class Totals:
    """Counts since the router started."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    blocks_moved: int = 0
    blocks_replicated: int = 0
    failed_transfers: int = 0
    recomputed_handoffs: int = 0
    replays: int = 0
    lost_workers: int = 0


class Router:
    def __init__(
        self,
        config: Config,
        max_positions: int,
        epoch: int = 0,
        adapters: Mapping[str, Adapter] | None = None,
        wanted: PoolSizes | None = None,
    ) -> None:
        """The config must give its workers. Each router of a cluster has a higher `epoch`, so its ids are new."""
        self.config = config
        self.totals = Totals()
        self.events: list[Event] = []  # for the caller to take
        self.meter = LoadMeter()
        self.balancer = Balancer(config, wanted)
        self._membership = Membership(config.timeouts, self._send)
        self.workers = self._membership.workers
        self.removed = self._membership.removed
        self.adapters = Adapters(adapters or {}, self.workers, self._send, first_number=epoch * _IDS_PER_EPOCH)
        self._attempts = Attempts(self._send, first_id=epoch * _IDS_PER_EPOCH)
        self._transfers = TransferCoordinator(self._send, first_number=epoch * _IDS_PER_EPOCH)
        self._replicas = Replicas(self._send, self._transfers, config.timeouts)

        self._request_ids = count()
        self._requests: dict[RequestId, RequestState] = {}
        self._queue: list[RequestState] = []  # those with no attempt, by priority
        self._commands: defaultdict[WorkerId, list[Message]] = defaultdict(list)
        self._updates: list[tuple[RequestId, PackedUpdate]] = []
        self._max_positions = config.max_model_len or max_positions
        self._no_workers_s = 0.0

        # Known once a worker has joined, and kept if all are lost.
        self._chains = KeyChains(b"", 1, None)
        self._smallest_pool: RunnerInfo | None = None
        self._costs = RouteCosts(StepCost(0, 0, 0, 0, 0), step_limit_ms=0, block_ms=0)

    # Requests.

    @property
    def max_model_len(self) -> int:
        return min(self._max_positions, self._info.max_length or self._max_positions)

    @property
    def _info(self) -> RunnerInfo:
        if self._smallest_pool is None:
            raise UnavailableError("the cluster is starting: no worker has joined yet")
        return self._smallest_pool

    @property
    def num_queued(self) -> int:
        """The requests that no worker has begun."""
        return len(self._queue) + sum(state.is_queued for state in self._attempts.not_decoding.values())

    @property
    def idle(self) -> bool:
        return not self._requests and self._transfers.idle

    @property
    def replica_coverage(self) -> Coverage:
        return self._replicas.coverage(self._requests.values(), set(self.workers.values()))

    @property
    def is_connecting(self) -> bool:
        """Whether workers that have joined are still opening their channels."""
        return self._transfers.is_connecting

    def submit(self, requests: Sequence[Request], now_ms: float, resumed: bool = False) -> list[RequestState]:
        """Queue all of the requests, or raise and queue none. `resumed` ones have passed a predecessor's limits."""
        max_model_len = self.max_model_len
        for request in requests:
            check_length(request, max_model_len, limited_by_pool=max_model_len < self._max_positions)
            if request.adapter is not None:
                self.adapters.admit(request.adapter)
        if not resumed:
            check_queue(requests, chain(self._queue, self._attempts.not_decoding.values()), self.config.limits)

        states = []
        forks: defaultdict[tuple[tuple[int, ...], str, str | None], list[RequestState]] = defaultdict(list)
        for request in requests:
            request_id = RequestId(next(self._request_ids))
            state = RequestState(
                request_id, request, self._priority_of(request, now_ms), self._chains.of(request), now_ms
            )
            if request.forks:
                state.siblings = forks[request.prompt, request.cache_salt, request.adapter]
                state.siblings.append(state)
            if not request.is_beam_step:
                self.totals.requests += 1
            self._requests[request_id] = state
            self._enqueue(state)
            states.append(state)
        return states

    def _priority_of(self, request: Request, now_ms: float) -> Priority:
        due_ms = now_ms
        if not (request.background or request.is_beam_step):
            num_tokens = len(request.prompt) + len(request.output)
            due_ms += _DUE_AFTER_PREFILLS * self._costs.step_in("prefill").of_row(0, num_tokens)
        return Priority(request.background, request.priority, due_ms)

    def dispatch(self, now_ms: float) -> None:
        """Send queued requests to workers, for as long as there are routes for them."""
        for worker in [worker for worker in self.workers.values() if worker.draining]:
            self._drain(worker, now_ms)
        if not self._queue:
            return
        local_prefill = self.config.local_prefill == "auto"
        long_prefill = self.config.long_prefill == "auto"
        workers = self.workers.values()
        for state, route in route_queue(
            list(self._queue), self._attempts.replays.values(), workers, self._costs, local_prefill, long_prefill
        ):
            self._queue.remove(state)
            attempt = self._attempts.begin(state, route, self._costs)
            self.meter.dispatched(route.prefill_worker.prefill_ms[attempt.id])

    def cancel(self, request_id: RequestId) -> None:
        state = self._requests.pop(request_id, None)
        if state is None:
            return
        if state.attempt is None:
            self._queue.remove(state)
        else:
            self._attempts.end(state)

    def _enqueue(self, state: RequestState) -> None:
        insort(self._queue, state, key=attrgetter("priority"))

    def _deliver(self, state: RequestState, update: Update) -> None:
        if state.held_update is not None:
            self._updates.append((state.id, state.held_update))
            state.held_update = None
        self._updates.append((state.id, state.with_trace(update)))
        if update.finish:
            self.cancel(state.id)

    def _deliver_first(self, state: RequestState, update: Update) -> None:
        """A first token waits for the second, if the stream would otherwise begin with a stall."""
        assert state.attempt is not None
        if update.finish is None and is_first_gap_at_risk(state.attempt.route, self._costs):
            state.held_update = state.with_trace(update)
        else:
            self._deliver(state, update)

    def _fail(self, state: RequestState, failure: Failure, error: str) -> None:
        self._deliver(state, Update.of_failure(failure, error))

    def _replay(self, state: RequestState, now_ms: float) -> None:
        state.begin_replay(now_ms)
        self._attempts.end(state)
        self._enqueue(state)
        self.totals.replays += 1

    # What the caller carries out.

    def take_commands(self) -> dict[WorkerId, list[Message]]:
        commands, self._commands = self._commands, defaultdict(list)
        return commands

    def take_updates(self) -> list[tuple[RequestId, Update]]:
        return [(request_id, unpack(update)) for request_id, update in self.take_packed_updates()]

    def take_packed_updates(self) -> list[tuple[RequestId, PackedUpdate]]:
        updates, self._updates = self._updates, []
        return updates

    def _send(self, worker_id: WorkerId, command: Message) -> None:
        if worker_id in self.workers:
            self._commands[worker_id].append(command)

    # Reports.

    def receive(self, worker_id: WorkerId, report: messages.Report, now_ms: float) -> None:
        worker = self.workers.get(worker_id)
        if worker is None:
            return
        worker.stats = report.stats
        worker.index.update(report)
        for event in report.events:
            match event:
                case messages.Decoded():
                    self._pass_on(event, now_ms)
                case messages.Produced() | messages.Admitted() | messages.Computed() | messages.Received():
                    self._advance(event, now_ms)
                case messages.StageFailed():
                    self._attempts.stage_event(event)
                case RequestFetch():
                    self._transfers.requested(event)
                case Pinned():
                    self._transfers.pinned(event, now_ms)
                case TransferDone():
                    self._transfer_done(worker, event, now_ms)
                case Connected():
                    self._count_failure(worker, event.error)
                    self._transfers.connected(event)
                case messages.Heartbeat():
                    worker.cost = event.cost
                    worker.tier_block_ms = event.tier_block_ms
                    worker.health.observe(event)
                case messages.AdaptersHeld():
                    self._adapters_held(worker, event)
                case _:
                    assert_never(event)

    def _pass_on(self, event: messages.Decoded, now_ms: float) -> None:
        """Every token of the cluster comes through this loop, so one of a steady stream touches as little as it can."""
        steady = self._attempts.steady
        for sequence_id, token_id in zip(event.sequence_ids, event.token_ids, strict=True):
            stream = steady.get(sequence_id)
            if stream is None:
                self._advance(messages.Produced(sequence_id, Update(token_id)), now_ms)
                continue
            request_id, tokens = stream
            tokens.append(token_id)
            self._updates.append((request_id, token_id))
            self.totals.output_tokens += 1

    def _advance(self, event: messages.SequenceEvent, now_ms: float) -> None:
        state = self._attempts.get(event.sequence_id)
        if state is None:  # it is a helper's, or late
            self._attempts.stage_event(event)
            return
        match event:
            case messages.Produced():
                deliver = self._deliver
                if not state.has_output:
                    deliver = self._deliver_first
                    self.totals.prompt_tokens += len(state.tokens)
                    self.totals.cached_tokens += state.trace.cached_tokens
                if event.update.token_id is not None:
                    self.totals.output_tokens += 1
                self._attempts.produced(state, event.update, now_ms)
                deliver(state, event.update)
                if state.is_decoding and state.held_update is None:
                    self._attempts.steady[event.sequence_id] = (state.id, state.tokens)
            case messages.Admitted():
                self._attempts.admitted(state, event.num_cached_tokens, self._costs, now_ms)
            case messages.Computed():
                self._attempts.computed(state, event.num_tokens, self._costs)
            case messages.Received():
                if not event.complete:
                    self.totals.recomputed_handoffs += 1
                self._attempts.received(state, now_ms)

    def _count_failure(self, worker: WorkerState, transfer_error: str | None) -> None:
        if transfer_error is not None:
            self.totals.failed_transfers += 1
            message = f"a transfer failed at worker {worker.id}: {transfer_error}"
            self.events.append(Event(EventKind.TRANSFER_FAILED, message, worker.id))

    def _transfer_done(self, worker: WorkerState, event: TransferDone, now_ms: float) -> None:
        self._count_failure(worker, event.error)
        landed = self._transfers.transfer_done(event, now_ms)
        if landed is None:
            return
        if landed.sequence_id is None:
            self.totals.blocks_replicated += landed.num_blocks
            return
        self.totals.blocks_moved += landed.num_blocks
        state = self._attempts.get(landed.sequence_id)
        if state is not None:
            state.trace = replace(state.trace, blocks_moved=state.trace.blocks_moved + landed.num_blocks)

    def _adapters_held(self, worker: WorkerState, event: messages.AdaptersHeld) -> None:
        self.adapters.held(worker, event)
        for cause in event.failures.values():
            message = f"worker {worker.id} cannot load an adapter: {cause}"
            self.events.append(Event(EventKind.ADAPTER_FAILED, message, worker.id))

    # Workers.

    def join(self, hello: messages.Hello) -> bool:
        """Take the worker in, unless it has been removed."""
        if hello.worker_id in self.removed:
            return False
        self._membership.join(hello)
        self._transfers.add_worker(hello.worker_id, hello.endpoint)
        self.adapters.joined(self.workers[hello.worker_id])
        self._chains = KeyChains(hello.key_root, hello.info.block_size, hello.info.sparse_tokens)
        self._smallest_pool = min((worker.info for worker in self.workers.values()), key=attrgetter("num_blocks"))
        self._update_costs()
        self._assign_roles()
        return True

    def lose(self, worker_id: WorkerId, reason: str, now_ms: float) -> None:
        worker = self.workers.get(worker_id)
        if worker is not None:
            self.totals.lost_workers += 1
            self.adapters.lost(worker)
            self._remove(worker, EventKind.WORKER_LOST, reason, now_ms)

    def retire(self, worker_ids: Collection[WorkerId], now_ms: float) -> None:
        """Hear which workers the supervisor has stopped. This router may never have met them."""
        reason = "its process was stopped"
        for worker_id in worker_ids:
            self.lose(worker_id, reason, now_ms)
        self._membership.bar(worker_ids, reason)

    def reconfigure(self, config: Config) -> None:
        self.config = config
        self._assign_roles()

    def tick(self, now_ms: float) -> None:
        """Call every `TICK_S`."""
        for worker_id, reason in self._membership.check_health().items():
            self.lose(worker_id, reason, now_ms)

        if self._requests:
            self._transfers.age_price(TICK_S)
        self._update_costs()
        if self._smallest_pool is not None:
            workers = self.workers.values()
            self.meter.tick(workers, self._queue, self._costs, self.config.slo, self.totals.output_tokens)
            serving = Counter(worker.pool_name for worker in workers if not worker.draining)
            self.balancer.tick(self.meter.load, self.meter.num_filled, serving)
        self._assign_roles()

        if self.config.kv.replicate:
            self._replicas.tick(self._requests.values(), self.workers.values(), now_ms)

        self.adapters.tick(self._requests.values())
        self._fail_those_with_no_adapter()

        self._no_workers_s = 0.0 if self.workers else self._no_workers_s + TICK_S
        if self._no_workers_s > _MAX_NO_WORKERS_S:
            for state in list(self._queue):
                self._fail(state, Failure.NO_WORKERS, f"no worker has been available for {_MAX_NO_WORKERS_S} s")

    def _fail_those_with_no_adapter(self) -> None:
        if not any(worker.adapter_failures for worker in self.workers.values()):
            return
        for state in list(self._queue):
            error = state.request.adapter and self.adapters.why_unrunnable(state.request.adapter)
            if error:
                self._fail(state, Failure.ADAPTER, error)

    def _assign_roles(self) -> None:
        """Apply the config and the balancer's choices. Each worker hears of them in a ping, which it has to answer."""
        self.balancer.reconfigure(self.config)
        self._membership.assign_roles(self.balancer.ratio, self.balancer.wanted)
        slo = self.config.slo
        for worker in self.workers.values():
            self._send(worker.id, messages.Ping(slo.ttft_ms, slo.gap_ms))

    def _update_costs(self) -> None:
        if self.workers:
            self._costs = route_costs(self.workers.values(), self.config.slo, self._transfers.block_ms)

    def _drain(self, worker: WorkerState, now_ms: float) -> None:
        """Replay the worker's streams with it as their prefill worker, so that their KV moves by handoff."""
        for sequence_id in list(worker.decode_ms):
            state = self._attempts.get(sequence_id)
            assert state is not None
            state.draining_worker = worker if state.is_decoding else None
            self._replay(state, now_ms)
        if not worker.num_sequences and not any(state.draining_worker is worker for state in self._queue):
            self._remove(worker, EventKind.WORKER_LEFT, "it has handed on its requests", now_ms)

    def _remove(self, worker: WorkerState, kind: EventKind, reason: str, now_ms: float) -> None:
        self._membership.remove(worker, reason)
        self._commands.pop(worker.id, None)
        self._transfers.remove_worker(worker.id)
        replayed_lengths = []
        num_failed = 0
        for state in list(self._requests.values()):
            if state.draining_worker is worker:
                state.draining_worker = None
            match recover(state, worker):
                case Replay(num_deaths):
                    state.num_deaths = num_deaths
                    replayed_lengths.append(len(state.tokens))
                    self._replay(state, now_ms)
                case Fail(error):
                    num_failed += 1
                    self._fail(state, Failure.KILLED_WORKERS, error)
        cost = Cost(len(replayed_lengths), sum(replayed_lengths), num_failed)
        self.events.append(Event(kind, f"worker {worker.id} is out: {reason}", worker.id, cost))
        self._assign_roles()
