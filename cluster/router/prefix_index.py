"""Which prefixes a worker has, as far as the router knows. It is a hint: being wrong costs time, never correctness."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence

from ...engine.kv.keys import BlockKey
from ...engine.kv.window import Window
from ..messages import Hello, Report


class KeyCounter(dict[BlockKey, int]):
    """The keys of several prompts. A key that they share counts once, and stays until the last of them leaves."""

    def add(self, keys: Iterable[BlockKey]) -> None:
        for key in keys:
            self[key] = self.get(key, 0) + 1

    def remove(self, keys: Iterable[BlockKey]) -> None:
        for key in keys:
            self[key] -= 1
            if not self[key]:
                del self[key]


class PrefixIndex:
    """One worker's keys. Each `num_` query returns the length, in blocks, of the prefix that a sequence could skip."""

    def __init__(self, hello: Hello) -> None:
        self.window = Window(hello.info)
        self.pooled = set(hello.keys)
        self.tiered = set(hello.tier_keys)
        self.expected = KeyCounter()  # of the prompts that the worker has been sent, and so will soon have

    def update(self, report: Report) -> None:
        self.pooled.update(report.stored)
        self.pooled.difference_update(report.evicted)
        self.tiered.update(report.saved)
        self.tiered.difference_update(report.lost)

    def has(self, key: BlockKey) -> bool:
        return key in self.pooled or key in self.tiered

    def num_fetchable(self, keys: Sequence[BlockKey]) -> int:
        """The prefix that another worker could fetch from this one now."""
        return self._longest_hit(keys, self.pooled.__contains__)

    def num_matching(self, keys: Sequence[BlockKey]) -> int:
        """The prefix that will be in the pool by the time that a new prompt's turn comes."""
        return self._longest_hit(keys, self._will_have)

    def num_loadable(self, keys: Sequence[BlockKey]) -> int:
        """The prefix that the pool and the tiers will then have between them."""
        return self._longest_hit(keys, self._can_load)

    def _will_have(self, key: BlockKey) -> bool:
        return key in self.pooled or key in self.expected

    def _can_load(self, key: BlockKey) -> bool:
        return self.has(key) or key in self.expected

    def _longest_hit(self, keys: Sequence[BlockKey], has: Callable[[BlockKey], bool]) -> int:
        if not self.window.hits_any_prefix:
            return self.window.longest_hit(keys, has)
        if not keys or not has(keys[0]):
            return 0
        return bisect_left(keys, True, key=lambda key: not has(key))  # caches evict a prompt's last blocks first


def num_matching_in_each(indexes: Sequence[PrefixIndex], keys: Sequence[BlockKey]) -> list[int]:
    """`num_matching` of each index. Most have nothing, or as much as the one searched last, which needs no search."""
    if not keys or not indexes[0].window.hits_any_prefix:
        return [index.num_matching(keys) for index in indexes]

    matches = []
    first_key = keys[0]
    num_found = 0  # by the latest search
    last_hit: BlockKey | None = None
    first_miss: BlockKey | None = None
    for index in indexes:
        pooled = index.pooled
        expected = index.expected
        if last_hit in pooled or last_hit in expected:
            if first_miss not in pooled and first_miss not in expected:
                matches.append(num_found)
                continue
        elif first_key not in pooled and first_key not in expected:
            matches.append(0)
            continue
        num_found = index.num_matching(keys)
        matches.append(num_found)
        last_hit = keys[num_found - 1]
        first_miss = keys[num_found] if num_found < len(keys) else None
    return matches
