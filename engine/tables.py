"""Gives sequences their block tables, and takes them back. Both schedulers admit through here, by one rule.

A sequence gets room for all its known tokens and some growth, or nothing. It is admitted only if that leaves a
block to spare for each admitted sequence that may outgrow its table, so admission seldom causes a preemption.
"""

from .kv.keys import num_blocks_for
from .kv.pool import BlockPool
from .sequence import Sequence
from .step import BlockId, SequenceId

GROWTH_TOKENS = 64  # reserving all of `max_tokens` would leave most of the pool empty


class BlockTables:
    def __init__(self, pool: BlockPool, block_size: int, max_sequences: int) -> None:
        self.pool = pool
        self.block_size = block_size
        self._max_sequences = max_sequences
        self.admitted: dict[SequenceId, Sequence] = {}

    def could_ever_hold(self, sequence: Sequence) -> bool:
        return sequence.num_slots_at_most <= self.pool.num_blocks * self.block_size

    def admit(self, sequence: Sequence, cached: list[BlockId], arriving: list[BlockId] | None = None) -> bool:
        """Build its table on `cached` blocks, then on blocks `arriving` for another sequence, then on blank ones."""
        assert not sequence.blocks
        if len(self.admitted) >= self._max_sequences:
            return False
        shared = cached + (arriving or [])
        num_slots = min(len(sequence.tokens) + GROWTH_TOKENS, sequence.num_slots_at_most)
        num_new = num_blocks_for(num_slots, self.block_size) - len(shared)
        num_spare = sum(self._capacity(other) < other.num_slots_at_most for other in self.admitted.values())
        if not self.pool.can_acquire(shared, num_new + num_spare):
            return False
        sequence.blocks = self.pool.acquire(shared, num_new)
        sequence.num_computed = len(cached) * self.block_size
        self.admitted[sequence.id] = sequence
        return True

    def is_full(self, sequence: Sequence) -> bool:
        """Whether its next token needs another block."""
        return sequence.num_scheduled == self._capacity(sequence)

    def grow(self, sequence: Sequence) -> None:
        sequence.blocks += self.pool.acquire((), 1)

    def make_room(self, sequence: Sequence, num_tokens: int) -> int:
        """Grow it towards that many more tokens, using only blocks that nobody may need. Returns how many fit."""
        end = min(sequence.num_scheduled + num_tokens, sequence.num_slots_at_most)
        while self._capacity(sequence) < end and self.pool.num_free > len(self.admitted):
            self.grow(sequence)
        return min(end, self._capacity(sequence)) - sequence.num_scheduled

    def advance(self, sequence: Sequence, num_tokens: int) -> None:
        """Count tokens whose KV has been written, and cache the blocks that they filled."""
        first = sequence.num_computed // self.block_size
        sequence.num_computed += num_tokens
        for index in range(first, sequence.num_computed // self.block_size):
            self.pool.publish(sequence.blocks[index], sequence.keys[index])

    def publish_whole(self, sequence: Sequence) -> None:
        """Cache every block of a computed prompt, the partial one too. The sequence must write no more."""
        for block, key in zip(sequence.blocks, sequence.keys_with_tail, strict=True):
            self.pool.publish(block, key)

    def release(self, sequence: Sequence) -> None:
        """Take back its table, if it has one. Its full blocks stay cached, so starting again is often cheap."""
        assert sequence.num_in_flight == 0
        self.pool.release(sequence.blocks)
        self.admitted.pop(sequence.id, None)
        sequence.blocks, sequence.num_computed = [], 0

    def _capacity(self, sequence: Sequence) -> int:
        return len(sequence.blocks) * self.block_size
