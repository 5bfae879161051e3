"""Which prefixes a worker has, as far as the router knows. It is a hint: being wrong costs time, never correctness."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence

from ..engine.kv.keys import BlockKey


class KeyBag:
    """The keys of several prompts. A key that they share counts once, and stays until the last of them leaves."""

    def __init__(self) -> None:
        self._counts: Counter[BlockKey] = Counter()

    def __len__(self) -> int:
        return len(self._counts)

    def __contains__(self, key: BlockKey) -> bool:
        return key in self._counts

    def add(self, keys: Iterable[BlockKey]) -> None:
        self._counts.update(keys)

    def remove(self, keys: Iterable[BlockKey]) -> None:
        for key in keys:
            self._counts[key] -= 1
            if not self._counts[key]:
                del self._counts[key]


class PrefixIndex:
    """What the worker has reported, plus what it has been sent and so will soon have."""

    def __init__(self, keys: Iterable[BlockKey]) -> None:
        self._cached = set(keys)
        self.expected = KeyBag()

    def update(self, stored: Iterable[BlockKey], evicted: Iterable[BlockKey]) -> None:
        self._cached.update(stored)
        self._cached.difference_update(evicted)

    def num_matching(self, keys: Sequence[BlockKey]) -> int:
        """How many leading keys it has. Pools evict from the tail, so a binary search will do."""
        if not keys or self._lacks(keys[0]):
            return 0
        return bisect_left(keys, True, key=self._lacks)

    def _lacks(self, key: BlockKey) -> bool:
        return key not in self._cached and key not in self.expected
