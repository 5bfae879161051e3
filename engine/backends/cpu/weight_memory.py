"""Where packed weights lie: one after another on huge pages, in a process's own memory or in a file that it shares.

A step reads every weight once, so small pages would cost it a miss in the TLB for every 4 KiB.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import sys
from collections.abc import Iterator
from io import FileIO
from typing import Protocol

import torch
from torch import Tensor

_SLAB_BYTES = 256 << 20  # mapped at a time. Untouched pages cost nothing
_HUGE_PAGE_BYTES = 2 << 20
_LENGTH_BYTES = 8
_MAP_FIXED = 0x10  # which Python's `mmap` lacks
_MADV_COLLAPSE = 25  # since Linux 6.1


class WeightMemory(Protocol):
    def keep(self, weights: Tensor) -> Tensor:
        """A contiguous copy, which must not be written to."""


class PrivateWeights:
    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def keep(self, weights: Tensor) -> Tensor:
        if weights.nbytes > len(self._free):
            slab = mmap.mmap(-1, max(weights.nbytes, _SLAB_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(slab, dtype=torch.uint8)
        kept = _viewed_as(self._free, weights).copy_(weights)
        self._free = self._free[weights.nbytes :]
        return kept


class _Slab:
    """A part of a file, mapped read-only where huge pages can back it. It may reach beyond the file's end."""

    def __init__(self, descriptor: int, offset: int, num_bytes: int) -> None:
        self.offset = offset
        self.end = offset + num_bytes
        # `mmap` takes no address. So it reserves a range, and owns it, and the file is laid over an aligned part.
        self._range = mmap.mmap(-1, num_bytes + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
        whole = torch.frombuffer(self._range, dtype=torch.uint8)
        self._num_skipped = -whole.data_ptr() % _HUGE_PAGE_BYTES
        self.bytes = whole[self._num_skipped :][:num_bytes]
        _map_over(self.bytes, descriptor, offset)
        with contextlib.suppress(AttributeError, OSError):  # enough, where `shmem_enabled` is `advise`
            self._range.madvise(mmap.MADV_HUGEPAGE)

    def make_huge(self, offset: int) -> None:
        """Linux's default gives a shared file huge pages only when asked for each. The others that map it get them."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                self._range.madvise(_MADV_COLLAPSE, self._num_skipped + offset - self.offset, _HUGE_PAGE_BYTES)


class SharedWeights:
    """Weights in a file that several processes fill with the same matrices, in the same order.

    Whichever comes to a matrix first writes it. The others compare it with their own, so a process whose checkpoint
    has changed neither reads nor spoils its neighbours' weights: from the first difference on it keeps its own.

        | how far it is written | ... | matrices ... | matrices ... |
        0                      2 MiB      a slab         a slab
    """

    def __init__(self, file: FileIO) -> None:
        self._descriptor = file.fileno()
        self._file = file  # which must stay open
        self._slab: _Slab | None = None
        self._offset = _HUGE_PAGE_BYTES  # of the next matrix
        self._own: PrivateWeights | None = None

    def keep(self, weights: Tensor) -> Tensor:
        if self._own is None:
            shared = self._place(weights.contiguous())
            if shared is not None:
                return shared
            self._own = PrivateWeights()
        return self._own.keep(weights)

    def _place(self, weights: Tensor) -> Tensor | None:
        """The next matrix of the file, unless that differs."""
        previous_end = self._offset
        slab = self._slab_with_room(weights.nbytes)
        start = self._offset
        self._offset += weights.nbytes
        with self._locked():
            written_end = max(int.from_bytes(os.pread(self._descriptor, _LENGTH_BYTES, 0)), _HUGE_PAGE_BYTES)
            if written_end == previous_end:
                self._write(weights, start, slab)
                written_end = self._offset
        if written_end < self._offset:
            return None
        shared = _viewed_as(slab.bytes[start - slab.offset :], weights)
        return shared if torch.equal(shared, weights) else None

    def _slab_with_room(self, num_bytes: int) -> _Slab:
        if self._slab is None or self._offset + num_bytes > self._slab.end:
            self._offset = _round_up(self._offset)
            self._slab = _Slab(self._descriptor, self._offset, _round_up(max(num_bytes, _SLAB_BYTES)))
        return self._slab

    def _write(self, weights: Tensor, start: int, slab: _Slab) -> None:
        """The length is written last, so what a dying process leaves half done is written again."""
        end = start + weights.nbytes
        for page in range(_round_up(start), end, _HUGE_PAGE_BYTES):
            os.pwrite(self._descriptor, b"\0", page + _HUGE_PAGE_BYTES - 1)  # it must be in the file, and not all hole
            slab.make_huge(page)
        data = weights.view(-1).view(torch.uint8).numpy().data
        num_written = 0
        while num_written < len(data):
            num_written += os.pwrite(self._descriptor, data[num_written:], start + num_written)
        os.pwrite(self._descriptor, end.to_bytes(_LENGTH_BYTES), 0)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Unlike `flock`, this excludes processes that were passed one descriptor. It ends with its holder."""
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)


def _map_over(memory: Tensor, descriptor: int, offset: int) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    address = memory.data_ptr()
    if libc.mmap(address, len(memory), mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor, offset) != address:
        raise OSError(ctypes.get_errno(), "the shared weights cannot be mapped")


def _viewed_as(memory: Tensor, model: Tensor) -> Tensor:
    """The first of these bytes, with the type and shape of `model`."""
    return memory[: model.nbytes].view(model.dtype).view(model.shape)


def _round_up(num_bytes: int) -> int:
    return num_bytes + -num_bytes % _HUGE_PAGE_BYTES
