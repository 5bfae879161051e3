"""A worker's decisions: it takes the router's commands, plans steps and absorbs their results.

It can do both kinds of work: a role is only what the router sends it. It has no clock, thread or I/O:
`driver.py` runs it on a real model, and the simulation on a fake one. Commands may arrive in mid-step.
"""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple, assert_never

from ...decode.scheduler import DecodeScheduler
from ...decode.speculation.policy import DraftPolicy, as_run
from ...engine.config import PoolName, Slo
from ...engine.kv.keys import BlockKey, KeyChains
from ...engine.kv.pool import BlockPool
from ...engine.request import Failure, Update
from ...engine.scheduling.block_manager import BlockManager
from ...engine.scheduling.budget import Budget
from ...engine.scheduling.cost import CostFit
from ...engine.scheduling.queues import SequenceQueues
from ...engine.scheduling.sequence import Handoff, Sequence, Status
from ...engine.step import BlockId, Row, RowResult, RunnerInfo, SequenceId, StepPlan, WorkerId
from ...prefill.prefixes import PrefixFinder
from ...prefill.scheduler import PrefillScheduler
from ...prefill.stages import Stages
from ...transfer.fetch.fetcher import Fetcher
from ...transfer.fetch.link import Endpoint
from ...transfer.fetch.messages import Connect, FetchEvent, FinishFetch, Pin, StartTransfer
from ...transfer.fetch.prefetcher import Prefetcher
from ...transfer.fetch.receiver import Fetched, Receiver
from ...transfer.fetch.tier import Tier, TierOp, TierResult
from ...transfer.fetch.tier_index import TierIndex
from .. import messages
from .turns import Turns

_NEXT_STATUSES = {
    Status.WAITING: (Status.FETCHING, Status.PREFILL, Status.FINISHED),
    Status.FETCHING: (Status.PREFILL, Status.DECODE, Status.WAITING, Status.FINISHED),
    Status.PREFILL: (Status.DECODE, Status.HANDED_OFF, Status.WAITING, Status.FINISHED),
    Status.DECODE: (Status.WAITING, Status.FINISHED),
    Status.HANDED_OFF: (Status.FINISHED,),
}


class _LaunchedStep(NamedTuple):
    plan: StepPlan
    sequences: list[Sequence]  # one for each row
    keeps_gap: bool  # if not, it was sized for throughput


class Worker:
    def __init__(
        self,
        id: WorkerId,
        info: RunnerInfo,
        key_root: bytes,
        fit: CostFit,
        tier_contents: Mapping[Tier, list[BlockKey]] | None = None,
        draft_policy: DraftPolicy | None = None,
        takes_turns: bool = False,
        pool_name: PoolName | None = None,
    ) -> None:
        self.id = id
        self._pool_name = pool_name
        self._info = info
        self._key_root = key_root
        self._chains = KeyChains(key_root, info.block_size, info.sparse_tokens)
        self._fit = fit
        self._beam_token_ms = 0.0  # of the latest beam step. Each is a new sequence, and too short to measure itself
        self._slo = Slo().per_stage(info.num_stages)

        self._pool = BlockPool(info.num_blocks, info.overflow.num_blocks if info.overflow else 0)
        self._tiers = TierIndex(tier_contents or {})
        self._fetcher = Fetcher(id, self._pool, self._tiers, self._tell_router)
        self._blocks = BlockManager(self._pool, info, on_written=self._fetcher.save)
        self._receiver = Receiver(self._blocks, self._fetcher, self._tiers)
        self._prefetcher = Prefetcher(self._blocks, self._fetcher)
        self._stages = Stages(info, self._blocks, self._fetcher, on_failed=self._stage_failed)

        self._queues = SequenceQueues()
        prefixes = PrefixFinder(self._blocks, self._tiers)
        self._prefill = PrefillScheduler(self._queues, self._set_status, self._blocks, prefixes, self._receiver)
        self._decode = DecodeScheduler(self._queues, self._set_status, self._blocks, self._receiver, info.num_stages)
        self._draft_policy = draft_policy or DraftPolicy(info)
        self._turns = Turns(self._fetcher, self._queues) if takes_turns else None

        self._launched: deque[_LaunchedStep] = deque()
        self._retired: list[SequenceId] = []  # since the last plan
        self._events: list[messages.Event] = []  # since the last report
        self._reported_stats = messages.WorkerStats()
        self._num_steps = 0
        self._num_preemptions = 0

    # The step: plan, run (by the caller), absorb.

    def plan(self, core_part: float = 1.0) -> StepPlan | None:
        """The next step, sized for that part of the cores, or None if it has to wait for a result or a command."""
        if len(self._launched) == self._info.depth:
            return None
        if self._launched and not self._decode.can_plan_ahead():
            return None
        if self._turns and not self._turns.may_step:
            return None

        budget = self._new_budget(core_part)
        decode = self._decode.plan(budget)
        prefill = self._prefill.plan(budget)
        self._num_preemptions += decode.num_preempted
        num_tokens = dict.fromkeys(decode.sequences, 1)
        num_tokens.update(prefill.chunks)

        # Draft tokens use only time that no prompt wants.
        num_drafts = {}
        if decode.sequences and not prefill.chunks:
            num_drafts = self._draft_policy.plan(decode.sequences, budget, self._blocks)

        plan = None
        if num_tokens:
            plan = self._schedule(num_tokens, num_drafts)

        if decode.num_preempted or prefill.needs_replan:  # a fetch may now begin, or a handoff come in
            self._advance_fetches()
            if plan is None:
                return self.plan(core_part)
        return plan

    @property
    def gap_to_keep_ms(self) -> float:
        """The time within which the step just planned is to end, or 0 if no stream waits for it."""
        return self._slo.gap_ms if self._keeps_gap() else 0.0

    def _keeps_gap(self) -> bool:
        """A stage's worker may await the handoff of that very prompt, which cannot decode while the stage runs."""
        return self._decode.has_streams() and self._stages.running is None

    def _new_budget(self, core_part: float) -> Budget:
        cost = self._stages.step_cost(self._fit.cost)
        chunk_tokens = self._info.chunk_tokens
        handoff_imminent = self._decode.is_handoff_imminent(within_tokens=chunk_tokens)
        return Budget(cost, self._slo, chunk_tokens, core_part, self._keeps_gap(), handoff_imminent)

    def _schedule(self, num_tokens: dict[Sequence, int], num_drafts: dict[Sequence, int]) -> StepPlan:
        previous_rows = {}
        if self._launched:
            previous_rows = {sequence: index for index, sequence in enumerate(self._launched[-1].sequences)}

        rows = []
        copies: list[tuple[BlockId, BlockId]] = []
        for sequence, count in num_tokens.items():
            copies += self._blocks.pending_copies(sequence)
            block_ids = self._blocks.block_ids(sequence)
            rows.append(sequence.schedule(count, block_ids, previous_rows.get(sequence), num_drafts.get(sequence, 0)))

        plan = StepPlan(tuple(rows), tuple(self._retired), tuple(copies))
        self._retired.clear()
        self._launched.append(_LaunchedStep(plan, list(num_tokens), keeps_gap=self._keeps_gap()))
        return plan

    def absorb(self, results: list[RowResult], elapsed_ms: float) -> None:
        """Take in the results of the oldest launched step."""
        plan, sequences, _ = self._launched.popleft()
        self._num_steps += 1
        self._fit.observe(*as_run(plan, results, elapsed_ms))
        for sequence, row, result in zip(sequences, plan.rows, results, strict=True):
            sequence.num_in_flight -= len(row.token_ids)
            sequence.own_token_ms = result.own_ms / len(row.token_ids)
            if result.own_ms and sequence.request.is_beam_step:
                self._beam_token_ms = sequence.own_token_ms
            if sequence.status is Status.FINISHED:  # while this step was writing to its blocks
                self._free(sequence)
                continue
            for accepted in self._draft_policy.absorb(sequence, result):
                if not self._absorb_row(sequence, row, accepted):
                    break
        self._advance_fetches()

    def _absorb_row(self, sequence: Sequence, row: Row, result: RowResult) -> bool:
        """Take in one chunk or token. Returns whether the sequence goes on here."""
        self._blocks.advance(sequence, len(row.token_ids))
        ends_prompt = row.sample is not None and sequence.status is Status.PREFILL
        if ends_prompt and sequence.hands_off:
            self._blocks.publish_prompt(sequence)
        elif ends_prompt:
            self._blocks.share_tail(sequence)

        update = sequence.accept(result)
        if update is None:
            self._events.append(messages.Computed(sequence.id, sequence.num_computed))
            return True
        self._events.append(messages.Produced(sequence.id, update))
        if update.finish:
            self._set_status(sequence, Status.FINISHED)
            return False
        if sequence.hands_off:
            self._set_status(sequence, Status.HANDED_OFF)
            return False
        if ends_prompt:
            self._set_status(sequence, Status.DECODE)
        return True

    # A sequence's status.

    def _set_status(self, sequence: Sequence, status: Status) -> None:
        """The one way to change a status. It gives up what the old one held, and does what the new one calls for."""
        previous = sequence.status
        assert status in _NEXT_STATUSES[previous], f"a sequence went from {previous} to {status}"
        if previous is Status.FETCHING:
            self._receiver.remove(sequence)
            sequence.handoff = None

        self._queues.remove(sequence)
        sequence.status = status
        if status is not Status.FINISHED:
            self._queues.add(sequence)

        match status:
            case Status.WAITING:
                self._blocks.release(sequence)
            case Status.PREFILL:
                self._events.append(messages.Admitted(sequence.id, sequence.num_computed))
                self._stages.admitted(sequence)
            case Status.HANDED_OFF:
                self._free(sequence)
            case Status.FINISHED:
                self._blocks.unprotect(sequence)
                if previous is not Status.HANDED_OFF:
                    self._free(sequence)

    def _free(self, sequence: Sequence) -> None:
        """Free what a sequence that runs no more has held. While a step may write to its blocks, that has to wait."""
        if sequence.num_in_flight:
            return
        if self._tiers.enabled:
            self._fetcher.touch(self._blocks.window.in_window(sequence.keys, position=0))
        self._stages.remove(sequence)
        self._blocks.release(sequence)
        self._draft_policy.remove(sequence)
        self._retired.append(sequence.id)

    def _advance_fetches(self) -> None:
        """Call whenever blocks may have been freed, announced or copied."""
        self._stages.advance()
        while True:
            self._decode.admit_handoffs()
            all_fetched = self._receiver.advance()
            if not all_fetched:
                return
            for fetched in all_fetched:
                self._end_fetching(fetched)

    def _end_fetching(self, fetched: Fetched) -> None:
        sequence = fetched.sequence
        is_handoff = sequence.handoff is not None
        if is_handoff:
            self._events.append(messages.Received(sequence.id, fetched.complete))
        if not fetched.complete:  # the blocks that did land are cached, and the rest will be computed
            self._set_status(sequence, Status.WAITING)
            return
        sequence.num_computed = fetched.num_tokens
        if is_handoff:
            self._blocks.share_tail(sequence)
            self._set_status(sequence, Status.DECODE)
        else:
            self._blocks.take_snapshot(sequence)
            self._set_status(sequence, Status.PREFILL)

    # The router's commands.

    def handle(self, command: messages.Command) -> None:
        """Obey the router. The caller also passes `StartTransfer`, `Connect` and `RemovePeer` on to the links."""
        match command:
            case messages.Prefill() | messages.Receive():
                self._add_sequence(command)
            case messages.Announce():
                self._announce(command)
            case messages.AdvanceStage():
                self._stages.hear_progress(command.sequence_id, command.num_announced, command.num_taken)
            case messages.StopStage():
                self._stages.stop(command.sequence_id)
            case messages.Release():
                self._release(command.sequence_id)
            case messages.Replicate():
                self._replicate(command)
            case Pin() | StartTransfer() | FinishFetch() | Connect():
                self._fetcher.handle(command)
            case messages.RemovePeer():
                self._fetcher.remove_peer(command.peer)
            case messages.Ping():
                self._slo = command.slo.per_stage(self._info.num_stages)
                self._events.append(self._heartbeat())
            case _:
                assert_never(command)
        self._advance_fetches()

    def _add_sequence(self, command: messages.Prefill | messages.Receive) -> None:
        chain = self._chains.of(command.request)
        hands_off = isinstance(command, messages.Prefill) and command.hands_off
        sequence = Sequence(command.sequence_id, command.request, command.priority, chain, hands_off)
        if command.request.is_beam_step:
            sequence.own_token_ms = self._beam_token_ms
        if not self._blocks.could_ever_hold(sequence):  # the router checked, but against the pools of that time
            error = f"the request does not fit the {self._info.num_blocks} KV blocks of worker {self.id}"
            self._events.append(messages.Produced(sequence.id, Update.of_failure(Failure.TOO_LONG, error)))
            return
        if isinstance(command, messages.Receive):
            sequence.handoff = Handoff(command.source, sequence.keys_with_tail, len(sequence.tokens))
            sequence.new_handoff = not sequence.priority.background
        else:
            sequence.peer_prefix = command.peer_prefix
            if command.stage is not None:
                self._stages.add(sequence, command.stage)
        if hands_off and not sequence.is_helper:
            self._blocks.protect(sequence)
        self._queues.add(sequence)

    def _announce(self, announce: messages.Announce) -> None:
        sequence = self._queues.get(announce.sequence_id)
        if sequence is None or sequence.handoff is None:
            return
        sequence.handoff.num_announced = announce.num_tokens
        if announce.next_token is not None:
            sequence.tokens.append(announce.next_token)

    def _release(self, sequence_id: SequenceId) -> None:
        sequence = self._queues.get(sequence_id)
        if sequence is not None:
            self._set_status(sequence, Status.FINISHED)

    def _replicate(self, command: messages.Replicate) -> None:
        if not self._queues.waiting:  # whatever waits has first call on the pool
            self._prefetcher.fetch(command.source, command.keys)

    def drop_all(self) -> None:
        """The router is gone: end all that it asked for. The cache is kept."""
        for sequence in list(self._queues):
            self._set_status(sequence, Status.FINISHED)
        self._fetcher.router_lost()
        if self._turns:
            self._turns.router_lost()

    # The links and the tiers.

    def transfer_ended(self, number: int, error: str | None) -> None:
        self._fetcher.transfer_ended(number, error)
        self._advance_fetches()

    def take_tier_ops(self) -> list[TierOp]:
        """What the tiers should do next."""
        return self._fetcher.take_tier_ops()

    def tier_op_ended(self, result: TierResult) -> None:
        self._fetcher.tier_op_ended(result)
        self._advance_fetches()

    # What the router hears.

    def hello(self, pid: int, endpoint: Endpoint) -> messages.Hello:
        """Start afresh with a router. The message lists the whole cache, so what went unreported can be dropped."""
        self.drop_all()
        self.report()
        self._reported_stats = messages.WorkerStats()
        return messages.Hello(
            self.id,
            pid,
            endpoint,
            self._info,
            self._key_root,
            self._fit.cost,
            keys=self._pool.cached_keys(),
            tier_keys=self._tiers.all_keys(),
            peers=dict(self._fetcher.peers),
            pool_name=self._pool_name,
        )

    def report(self) -> messages.Report | None:
        """What the router has not heard yet, if anything."""
        if self._turns:
            self._events += self._turns.take_events(is_stepping=bool(self._launched))
        stats = messages.WorkerStats(
            num_running=self._blocks.num_admitted,
            num_waiting=len(self._queues.waiting),
            num_used_blocks=self._pool.num_used,
            num_cached_blocks=self._pool.num_cached,
            num_overflow_blocks=self._pool.num_used_in_overflow,
            num_preemptions=self._num_preemptions,
            tiers=self._tiers.stats(),
            in_long_step=not all(step.keeps_gap for step in self._launched),
        )
        stored, evicted = self._pool.take_events()
        saved, lost = self._tiers.take_events()
        if not (self._events or stored or evicted or saved or lost or stats != self._reported_stats):
            return None
        events, self._events = self._events, []
        self._reported_stats = stats
        return messages.Report(messages.pack(events), stats, stored, evicted, saved, lost)

    def _heartbeat(self) -> messages.Heartbeat:
        return messages.Heartbeat(
            num_steps=self._num_steps,
            stepping=bool(self._launched),
            num_transfers=self._fetcher.num_transfers,
            transferring=self._fetcher.transferring,
            cost=self._fit.cost,
            tier_block_ms=self._tiers.block_ms,
        )

    def _tell_router(self, event: FetchEvent) -> None:
        if self._turns:
            self._turns.hold(event)
        else:
            self._events.append(event)

    def _stage_failed(self, sequence_id: SequenceId) -> None:
        self._events.append(messages.StageFailed(sequence_id))

    # Invariants.

    def check(self) -> None:
        """Assert that every hold on a block belongs to a sequence, a stage or a copy."""
        self._pool.check([*self._blocks.holds(), *self._stages.holds(), *self._fetcher.holds()])

    @property
    def idle(self) -> bool:
        return not (self._queues or self._launched or self._pool.num_used or self._pool.num_used_in_overflow)
