"""Chooses the sequences that decode in each step, and admits those that other workers hand over.

A handoff is admitted as early as possible, so that its blocks move while its prompt is still being computed. A decoding
sequence that needs a block when none is free preempts the last in priority, which waits to be prefilled again. So the
first always advances, and a full pool cannot lock up. For a block of the overflow, only those that hold some are
preempted.

A worker with several stages has a step in each. A sequence's next token cannot enter the first stage until its last has
left the last, so the sequences are dealt among those steps.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from ..engine.scheduling.block_manager import BlockManager
from ..engine.scheduling.budget import Budget
from ..engine.scheduling.queues import SequenceQueues
from ..engine.scheduling.sequence import Sequence, SetStatus, Status
from ..transfer.fetch.receiver import Receiver
from .choices import ChoiceLimit


@dataclass
class DecodePlan:
    sequences: list[Sequence] = field(default_factory=list)  # that decode one token each
    num_preempted: int = 0


class DecodeScheduler:
    def __init__(
        self, queues: SequenceQueues, set_status: SetStatus, blocks: BlockManager, receiver: Receiver, num_stages: int
    ) -> None:
        self._num_stages = num_stages
        self._queues = queues
        self._set_status = set_status
        self._blocks = blocks
        self._receiver = receiver

    # Handoffs.

    def admit_handoffs(self) -> None:
        """Reserve blocks for the handoffs at the head of the queue, for as long as there is room."""
        blocked = self._queues.waiting.blocked
        while blocked:
            sequence = blocked[0]
            handoff = sequence.handoff
            if handoff is None:  # a prompt is first, and the prefill scheduler will try it again
                return
            if not self._receiver.admit(sequence, handoff.keys, handoff.num_tokens, handoff.source):
                return
            self._set_status(sequence, Status.FETCHING)

    def has_streams(self) -> bool:
        """Whether a user's request is decoding, or is on its way here to decode. Nobody waits for a job item."""
        decoding = self._queues.decode
        if decoding and not decoding[0].priority.background:
            return True
        incoming = (*self._queues.waiting.blocked, *self._queues.fetching)
        return any(sequence.handoff and not sequence.priority.background for sequence in incoming)

    def is_handoff_imminent(self, within_tokens: int) -> bool:
        """Whether a user's stream has just been handed over, or will be within this many more tokens of prefill.

        None counts once a prompt is under way here, as the router then holds a first token until the second comes.
        """
        if self._queues.prefill:
            return False
        for sequence in (*self._queues.waiting.blocked, *self._queues.fetching, *self._queues.decode):
            if not sequence.new_handoff:
                continue
            handoff = sequence.handoff
            if handoff is None or handoff.num_tokens - handoff.num_announced <= within_tokens:
                return True
        return False

    # Steps.

    def can_plan_ahead(self) -> bool:
        """Whether a step can be planned while another runs: not if it must preempt."""
        if self._job_item_must_yield():
            return False
        decoding = self._queues.decode
        if self._blocks.can_all_grow(len(decoding)):  # as it usually is, which spares counting
            return True
        return self._blocks.can_all_grow(sum(map(self._blocks.is_full, decoding)))

    def plan(self, budget: Budget) -> DecodePlan:
        plan = DecodePlan()
        if self._job_item_must_yield():
            self._preempt(self._queues.decode[-1], plan)
        most_rows = math.ceil(len(self._queues.decode) / self._num_stages)
        choices = ChoiceLimit(self._queues.decode, budget)
        for sequence in self._queues.decode:  # preemption shortens the queue, but only beyond this point
            if len(plan.sequences) == most_rows:
                break
            if sequence.num_in_flight and self._num_stages > 1:
                continue
            if sequence.num_scheduled == sequence.max_slots:
                continue  # its last token is in flight
            if plan.sequences and plan.sequences[-1].priority.background and not budget.has_time_to_fill():
                break  # job items only fill the step, though one always runs
            if sequence.request.forks and not choices.allows(sequence, plan.sequences):
                continue
            if self._blocks.is_full(sequence):
                self._make_room_to_grow(sequence, plan)
                if self._blocks.lacks_overflow(sequence):
                    continue
                if not self._blocks.can_grow(sequence):
                    break
                self._blocks.grow(sequence)
            budget.take_token(sequence.num_scheduled, sequence.own_token_ms)
            sequence.new_handoff = False
            plan.sequences.append(sequence)
        return plan

    def _job_item_must_yield(self) -> bool:
        """Whether a job item is decoding while an interactive request lacks room."""
        decoding = self._queues.decode
        blocked = self._queues.waiting.blocked
        if not decoding or not blocked:
            return False
        return decoding[-1].priority.background and not blocked[0].priority.background

    def _make_room_to_grow(self, sequence: Sequence, plan: DecodePlan) -> None:
        """Preempt the sequences behind this one, from the last, until it can grow or none is left."""
        while not self._blocks.can_grow(sequence):
            behind: Iterator[Sequence] = takewhile(lambda other: other is not sequence, reversed(self._queues.decode))
            if self._blocks.lacks_overflow(sequence):
                behind = filter(self._blocks.holds_overflow, behind)
            last = next(behind, None)
            if last is None:
                return
            self._preempt(last, plan)

    def _preempt(self, sequence: Sequence, plan: DecodePlan) -> None:
        self._set_status(sequence, Status.WAITING)
        plan.num_preempted += 1
