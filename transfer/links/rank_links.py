"""One rank's `Links`: picks the link and the thread for each transfer, and reports its end exactly once.

A transfer has `timeout_s` from when its turn comes, and ends within twice that of `start`, unless it is stuck inside
CUDA and may still touch its blocks.
"""

import time
import uuid
from functools import partial

import torch
from torch import Tensor

from ...engine import defaults
from ...engine.backends.overflow import Overflow
from ...engine.kv.slices import BlockSlice
from ..fetch.link import Endpoint, LinkKind, OnEnd, Transfer, link_between
from ..io.copying import Copier, HostCopier
from ..io.cuda import CudaCopier, SideStream
from ..io.executor import SerialExecutor
from ..io.listener import Listener
from ..io.waiting import Deadline, LinkError
from . import gloo
from .communicator import Connect
from .mapped import MappedLink
from .memory import PoolMemory, export_overflow
from .nccl import NcclPair
from .paired import PairedLink
from .sliced import SlicedPool

_CLOSE_S = 1.0


def _pair_parts(pool: Tensor, memory: PoolMemory, host: str) -> tuple[Copier, Connect]:
    if memory.device == "cpu":
        return HostCopier(), partial(gloo.connect_pair, host)
    # Streams of their own, so that a wait inside NCCL does not hold up a copy within the GPU.
    copier = CudaCopier(pool.device)
    return copier, partial(NcclPair, host, copier, SideStream(pool.device))


class RankLinks:
    def __init__(
        self,
        memory: PoolMemory,
        pool: Tensor,
        node: str,
        host: str,
        timeout_s: float,
        takes_turns: bool = False,
        block_slice: BlockSlice | None = None,
        overflow: Overflow | None = None,
    ) -> None:
        """Make `pool`, a [num_blocks, block_bytes] view of `memory` from its start, reachable at the IP address `host`.

        On a GPU, call this on the stream that steps run on: a transfer writes only after the work queued there earlier.
        With `takes_turns`, NCCL is called only between a transfer's start and its end, when the caller runs no step.
        """
        assert pool.dtype == torch.uint8 and pool.dim() == 2 and pool.is_contiguous()
        self._timeout_s = timeout_s
        self._listener = Listener(host, hold_s=2 * timeout_s)
        name = uuid.uuid4().hex
        mapping = memory.export(pool, self._listener)
        rendezvous = (host, self._listener.port)
        self.endpoint = Endpoint(
            name,
            node,
            memory.gpu,
            mapping,
            rendezvous,
            takes_turns=takes_turns,
            slice=block_slice,
            overflow_mapping=export_overflow(overflow, self._listener) if overflow else b"",
        )

        sliced = SlicedPool(pool, block_slice, overflow)
        self._mapped = MappedLink(sliced, memory, memory.copier())
        piece_bytes = defaults.PIECE_BYTES[memory.device]
        self._paired = PairedLink(name, sliced, self._listener, *_pair_parts(pool, memory, host), piece_bytes)

        # For transfers with nothing to wait for.
        self._immediate_executor = SerialExecutor("link-ends")
        # One for all communicators, as a common order keeps a ring of workers from blocking.
        self._paired_executor = SerialExecutor("link-pairs")
        # One for each peer's mapped pool, so that a frozen peer delays nobody else.
        self._mapped_executors: dict[str, SerialExecutor] = {}
        self._removed_peers: set[str] = set()
        self._unreleased_peers: list[str] = []  # removed, and perhaps still with a communicator
        self._closed = False

    def start(self, transfer: Transfer, on_end: OnEnd) -> None:
        kind = link_between(self.endpoint, transfer.peer)
        link = self._paired if kind in (LinkKind.GLOO, LinkKind.NCCL) else self._mapped
        executor = self._executor_for(transfer, link)
        move = link.prepare(transfer)
        why_unreachable = partial(self._why_unreachable, transfer.peer.name)
        latest_s = time.monotonic() + 2 * self._timeout_s

        def run() -> None:
            deadline = Deadline(min(time.monotonic() + self._timeout_s, latest_s)).with_alarm(why_unreachable)
            error = None
            try:
                # A link's state belongs to its own executor, so from this one an unreachable peer's is not touched.
                if executor is self._immediate_executor and (reason := why_unreachable()):
                    raise LinkError(reason)
                move(deadline)
            except Exception as cause:
                error = f"{kind}: {str(cause) or type(cause).__name__}"
            on_end(transfer.number, error)

        if executor is self._paired_executor:
            self._release_communicators()
        executor.submit(run)

    def remove_peer(self, peer: Endpoint) -> None:
        self._removed_peers.add(peer.name)
        self._unreleased_peers.append(peer.name)
        if not self.endpoint.takes_turns:
            self._release_communicators()
        executor = self._mapped_executors.pop(peer.name, None)
        if executor is not None:
            executor.submit(partial(self._mapped.release, peer.name))
            executor.stop()

    def close(self) -> None:
        """Fail the transfers under way, and let go of every mapping and communicator."""
        self._closed = True
        self._listener.close()
        self._paired_executor.submit(self._paired.release_all)
        for peer_name, executor in self._mapped_executors.items():
            executor.submit(partial(self._mapped.release, peer_name))
        # This takes milliseconds. A thread that is still inside torch when the interpreter exits aborts the process.
        deadline = Deadline.after(_CLOSE_S)
        for executor in (self._immediate_executor, self._paired_executor, *self._mapped_executors.values()):
            executor.stop(wait_s=deadline.remaining_s)

    def _release_communicators(self) -> None:
        while self._unreleased_peers:
            self._paired_executor.submit(partial(self._paired.release, self._unreleased_peers.pop()))

    def _executor_for(self, transfer: Transfer, link: MappedLink | PairedLink) -> SerialExecutor:
        if self._why_unreachable(transfer.peer.name):
            return self._immediate_executor
        if link is self._paired:
            return self._paired_executor
        if transfer.target_blocks is None:  # the sender of a mapped pool has nothing to do
            return self._immediate_executor
        return self._mapped_executors.setdefault(transfer.peer.name, SerialExecutor("link-mapped"))

    def _why_unreachable(self, peer_name: str) -> str | None:
        if self._closed:
            return "this worker's links are closed"
        if peer_name in self._removed_peers:
            return "the peer is gone"
        return None
