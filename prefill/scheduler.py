"""Chooses the prompt chunks of each step, and admits the prompts that they belong to.

Prompts are served in priority order, chunk by chunk, so a short one overtakes a long one that is half done. Each is
admitted whole and as late as possible, so that it finds in the cache what those before it computed; only a prefix that
must be fetched is sent for while it still queues. Once admitted it needs nothing more from anybody, and is never
preempted. The exception is a prompt longer than its window's table, which starts again if it cannot get a block.
"""

from dataclasses import dataclass, field
from itertools import islice

from ..engine.scheduling.block_manager import BlockManager
from ..engine.scheduling.budget import Budget
from ..engine.scheduling.queues import SequenceQueues
from ..engine.scheduling.sequence import Sequence, SetStatus, Status
from ..transfer.fetch.receiver import Receiver
from .prefixes import Prefix, PrefixFinder

_PREFETCH_DEPTH = 8  # how far down the queue prefixes are fetched ahead


@dataclass
class PrefillPlan:
    chunks: dict[Sequence, int] = field(default_factory=dict)  # how many tokens each runs
    needs_replan: bool = False  # a fetch is to begin, or blocks were freed


class PrefillScheduler:
    def __init__(
        self,
        queues: SequenceQueues,
        set_status: SetStatus,
        blocks: BlockManager,
        prefixes: PrefixFinder,
        receiver: Receiver,
    ) -> None:
        self._queues = queues
        self._set_status = set_status
        self._blocks = blocks
        self._prefixes = prefixes
        self._receiver = receiver

    def plan(self, budget: Budget) -> PrefillPlan:
        plan = PrefillPlan()
        self._fill_step(budget, plan)
        if self._queues.waiting and not self._queues.waiting.blocked:
            self._prefetch(budget, plan)
        return plan

    def _fill_step(self, budget: Budget, plan: PrefillPlan) -> None:
        for sequence in self._queues.prompts():
            if not budget.has_room_for_chunk(0):
                return
            comes_in_bursts = sequence.request.forks or sequence.priority.background
            if plan.chunks and comes_in_bursts and not budget.has_time_to_fill():
                return
            if sequence.status is Status.PREFILL:
                self._grow_or_restart(sequence, plan)
            if sequence.status is not Status.WAITING:
                self._add_chunk(sequence, budget, plan)
                continue
            if not self._queues.waiting.may_admit(sequence):
                continue

            num_cached = self._prefixes.num_cached_blocks(sequence)
            leader = self._prefixes.prefix_leader(sequence, num_cached, self._queues.admitted_prompts())
            if leader is not None:  # this prompt lends it the turn, and will then find the block in the cache
                self._add_chunk(leader, budget, plan)
                continue

            if not budget.has_room_for_chunk(num_cached * self._blocks.block_size):
                return
            if self._admit(sequence, self._prefixes.best(sequence, num_cached, budget.cost), plan):
                self._add_chunk(sequence, budget, plan)
            else:
                self._queues.waiting.block(sequence)

    def _add_chunk(self, sequence: Sequence, budget: Budget, plan: PrefillPlan) -> None:
        if sequence.status is not Status.PREFILL or sequence in plan.chunks:
            return
        start = sequence.num_scheduled
        num_wanted = min(sequence.num_runnable - start, self._blocks.room(sequence))
        own_token_ms = sequence.own_token_ms
        if sequence.scores_prompt and not own_token_ms:  # until that is measured, it is taken to double a token's cost
            own_token_ms = budget.cost.token_ms
        num_tokens = budget.chunk_size(start, num_wanted, own_token_ms)
        if num_tokens:
            budget.take_chunk(start, num_tokens, own_token_ms)
            plan.chunks[sequence] = num_tokens

    def _prefetch(self, budget: Budget, plan: PrefillPlan) -> None:
        """Admit those of the next prompts whose prefix has to be fetched, so that it arrives before their turn."""
        for sequence in islice(self._queues.prompts(), _PREFETCH_DEPTH):
            if sequence.status is not Status.WAITING or not self._prefixes.may_fetch(sequence):
                continue
            num_cached = self._prefixes.num_cached_blocks(sequence)
            if self._prefixes.prefix_leader(sequence, num_cached, self._queues.admitted_prompts()):
                continue
            prefix = self._prefixes.best(sequence, num_cached, budget.cost)
            if prefix.needs_fetch:
                self._admit(sequence, prefix, plan)

    def _admit(self, sequence: Sequence, prefix: Prefix, plan: PrefillPlan) -> bool:
        """Give the prompt its blocks, on top of the prefix, if there is room."""
        start = prefix.num_blocks * self._blocks.block_size
        if prefix.needs_fetch:
            peer = sequence.peer_prefix.source if sequence.peer_prefix else None
            if not self._receiver.admit(sequence, sequence.keys[: prefix.num_blocks], start, peer):
                return False
            self._set_status(sequence, Status.FETCHING)
            plan.needs_replan = True
        else:
            if not self._blocks.admit(sequence, start, incoming={}):
                return False
            sequence.num_computed = start
            self._blocks.copy_tail(sequence)
            self._set_status(sequence, Status.PREFILL)
        sequence.peer_prefix = None  # a peer is asked once
        return True

    def _grow_or_restart(self, sequence: Sequence, plan: PrefillPlan) -> None:
        """A windowed prompt's table runs out when the blocks that left its window are still held by others."""
        if not self._blocks.is_full(sequence) or sequence.num_in_flight or sequence in plan.chunks:
            return
        if self._blocks.can_grow(sequence):
            self._blocks.grow(sequence)
        elif self._blocks.num_admitted > 1:  # alone, it only has to wait for copies to end
            self._set_status(sequence, Status.WAITING)
            plan.needs_replan = True
