"""The host tier: a second pool, in host memory. One thread calls it."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

from ...engine.kv.keys import BlockKey
from ..fetch.tier import Tier
from ..io.blocks import Blocks, copy_now
from ..io.copying import Copier
from .store import EvictionLog


class HostStore:
    loads_may_hang = False

    def __init__(self, pool: Blocks, num_blocks: int, copier: Copier) -> None:
        self.evictions = EvictionLog(Tier.HOST)
        self.load_copier = copier
        self._copier = copier
        self._pool = pool
        self._memory = Blocks(copier.on_host(num_blocks, pool.block_bytes))
        self._slots: OrderedDict[BlockKey, int] = OrderedDict()  # least recently saved first
        self._free = list(reversed(range(num_blocks)))

    def keys(self) -> list[BlockKey]:
        return list(self._slots)

    def save(self, keys: Sequence[BlockKey], blocks: Sequence[int], submitted_s: float) -> int:
        to_copy: dict[BlockKey, int] = {}  # the pool's block for each new key
        for key, block in zip(keys, blocks, strict=True):
            if key not in self._slots:
                if not self._free:
                    oldest = next(iter(self._slots))
                    to_copy.pop(oldest, None)  # a save larger than the tier evicts its own first blocks
                    self._evict(oldest)
                self._slots[key] = self._free.pop()
                to_copy[key] = block
                self.evictions.discard(key)
            self._slots.move_to_end(key)
        slots = [self._slots[key] for key in to_copy]
        try:
            copy_now(self._copier, self._memory, slots, self._pool, list(to_copy.values()))
        except Exception:
            for key in to_copy:
                self._evict(key)
            raise
        return len(keys)

    def load(self, keys: Sequence[BlockKey], blocks: Sequence[int], submitted_s: float) -> int:
        slots = [self._slots[key] for key in takewhile(lambda key: key in self._slots, keys)]
        copy_now(self._copier, self._pool, blocks[: len(slots)], self._memory, slots)
        if len(slots) < len(keys):
            self.evictions.add(keys[len(slots)])
        return len(slots)

    def touch(self, keys: Sequence[BlockKey]) -> None:
        for key in keys:
            if key in self._slots:
                self._slots.move_to_end(key)

    def close(self) -> None:
        pass

    def _evict(self, key: BlockKey) -> None:
        self._free.append(self._slots.pop(key))
        self.evictions.add(key)
