"""The memory behind a KV pool, made so that another process on the same host or GPU can map it.

On the CPU it is a file with no name, which a peer gets only by knowing the secret in the owner's endpoint.
"""

import mmap
import secrets
import weakref
from io import FileIO
from typing import Literal

import msgspec
import torch
from torch import Tensor

from ...engine.backends.overflow import Overflow
from ...engine.step import OverflowPlan
from ..fetch.link import Endpoint
from ..io import cuda
from ..io.connection import Address
from ..io.copying import Copier, HostCopier
from ..io.descriptors import fetch_files, offer_files, unnamed_file
from ..io.listener import Listener
from ..io.waiting import Deadline


class _HostMapping(msgspec.Struct, frozen=True):
    secret: bytes
    num_blocks: int
    block_bytes: int


class _OverflowMapping(msgspec.Struct, frozen=True):
    secret: bytes
    plan: OverflowPlan
    block_bytes: int


class PoolMemory:
    """One pool's memory, and the means to map the pools of peers on the same kind of device."""

    def __init__(self, device: Literal["cpu", "cuda"]) -> None:
        self.device = device
        self._bytes: Tensor | None = None  # until `allocate`: the pool's size is known only once the weights are loaded
        self._file: FileIO | None = None  # on the CPU
        self._secret = secrets.token_bytes(32)

    @property
    def gpu(self) -> str | None:
        """The GPU's UUID, or None on the CPU."""
        return None if self.device == "cpu" else cuda.current_uuid()

    def allocate(self, num_bytes: int) -> Tensor:
        """Zeroed, page-aligned uint8. On the CPU a page takes memory only once it is touched. Call this once."""
        assert self._bytes is None
        if self.device == "cuda":
            self._bytes = cuda.allocate(num_bytes, mmap.PAGESIZE)
            return self._bytes
        self._file = unnamed_file("kvbaton-pool")
        weakref.finalize(self, self._file.close)
        self._file.truncate(num_bytes)
        self._bytes = _map(self._file, num_bytes)
        return self._bytes

    def copier(self) -> Copier:
        """A new copier for the pool's device. On a GPU, call this on the stream that steps run on."""
        assert self._bytes is not None
        return HostCopier() if self.device == "cpu" else cuda.CudaCopier(self._bytes.device)

    def export(self, pool: Tensor, listener: Listener) -> bytes:
        """What a peer's `attach` needs in the endpoint's `mapping`."""
        assert self._bytes is not None and pool.data_ptr() == self._bytes.data_ptr()
        if self.device == "cuda":
            return cuda.export(pool)
        assert self._file is not None
        offer_files(listener, self._secret, [self._file])
        return msgspec.msgpack.encode(_HostMapping(self._secret, *pool.shape))

    def attach(self, peer: Endpoint, deadline: Deadline) -> Tensor:
        """A peer's pool, to be read only. It stays mapped for as long as the tensor lives."""
        if self.device == "cuda":
            assert self._bytes is not None
            return cuda.attach(peer.mapping, self._bytes.device)
        mapping = msgspec.msgpack.decode(peer.mapping, type=_HostMapping)
        (file,) = fetch_files(Address(*peer.rendezvous, mapping.secret), deadline)
        with file:
            return _map(file, mapping.num_blocks * mapping.block_bytes).view(mapping.num_blocks, mapping.block_bytes)


def export_overflow(overflow: Overflow, listener: Listener) -> bytes:
    """What a peer's `attach_overflow` needs in the endpoint's `overflow_mapping`."""
    secret = secrets.token_bytes(32)
    offer_files(listener, secret, [overflow.file])
    return msgspec.msgpack.encode(_OverflowMapping(secret, overflow.plan, overflow.blocks.shape[1]))


def attach_overflow(peer: Endpoint, deadline: Deadline) -> Overflow | None:
    if not peer.overflow_mapping:
        return None
    mapping = msgspec.msgpack.decode(peer.overflow_mapping, type=_OverflowMapping)
    (file,) = fetch_files(Address(*peer.rendezvous, mapping.secret), deadline)
    return Overflow(mapping.plan, file, mapping.block_bytes)


def _map(file: FileIO, num_bytes: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(file.fileno(), num_bytes), dtype=torch.uint8)
