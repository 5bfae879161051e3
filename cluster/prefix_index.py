"""Which prefixes a worker has, as far as the router knows. It is a hint: being wrong costs time, never correctness."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from ..engine.kv.keys import BlockKey
from ..engine.kv.window import Window
from .messages import Hello, Report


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
    """What the worker has reported of its pool and its tiers, plus what it has been sent and so will soon have.

    Each query tells after how many of the keys a sequence could start.
    """

    def __init__(self, hello: Hello) -> None:
        self._window = Window(hello.info)
        self._pooled = set(hello.keys)
        self._tiered = set(hello.tier_keys)
        self.expected = KeyBag()

    def update(self, report: Report) -> None:
        self._pooled.update(report.stored)
        self._pooled.difference_update(report.evicted)
        self._tiered.update(report.saved)
        self._tiered.difference_update(report.lost)

    def num_fetchable(self, keys: Sequence[BlockKey]) -> int:
        """By another worker, now."""
        return self._hit(keys, self._pooled.__contains__)

    def num_matching(self, keys: Sequence[BlockKey]) -> int:
        return self._hit(keys, lambda key: key in self._pooled or key in self.expected)

    def num_loadable(self, keys: Sequence[BlockKey]) -> int:
        """With the tiers' help, or 0 if they are empty."""
        if not self._tiered:
            return 0
        return self._hit(keys, lambda key: key in self._tiered or key in self._pooled or key in self.expected)

    def _hit(self, keys: Sequence[BlockKey], has: Callable[[BlockKey], bool]) -> int:
        if self._window.slides:
            return self._window.longest_hit(keys, has)
        if not keys or not has(keys[0]):
            return 0
        return bisect_left(keys, True, key=lambda key: not has(key))  # caches evict from the tail
