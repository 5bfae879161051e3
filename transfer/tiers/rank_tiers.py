"""One rank's `Tiers`: opens its stores, runs each one's operations on a thread, and reports each result once."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

from torch import Tensor

from ...engine.backends.overflow import Overflow
from ...engine.config import Config
from ...engine.errors import StartError
from ...engine.host import memory_bytes
from ..fetch.tier import LoadBlocks, OnTierResult, SaveBlocks, Tier, TierOp, TierResult, TouchBlocks
from ..io.blocks import Blocks
from ..io.copying import Copier
from ..io.executor import SerialExecutor
from .disk import DiskStore
from .files import file_bytes
from .folders import as_start_errors, rank_folder
from .host import HostStore
from .store import Store

_CLOSE_S = 1.0


def open_stores(
    config: Config,
    pool: Tensor,
    fingerprint: bytes,
    number: int,
    rank: int,
    make_copier: Callable[[], Copier],
    overflow: Overflow | None = None,
) -> dict[Tier, Store]:
    """The stores that the config turns on, less the overflow. `number` is from `claim_number`. Raises StartError."""
    kv = config.kv
    blocks = Blocks(pool, overflow)
    block_bytes = blocks.block_bytes
    taken = Counter({overflow.plan.tier: overflow.blocks.nbytes} if overflow else {})
    stores: dict[Tier, Store] = {}
    if kv.host_memory:
        _check_holds_a_block("kv.host_memory", kv.host_memory, block_bytes)
        node_bytes = memory_bytes()
        if kv.host_memory > node_bytes:
            raise StartError(f"kv.host_memory is {kv.host_memory:,} bytes, but this node has only {node_bytes:,}")
    if num_blocks := (kv.host_memory - taken["host"]) // block_bytes:
        try:
            stores[Tier.HOST] = HostStore(blocks, num_blocks, make_copier())
        except RuntimeError as error:
            raise StartError(f"kv.host_memory is {kv.host_memory:,} bytes, which could not be had: {error}") from error
    if kv.disk_path:
        _check_holds_a_block("kv.disk_size", kv.disk_size, file_bytes(block_bytes))
    if kv.disk_path and (limit_bytes := kv.disk_size - taken["disk"]) >= file_bytes(block_bytes):
        with as_start_errors(kv.disk_path):
            folder = rank_folder(kv.disk_path, number, rank)
            timeout_s = config.timeouts.transfer_s
            stores[Tier.DISK] = DiskStore(blocks, folder, fingerprint, limit_bytes, timeout_s, make_copier)
    return stores


def _check_holds_a_block(setting: str, num_bytes: int, block_bytes: int) -> None:
    if num_bytes < block_bytes:
        raise StartError(f"{setting} is {num_bytes:,} bytes, but one block takes {block_bytes:,} there")


class RankTiers:
    def __init__(self, stores: dict[Tier, Store]) -> None:
        self.contents = {tier: store.keys() for tier, store in stores.items()}
        self._stores = stores
        self._executors = {tier: SerialExecutor(f"tier-{tier}") for tier in stores}
        # Loads that may hang run apart, so that no save holds its blocks while a load waits for the disk.
        self._load_executor = SerialExecutor("tier-loads")
        self._reporting = threading.Lock()  # evictions are reported in the order in which they were taken

    def submit(self, op: TierOp, on_result: OnTierResult) -> None:
        store = self._stores[op.tier]
        executor = self._executors[op.tier]
        submitted_s = time.monotonic()
        if isinstance(op, TouchBlocks):
            executor.submit(partial(store.touch, op.keys))
            return
        if isinstance(op, SaveBlocks):
            save = partial(store.save, op.keys, op.blocks, submitted_s)
            executor.submit(partial(self._run, op, save, on_result))
            return

        wait_for_steps = store.load_copier.fence()

        def load() -> int:
            wait_for_steps()
            return store.load(op.keys, op.blocks, submitted_s)

        run_load = partial(self._run, op, load, on_result)
        if store.loads_may_hang:
            executor.submit(partial(self._load_executor.submit, run_load))  # still after the saves that came first
        else:
            executor.submit(run_load)

    def close(self) -> None:
        for executor in (*self._executors.values(), self._load_executor):
            executor.stop(wait_s=_CLOSE_S)
        for store in self._stores.values():
            store.close()

    def _run(self, op: SaveBlocks | LoadBlocks, copy_blocks: Callable[[], int], on_result: OnTierResult) -> None:
        evictions = self._stores[op.tier].evictions
        began_s = time.perf_counter()
        try:
            num_done = copy_blocks()
        except Exception as cause:
            evictions.record_error(cause)
            num_done = 0
        elapsed_ms = (time.perf_counter() - began_s) * 1000
        with self._reporting:
            lost, error = evictions.take()
            on_result(TierResult(op.number, num_done, lost, elapsed_ms, error))
