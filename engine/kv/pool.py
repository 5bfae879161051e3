"""Who holds each KV block, and what it holds. The bytes themselves are the runner's.

A block is in exactly one state, and a new holder takes from them in this order:

    empty      no holder and no key
    idle       no holder, cached under its key; the least recently used goes first
    protected  the same, but a handoff has yet to fetch it
    held       one or more holders; never taken

A block gets its key only once it is written, and loses it before it is reused. The slots that the key names are not
written in between.

The blocks of an overflow (overflow.py) are here too. They have their own free lists, and the counts leave them out.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from ..step import BlockId
from .keys import BlockKey


class FreeLists:
    """The blocks of one memory that nobody holds."""

    def __init__(self, ids: range) -> None:
        self.empty = [BlockId(block) for block in reversed(ids)]  # a stack, to touch few pages
        self.idle: OrderedDict[BlockId, None] = OrderedDict()
        self.protected: OrderedDict[BlockId, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self.empty) + len(self.idle) + len(self.protected)

    def __iter__(self) -> Iterator[BlockId]:
        return chain(self.empty, self.idle, self.protected)


class BlockPool:
    def __init__(self, num_blocks: int, num_overflow_blocks: int = 0) -> None:
        self.num_blocks = num_blocks
        self._num_overflow_blocks = num_overflow_blocks
        self._num_holders = [0] * (num_blocks + num_overflow_blocks)
        self._blocks: dict[BlockKey, BlockId] = {}
        self._keys: dict[BlockId, BlockKey] = {}
        self._free = FreeLists(range(num_blocks))
        self._free_overflow = FreeLists(range(num_blocks, len(self._num_holders)))
        self._num_protectors: Counter[BlockKey] = Counter()
        self._changes: dict[BlockKey, bool] = {}  # whether each is cached now

    @property
    def num_cached(self) -> int:
        """Blocks that nobody holds but that a lookup can still find."""
        return len(self._free.idle) + len(self._free.protected)

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_unprotected(self) -> int:
        """The free blocks that no handoff is waiting for."""
        return len(self._free.empty) + len(self._free.idle)

    @property
    def num_used(self) -> int:
        return self.num_blocks - self.num_free

    @property
    def num_free_in_overflow(self) -> int:
        return len(self._free_overflow)

    @property
    def num_used_in_overflow(self) -> int:
        return self._num_overflow_blocks - self.num_free_in_overflow

    def cached_keys(self) -> list[BlockKey]:
        return list(self._blocks)

    def __contains__(self, key: BlockKey) -> bool:
        return key in self._blocks

    def find(self, key: BlockKey) -> BlockId | None:
        return self._blocks.get(key)

    def lookup(self, keys: Iterable[BlockKey]) -> list[BlockId]:
        """The blocks of the longest cached run of leading keys. `acquire` them before anything else allocates."""
        blocks = []
        for key in keys:
            block = self._blocks.get(key)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def can_acquire(self, shared: Sequence[BlockId], num_new: int, num_new_in_overflow: int = 0) -> bool:
        unheld = [block for block in shared if self._num_holders[block] == 0]
        num_in_pool = sum(map(self.num_blocks.__gt__, unheld))
        if num_new + num_in_pool > self.num_free:
            return False
        return num_new_in_overflow + len(unheld) - num_in_pool <= self.num_free_in_overflow

    def acquire(self, shared: Sequence[BlockId], num_new: int = 0) -> list[BlockId]:
        """Hold the `shared` blocks and `num_new` blank ones, and return them in that order."""
        assert self.can_acquire(shared, num_new)
        for block in shared:
            if self._num_holders[block] == 0:
                del self._free_list(block)[block]
            self._num_holders[block] += 1
        return [*shared, *(self._take_blank(self._free) for _ in range(num_new))]

    def acquire_blank(self, in_overflow: bool) -> BlockId:
        return self._take_blank(self._free_overflow if in_overflow else self._free)

    def release(self, blocks: Sequence[BlockId]) -> None:
        """Let go of a table. Its last blocks will be evicted before its first, which more requests share."""
        for block in reversed(blocks):
            assert self._num_holders[block] > 0, f"block {block} was released twice"
            self._num_holders[block] -= 1
            if self._num_holders[block] > 0:
                continue
            if block in self._keys:
                self._free_list(block)[block] = None
            else:
                self._lists_of(block).empty.append(block)

    def publish(self, block: BlockId, key: BlockKey) -> None:
        """Cache a held, written block, in place of any key that it had. If another has this key, nothing changes."""
        assert self._num_holders[block] > 0
        if key not in self._blocks:
            self.unpublish(block)
            self._blocks[key] = block
            self._keys[block] = key
            self._changes[key] = True

    def unpublish(self, block: BlockId) -> None:
        """Take away a block's key, if it has one. The block must not be idle or protected."""
        key = self._keys.pop(block, None)
        if key is not None:
            del self._blocks[key]
            self._changes[key] = False

    def protect(self, keys: Sequence[BlockKey]) -> None:
        """Evict the blocks with these keys last, whether they are cached already or will be."""
        for key in reversed(keys):
            self._num_protectors[key] += 1
            self._refile(key)

    def unprotect(self, keys: Sequence[BlockKey]) -> None:
        """Undo one `protect`."""
        for key in reversed(keys):
            self._num_protectors[key] -= 1
            if self._num_protectors[key] == 0:
                del self._num_protectors[key]
                self._refile(key)

    def reset(self) -> None:
        """Forget every cached block of the pool that nobody holds."""
        self.release(self.acquire((), self.num_free))

    def take_events(self) -> tuple[list[BlockKey], list[BlockKey]]:
        """The keys stored and the keys evicted since the last call. No key is in both."""
        changes, self._changes = self._changes, {}
        stored = [key for key, is_cached in changes.items() if is_cached]
        evicted = [key for key, is_cached in changes.items() if not is_cached]
        return stored, evicted

    def check(self, holds: Iterable[BlockId]) -> None:
        """Assert the invariants, given every hold that anybody has."""
        held = Counter(holds)
        assert held == {block: count for block, count in enumerate(self._num_holders) if count}, "holders differ"
        assert sorted([*held, *self._free, *self._free_overflow]) == list(range(len(self._num_holders)))
        assert self._blocks == {key: block for block, key in self._keys.items()}
        for lists in (self._free, self._free_overflow):
            assert not any(block in self._keys for block in lists.empty)
            assert all(block in self._free_list(block) for block in (*lists.idle, *lists.protected))

    def _lists_of(self, block: BlockId) -> FreeLists:
        return self._free if block < self.num_blocks else self._free_overflow

    def _free_list(self, block: BlockId) -> OrderedDict[BlockId, None]:
        lists = self._lists_of(block)
        return lists.protected if self._keys[block] in self._num_protectors else lists.idle

    def _refile(self, key: BlockKey) -> None:
        """Move a free block to the list that its protectors now call for, unless it is there."""
        block = self._blocks.get(key)
        if block is None or self._num_holders[block]:
            return
        lists = self._lists_of(block)
        right = self._free_list(block)
        other = lists.idle if right is lists.protected else lists.protected
        if block in other:
            right[block] = other.pop(block)

    def _take_blank(self, lists: FreeLists) -> BlockId:
        if lists.empty:
            block = lists.empty.pop()
        else:
            evictable = lists.idle or lists.protected
            block, _ = evictable.popitem(last=False)
            self.unpublish(block)
        self._num_holders[block] = 1
        return block
