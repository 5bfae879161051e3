"""The disk tier. No thread touches both the pool and the disk, so a disk that hangs can hold on to no block.

    pool --save--> backlog --writer--> files --readers--> a buffer each --load--> pool
                      `----------------------------^ until the file is there

A save has ended once its blocks are in the backlog. If a write then fails, the key is reported as lost.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from ...engine.kv.keys import BlockKey
from ..fetch.tier import Tier
from ..io.blocks import Blocks, copy_now
from ..io.copying import Copier
from ..io.executor import SerialExecutor
from .files import BlockFiles
from .folders import Folder
from .store import EvictionLog

BACKLOG_BYTES = 256 << 20
PATIENCE_S = 0.25  # how long a save may wait for room in the backlog
_NUM_READERS = 4  # one core checks about 2 GB/s, which is less than a fast disk reads
_CLOSE_S = 2.0


class DiskStore:
    loads_may_hang = True

    def __init__(
        self,
        pool: Blocks,
        folder: Folder,
        fingerprint: bytes,
        limit_bytes: int,
        timeout_s: float,
        make_copier: Callable[[], Copier],
    ) -> None:
        block_bytes = pool.block_bytes
        self.evictions = EvictionLog(Tier.DISK)
        self.load_copier = make_copier()
        self._save_copier = make_copier()
        self._pool = pool
        self._timeout_s = timeout_s
        self._files = BlockFiles(folder, fingerprint, block_bytes, limit_bytes, self.evictions)

        num_slots = max(1, min(BACKLOG_BYTES, limit_bytes) // block_bytes)
        self._staged = self._save_copier.on_host(num_slots, block_bytes)  # the blocks of the backlog
        self._staged_rows = self._staged.numpy()
        self._changed = threading.Condition()
        self._free = list(reversed(range(num_slots)))  # a stack, so a disk that keeps up needs few pages
        self._slots: dict[BlockKey, int] = {}  # of the blocks that have no file yet
        self._backlog: OrderedDict[BlockKey, None] = OrderedDict()  # to be written, or else touched
        self._writing = False
        self._writer = SerialExecutor("tier-write")

        self._buffers = self.load_copier.on_host(_NUM_READERS, block_bytes)
        self._readers = [SerialExecutor("tier-read") for _ in range(_NUM_READERS)]
        self._reads: list[Future[bool]] = []  # the latest of each reader

    def keys(self) -> list[BlockKey]:
        return self._files.keys()

    def save(self, keys: Sequence[BlockKey], blocks: Sequence[int], submitted_s: float) -> int:
        for index, (key, block) in enumerate(zip(keys, blocks, strict=True)):
            with self._changed:
                if self._has(key):
                    self._add_to_backlog(key)
                    continue
                patience_s = submitted_s + PATIENCE_S - time.monotonic()
                if not self._changed.wait_for(lambda: self._free, patience_s):
                    return index
                slot = self._free.pop()
            try:
                copy_now(self._save_copier, Blocks(self._staged), [slot], self._pool, [block])
            except Exception:
                self._free.append(slot)
                raise
            with self._changed:
                self._slots[key] = slot
                self.evictions.discard(key)
                self._add_to_backlog(key)
        return len(keys)

    def load(self, keys: Sequence[BlockKey], blocks: Sequence[int], submitted_s: float) -> int:
        num_done = 0
        while num_done < len(keys):
            piece = keys[num_done : num_done + _NUM_READERS]
            num_read = self._read_piece(piece, submitted_s + self._timeout_s)
            target_blocks = blocks[num_done : num_done + num_read]
            copy_now(self.load_copier, self._pool, target_blocks, Blocks(self._buffers), range(num_read))
            num_done += num_read
            if num_read < len(piece):
                break
        # Damage seldom comes alone. The rest are about to be computed, so have them all saved afresh.
        for key in keys[num_done:]:
            self._files.distrust(key)
            self.evictions.add(key)
        return num_done

    def touch(self, keys: Sequence[BlockKey]) -> None:
        with self._changed:
            for key in filter(self._has, keys):
                self._add_to_backlog(key)

    def close(self) -> None:
        """Give the backlog a moment to be written."""
        for reader in self._readers:
            reader.stop()
        self._writer.stop(wait_s=_CLOSE_S)

    def _has(self, key: BlockKey) -> bool:
        return key in self._slots or self._files.has(key)

    def _add_to_backlog(self, key: BlockKey) -> None:
        self._backlog[key] = None
        self._backlog.move_to_end(key)
        if not self._writing:
            self._writing = True
            self._writer.submit(self._write_backlog)

    def _write_backlog(self) -> None:
        while True:
            with self._changed:
                if not self._backlog:
                    self._writing = False
                    return
                key, _ = self._backlog.popitem(last=False)
                slot = self._slots.get(key)
            try:
                if slot is None:
                    self._files.touch(key)
                else:
                    self._files.write(key, self._staged_rows[slot].data)
            except OSError as error:
                self.evictions.record_error(error)
                self.evictions.add(key)
            if slot is not None:
                with self._changed:
                    self._free.append(self._slots.pop(key))
                    self._changed.notify()

    def _read_piece(self, keys: Sequence[BlockKey], until_s: float) -> int:
        """Read each key into a buffer, and return how many leading keys came whole."""
        # A read that an earlier load gave up may still write to its buffer.
        is_stuck = not all(read.done() for read in self._reads)
        if is_stuck or time.monotonic() >= until_s:
            self._record_timeout()
            return 0

        self._reads = [Future() for _ in keys]
        for reader, read, key, buffer in zip(self._readers, self._reads, keys, self._buffers.numpy(), strict=False):
            reader.submit(partial(self._read, read, key, buffer))
        if wait(self._reads, until_s - time.monotonic()).not_done:
            self._record_timeout()
            return 0
        return len(list(takewhile(Future.result, self._reads)))

    def _record_timeout(self) -> None:
        self.evictions.record_error(TimeoutError(f"reading has taken over timeouts.transfer_s ({self._timeout_s:g} s)"))

    def _read(self, read: Future[bool], key: BlockKey, buffer: NDArray[np.uint8]) -> None:
        found = False
        try:
            found = self._read_staged(key, buffer)
            if not found:
                found = self._files.read(key, buffer.data)
        except OSError as error:
            self.evictions.record_error(error)
        finally:
            read.set_result(found)

    def _read_staged(self, key: BlockKey, buffer: NDArray[np.uint8]) -> bool:
        """Fill the buffer from the backlog, if the block is still there."""
        with self._changed:
            if key not in self._slots:
                return False
            np.copyto(buffer, self._staged_rows[self._slots[key]])
            return True
