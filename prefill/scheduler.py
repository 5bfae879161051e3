"""Chooses the prompt chunks of each step.

Prompts are served in priority order, chunk by chunk, so a short one overtakes a long one that is half done. Each is
admitted whole and as late as possible, so that it finds in the cache what those before it computed. Once admitted it
needs nothing more from anybody, and is never preempted.
"""

from bisect import insort

from ..engine.budget import Budget
from ..engine.sequence import Priority, Sequence
from ..engine.step import BlockId
from ..engine.tables import BlockTables


class PrefillScheduler:
    def __init__(self, tables: BlockTables) -> None:
        self._tables = tables
        self._queue: list[Sequence] = []  # by priority, admitted or not
        self._active: list[Sequence] = []  # the admitted ones
        self._starved: Sequence | None = None

    @property
    def starved(self) -> Priority | None:
        """The priority of the prompt that is waiting for room. Nothing behind it may be admitted."""
        return self._starved.priority if self._starved else None

    def add(self, sequence: Sequence) -> None:
        insort(self._queue, sequence, key=lambda queued: queued.priority)

    def is_active(self, sequence: Sequence) -> bool:
        return sequence in self._active

    def remove(self, sequence: Sequence) -> None:
        for holder in (self._queue, self._active):
            if sequence in holder:
                holder.remove(sequence)
        if sequence is self._starved:
            self._starved = None

    def plan(self, budget: Budget, rival: Priority | None) -> tuple[dict[Sequence, int], list[Sequence]]:
        """Each chosen sequence's token count, and which were admitted just now. `rival` waits for room elsewhere."""
        chunks: dict[Sequence, int] = {}
        admitted: list[Sequence] = []
        may_admit = True
        for sequence in self._queue:
            if not budget.chunk_size(0, 1):
                break
            if not sequence.blocks:
                if not may_admit:
                    continue
                cached = self._cached_prefix(sequence)
                if leader := self._computing_next_block(sequence, len(cached)):
                    sequence = leader  # it lends its turn, and will find the block in the cache
                elif not budget.chunk_size(len(cached) * self._tables.block_size, 1):
                    break
                elif may_admit := self._admit(sequence, cached, rival):
                    admitted.append(sequence)
                else:
                    continue
            start = sequence.num_scheduled
            if sequence not in chunks and (count := budget.chunk_size(start, len(sequence.tokens) - start)):
                budget.take_chunk(start, count)
                chunks[sequence] = count
        return chunks, admitted

    def _admit(self, sequence: Sequence, cached: list[BlockId], rival: Priority | None) -> bool:
        if (rival is not None and rival < sequence.priority) or not self._tables.admit(sequence, cached):
            self._starved = sequence
            return False
        if sequence is self._starved:
            self._starved = None
        self._active.append(sequence)
        return True

    def _num_reusable_blocks(self, sequence: Sequence) -> int:
        """The last token is always run, because its logits are needed; and scoring needs every token's."""
        return 0 if sequence.scores_prompt else (len(sequence.tokens) - 1) // self._tables.block_size

    def _cached_prefix(self, sequence: Sequence) -> list[BlockId]:
        return self._tables.pool.lookup(sequence.keys[: self._num_reusable_blocks(sequence)])

    def _computing_next_block(self, sequence: Sequence, index: int) -> Sequence | None:
        """The admitted sequence, if any, that is going to write the very block that this one needs next."""
        if index >= self._num_reusable_blocks(sequence):
            return None
        end, key = (index + 1) * self._tables.block_size, sequence.keys[index]
        return next((s for s in self._active if s.num_computed < end <= len(s.tokens) and s.keys[index] == key), None)
