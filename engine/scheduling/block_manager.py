"""Owns the sequences' block tables. Prompts and handoffs are both admitted through here, by one rule.

A sequence gets room for all its known tokens and some growth, or nothing. It is admitted only if that leaves a
block to spare for each admitted sequence that may outgrow its table, so admission seldom causes a preemption.

A group of layers that slides holds only the blocks in the window, and at most `Window.max_blocks` to begin with. The
first group's later blocks may lie in an overflow, where `Window.overflows` says so.

A recurrent state changes in place, so it is never shared. A sequence that starts from a snapshot copies it in its first
step. To leave a snapshot, it gives its state to the cache, and starts from that.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from ..kv.keys import BlockKey, group_key, num_blocks_for
from ..kv.pool import BlockPool
from ..kv.table import NOT_HELD, BlockCopy, BlockTable
from ..kv.window import Window
from ..step import BlockId, RunnerInfo
from .sequence import Sequence
from .snapshots import snapshot_positions

GROWTH_TOKENS = 64  # reserving all of `max_tokens` would leave most of the pool empty


class MissingBlock(NamedTuple):
    """A block of a table that does not yet have the KV that belongs in it."""

    key: BlockKey
    block: BlockId
    end: int  # the position after its last token
    is_final: bool  # nothing will write to it again, unlike a tail or a state


class BlockManager:
    def __init__(self, pool: BlockPool, info: RunnerInfo, on_written: Callable[[BlockKey, BlockId], None]) -> None:
        """`on_written` hears of each full block that is computed or fetched, while it is still held."""
        self.pool = pool
        self.block_size = info.block_size
        self.window = Window(info)
        self._num_groups = info.num_groups
        self._info = info
        self._on_written = on_written
        self._tables: dict[Sequence, BlockTable] = {}
        self._block_ids: dict[Sequence, tuple[BlockId, ...]] = {}  # of the tables that have not changed since asked for
        self._protected: dict[Sequence, list[BlockKey]] = {}

    @property
    def num_admitted(self) -> int:
        return len(self._tables)

    @property
    def num_spare(self) -> int:
        """The blocks that neither a handoff nor an admitted sequence's next step may need."""
        return max(0, self.pool.num_unprotected - len(self._tables) * self._num_groups)

    def could_ever_hold(self, sequence: Sequence) -> bool:
        return self._info.max_length is None or sequence.max_slots <= self._info.max_length

    def holds(self) -> Iterator[BlockId]:
        for table in self._tables.values():
            yield from self._held(table)

    def _held(self, table: BlockTable) -> list[BlockId]:
        places = self.window.places(len(table.blocks) // self._num_groups, table.skipped)
        sources = [copy.source for copy in table.pending_copies]
        return [*map(table.blocks.__getitem__, places), *table.spare, *table.state, *sources]

    # What a step needs of a table.

    def block_ids(self, sequence: Sequence) -> tuple[BlockId, ...]:
        """The same tuple for as long as the table stays the same, since most steps change few tables."""
        block_ids = self._block_ids.get(sequence)
        if block_ids is None:
            table = self._tables[sequence]
            block_ids = self._block_ids[sequence] = (*table.state, *table.blocks)
        return block_ids

    def _table_to_change(self, sequence: Sequence) -> BlockTable:
        """Every change to a table's blocks or state begins here."""
        self._block_ids.pop(sequence, None)
        return self._tables[sequence]

    def pending_copies(self, sequence: Sequence) -> tuple[BlockCopy, ...]:
        """None once a step of the sequence is under way, as that step makes them."""
        return () if sequence.num_in_flight else self._tables[sequence].pending_copies

    def next_snapshot(self, sequence: Sequence) -> int | None:
        """The position at which a step must end, for the state to be cached."""
        return next((end for end in self._tables[sequence].snapshots if end > sequence.num_computed), None)

    # Admission.

    def admit(self, sequence: Sequence, start: int, incoming: Mapping[BlockKey, BlockId]) -> bool:
        """Build a table for running from position `start` on, if there is room.

        A full block before `start` is a cached one, or else one that is `incoming` for another sequence, or else blank.
        The caller fills what is missing, and then sets `num_computed`.
        """
        assert sequence not in self._tables
        if len(self._tables) >= self._info.max_batch:
            return False

        skipped = self.window.skipped(start)
        num_slots = min(len(sequence.tokens) + GROWTH_TOKENS, sequence.max_slots)
        whole_length = num_blocks_for(num_slots, self.block_size)
        length = min(whole_length, self.window.max_blocks + len(skipped))
        places = self.window.places(length, skipped)
        shared = self._find_shared(sequence, start, incoming)
        snapshot = self._find_snapshot(sequence, start)
        blank_places = [place for place in places if place not in shared]
        spare_places = range(length * self._num_groups, whole_length * self._num_groups, self._num_groups)
        if not self.window.num_full_groups:
            spare_places = range(0)
        cached = [*shared.values(), *snapshot.values()]
        if not self._has_room(cached, [*blank_places, *spare_places]):
            return False

        snapshots = self._plan_snapshots(sequence)
        self.pool.acquire(cached)
        blocks = [NOT_HELD] * (length * self._num_groups)
        for place in places:
            blocks[place] = shared[place] if place in shared else self._blank_for(place)
        state = self.pool.acquire((), self._info.num_state_blocks)
        spare = [self._blank_for(place) for place in spare_places]
        copies = tuple(BlockCopy(source, state[index]) for index, source in snapshot.items())
        self._tables[sequence] = BlockTable(blocks, skipped, spare[::-1], state, snapshots, copies)
        return True

    def _has_room(self, cached: list[BlockId], blank_places: list[int]) -> bool:
        num_in_overflow = sum(map(self.window.overflows, blank_places))
        num_growing = sum(self._capacity(other) < other.max_slots for other in self._tables)
        num_in_pool = len(blank_places) - num_in_overflow + self._info.num_state_blocks
        return self.pool.can_acquire(cached, num_in_pool + num_growing * self._num_groups, num_in_overflow)

    def _blank_for(self, place: int) -> BlockId:
        return self.pool.acquire_blank(in_overflow=self.window.overflows(place))

    def _find_shared(self, sequence: Sequence, start: int, incoming: Mapping[BlockKey, BlockId]) -> dict[int, BlockId]:
        """The blocks before `start` that need no blank one, by their place in the table."""
        shared = {}
        for place, key in self.window.keyed_places(sequence.keys[: start // self.block_size], start).items():
            block = self.pool.find(key)
            if block is None:
                block = incoming.get(key)
            if block is not None:
                shared[place] = block
        return shared

    def missing_blocks(self, sequence: Sequence, keys: list[BlockKey], num_tokens: int) -> Iterator[MissingBlock]:
        """What has to be fetched before an admitted sequence can skip its first `num_tokens`, which have these keys."""
        table = self._tables[sequence]
        for place, key in self.window.keyed_places(keys, num_tokens).items():
            if self.pool.find(key) != table.blocks[place]:
                end = (place // self._num_groups + 1) * self.block_size
                yield MissingBlock(key, table.blocks[place], min(end, num_tokens), is_final=end <= num_tokens)
        copied = {copy.target for copy in table.pending_copies}
        for key, block in zip(self._state_keys(sequence, num_tokens), table.state, strict=True):
            if block not in copied:
                yield MissingBlock(key, block, num_tokens, is_final=False)

    def release(self, sequence: Sequence) -> None:
        """Take back the sequence's table, if it has one. Full blocks stay cached, so starting again is often cheap."""
        assert sequence.num_in_flight == 0
        self._block_ids.pop(sequence, None)
        table = self._tables.pop(sequence, None)
        if table is not None:
            self.pool.release(self._held(table))
        sequence.rewind()

    # Growth.

    def room(self, sequence: Sequence) -> int:
        """How many more tokens the sequence can run: up to the end of its table, or to its next snapshot."""
        capacity = self._capacity(sequence)
        return min(capacity, self.next_snapshot(sequence) or capacity) - sequence.num_scheduled

    def is_full(self, sequence: Sequence) -> bool:
        """Whether the sequence's next token needs another block."""
        return sequence.num_scheduled == self._capacity(sequence)

    def can_grow(self, sequence: Sequence) -> bool:
        table = self._tables[sequence]
        first_is_elsewhere = bool(table.spare) or self.window.overflows(len(table.blocks))
        return self.pool.num_free >= self._num_groups - first_is_elsewhere and not self.lacks_overflow(sequence)

    def lacks_overflow(self, sequence: Sequence) -> bool:
        """Whether the table's next block belongs in the overflow, and that is full."""
        table = self._tables[sequence]
        return self.window.overflows(len(table.blocks)) and not table.spare and not self.pool.num_free_in_overflow

    def holds_overflow(self, sequence: Sequence) -> bool:
        return self._capacity(sequence) > self.window.overflow_index * self.block_size

    def can_all_grow(self, num_sequences: int) -> bool:
        if self._info.overflow is not None and self.pool.num_free_in_overflow < num_sequences:
            return False
        return self.pool.num_free >= num_sequences * self._num_groups

    def grow(self, sequence: Sequence) -> None:
        """Add a block for each group."""
        table = self._table_to_change(sequence)
        table.blocks.append(table.spare.pop() if table.spare else self._blank_for(len(table.blocks)))
        table.blocks += self.pool.acquire((), self._num_groups - 1)

    def make_room(self, sequence: Sequence, num_tokens: int) -> int:
        """Grow a table towards that many more tokens, using only blocks that nobody may need. Returns how many fit."""
        end = min(sequence.num_scheduled + num_tokens, sequence.max_slots)
        while self._capacity(sequence) < end and self.can_all_grow(len(self._tables) + 1):
            self.grow(sequence)
        return min(end, self._capacity(sequence)) - sequence.num_scheduled

    def advance(self, sequence: Sequence, num_tokens: int) -> None:
        """Count tokens whose KV has been written, cache the blocks that they filled, and slide the window."""
        table = self._tables[sequence]
        first = sequence.num_computed // self.block_size
        sequence.num_computed += num_tokens
        for index in range(first, sequence.num_computed // self.block_size):
            if not sequence.is_helper:
                for group, block in enumerate(self._at(table, index)):
                    self.publish(block, group_key(sequence.keys[index], group))
        if table.pending_copies:
            self._drop_copies(table)
        if self.window.slides:
            self._slide(sequence, table)
        if sequence.num_computed in table.snapshots:
            self.take_snapshot(sequence)

    def _drop_copies(self, table: BlockTable) -> None:
        self.pool.release([copy.source for copy in table.pending_copies])
        table.pending_copies = ()

    def _slide(self, sequence: Sequence, table: BlockTable) -> None:
        first = table.skipped.stop
        table.skipped = self.window.skipped(sequence.num_computed)
        for index in range(first, table.skipped.stop):
            blocks = self._table_to_change(sequence).blocks
            for place in range(index * self._num_groups + self.window.num_full_groups, (index + 1) * self._num_groups):
                self.pool.release([blocks[place]])
                blocks[place] = NOT_HELD
            if self._capacity(sequence) < len(sequence.tokens) and self.can_grow(sequence):
                self.grow(sequence)  # before anybody else takes the blocks

    def _capacity(self, sequence: Sequence) -> int:
        return len(self._tables[sequence].blocks) // self._num_groups * self.block_size

    def _at(self, table: BlockTable, index: int) -> list[BlockId]:
        """Each group's block."""
        return table.blocks[index * self._num_groups : (index + 1) * self._num_groups]

    # Caching.

    def publish(self, block: BlockId, key: BlockKey) -> None:
        """Cache a full block."""
        self.pool.publish(block, key)
        self._on_written(key, block)

    def publish_prompt(self, sequence: Sequence) -> None:
        """Cache every block of a computed prompt, the tail too. The sequence must write no more."""
        table = self._tables[sequence]
        for place, key in self.window.keyed_places(sequence.keys_with_tail, sequence.num_computed).items():
            self.pool.publish(table.blocks[place], key)
        for key, block in zip(self._state_keys(sequence, sequence.num_computed), table.state, strict=True):
            self.pool.publish(block, key)

    def protect(self, sequence: Sequence) -> None:
        """Evict the blocks of the sequence's prompt last, until `unprotect`, as another worker is to fetch them."""
        keys = self.window.in_window(sequence.keys_with_tail, len(sequence.tokens))
        self._protected[sequence] = keys
        self.pool.protect(keys)

    def unprotect(self, sequence: Sequence) -> None:
        self.pool.unprotect(self._protected.pop(sequence, ()))

    # Snapshots of a recurrent state.

    def take_snapshot(self, sequence: Sequence) -> None:
        """Cache the state as it is now, unless that would take blocks that somebody needs."""
        table = self._tables[sequence]
        keys = self._state_keys(sequence, sequence.num_computed)
        is_cached = all(key in self.pool for key in keys)
        if is_cached or table.pending_copies or self.pool.num_unprotected < len(keys) + len(self._tables):
            return
        assert not sequence.num_in_flight
        ends_block = sequence.num_computed % self.block_size == 0  # any other is for forks, and not for the tiers
        publish = self.publish if ends_block else self.pool.publish
        for key, block in zip(keys, table.state, strict=True):
            publish(block, key)
        snapshot = table.state
        self._table_to_change(sequence).state = self.pool.acquire((), len(keys))
        table.pending_copies = tuple(map(BlockCopy, snapshot, table.state))

    def _plan_snapshots(self, sequence: Sequence) -> list[int]:
        if not self._info.num_state_blocks:
            return []
        num_seen = len(self.pool.lookup(sequence.reusable_keys)) * self.block_size
        return snapshot_positions(sequence, self._info.turn_end_ids, num_seen, self.block_size)

    def _find_snapshot(self, sequence: Sequence, position: int) -> dict[int, BlockId]:
        """Those of its blocks that are cached, by their place in a state."""
        found = map(self.pool.find, self._state_keys(sequence, position))
        return {index: block for index, block in enumerate(found) if block is not None}

    def _state_keys(self, sequence: Sequence, position: int) -> list[BlockKey]:
        if not self._info.num_state_blocks or not position:
            return []
        return self.window.state_keys(sequence.prefix_key(position))

    # Forks, which share even a prompt's tail: each copies it, and goes on from there.

    def share_tail(self, sequence: Sequence) -> None:
        """Let forks copy the sequence's tail as it is now. It goes on writing there, but only to later slots."""
        if not sequence.request.forks:
            return
        index, num_tail_tokens = divmod(sequence.num_computed, self.block_size)
        if num_tail_tokens:
            key = sequence.fork_key(sequence.num_computed)
            for group, block in enumerate(self._at(self._tables[sequence], index)):
                self.pool.publish(block, group_key(key, group))
        self.take_snapshot(sequence)

    def find_tail(self, sequence: Sequence) -> list[BlockId] | None:
        """A shared tail that has all of the sequence's last block but its last token: each group's, then the state."""
        for key in sequence.fork_keys:
            keys = [group_key(key, group) for group in range(self._num_groups)]
            keys += self._state_keys(sequence, len(sequence.tokens) - 1)
            blocks = self.pool.lookup(keys)
            if len(blocks) == len(keys):
                return blocks
        return None

    def copy_tail(self, sequence: Sequence) -> None:
        """Skip to the last token, if a shared tail allows. The step that runs that token first copies the tail."""
        index = (len(sequence.tokens) - 1) // self.block_size
        if sequence.num_computed != index * self.block_size:
            return
        tail = self.find_tail(sequence)
        if tail is None:
            return
        table = self._tables[sequence]
        self.pool.acquire(tail)
        self._drop_copies(table)
        table.pending_copies = tuple(map(BlockCopy, tail, [*self._at(table, index), *table.state]))
        sequence.num_computed = len(sequence.tokens) - 1
