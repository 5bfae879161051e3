"""The link over a mapped pool, for shared memory and CUDA IPC: the receiver copies once, from pool to pool.

The sender does nothing, so the success of its end says nothing about the copy: its blocks must stay pinned until the
receiver's end is over.
"""

from collections.abc import Callable

from ..fetch.link import Transfer
from ..io.copying import Copier
from ..io.waiting import Deadline
from .memory import PoolMemory, attach_overflow
from .sliced import SlicedPool


class MappedLink:
    """One thread at a time receives from, or releases, any one peer."""

    def __init__(self, pool: SlicedPool, memory: PoolMemory, copier: Copier) -> None:
        self._pool = pool
        self._memory = memory
        self._copier = copier
        self._peer_pools: dict[str, SlicedPool] = {}

    def prepare(self, transfer: Transfer) -> Callable[[Deadline], None]:
        """This end of the transfer, to run on a link's thread. After it returns or raises, no block is touched."""
        peer = transfer.peer
        target_blocks = transfer.target_blocks
        if target_blocks is None:
            return lambda deadline: None
        wait_for_steps = self._copier.fence()

        def receive(deadline: Deadline) -> None:
            deadline.check()
            if peer.name not in self._peer_pools:
                pool = self._memory.attach(peer, deadline)
                self._peer_pools[peer.name] = SlicedPool(pool, peer.slice, attach_overflow(peer, deadline))
            wait_for_steps()
            try:
                self._pool.copy_from(self._peer_pools[peer.name], transfer.source_blocks, target_blocks, self._copier)
            finally:
                self._copier.finish()

        return receive

    def release(self, peer_name: str) -> None:
        self._peer_pools.pop(peer_name, None)
