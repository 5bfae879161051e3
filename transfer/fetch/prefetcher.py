"""Fetches a peer's blocks into the cache, for no sequence. That is all that a replica is to its holder."""

from collections.abc import Iterable
from functools import partial

from ...engine.kv.keys import BlockKey
from ...engine.scheduling.block_manager import BlockManager
from ...engine.step import WorkerId
from .fetcher import Fetch, Fetcher


class Prefetcher:
    def __init__(self, blocks: BlockManager, fetcher: Fetcher) -> None:
        self._blocks = blocks
        self._fetcher = fetcher
        self._busy_sources: set[WorkerId] = set()

    def fetch(self, source: WorkerId, keys: Iterable[BlockKey]) -> None:
        """Begin to fetch as many of the keys as there is room for, unless the last fetch from there is under way."""
        if source in self._busy_sources:
            return
        pool = self._blocks.pool
        missing = [key for key in keys if key not in pool]
        del missing[self._blocks.num_spare // 2 :]  # a copy holds its blocks, and a prompt may come meanwhile
        if not missing:
            return
        fetch = Fetch(source, tuple(missing), tuple(pool.acquire((), len(missing))))
        self._busy_sources.add(source)
        self._fetcher.start(fetch, None, partial(self._land, source, fetch))
        pool.release(fetch.blocks)  # the copy's own hold is now the only one

    def _land(self, source: WorkerId, fetch: Fetch, num_landed: int) -> None:
        self._busy_sources.remove(source)
        for block, key in zip(fetch.blocks[:num_landed], fetch.keys, strict=False):
            self._blocks.publish(block, key)
