"""What the fetch protocol asks of the links, which move the bytes. A link knows blocks and peers, not models."""

from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple, Protocol

from msgspec import Struct

from ...engine.kv.slices import BlockSlice
from ...engine.step import BlockId


class LinkKind(StrEnum):
    SHARED_MEMORY = "shared_memory"
    CUDA_IPC = "cuda_ipc"
    GLOO = "gloo"
    NCCL = "nccl"


class Endpoint(Struct, frozen=True):
    """How peers reach one rank's pool. A restarted worker has a new one."""

    name: str  # unique to this pool, for all time
    node: str  # Ray's id of the host
    gpu: str | None  # the GPU's UUID, or None on CPU
    mapping: bytes  # what a process on the same host (or GPU) needs in order to map the pool
    rendezvous: tuple[str, int]  # where a peer meets this rank to make a communicator
    followers: tuple["Endpoint", ...] = ()  # on rank 0's: those of the worker's other ranks
    takes_turns: bool = False  # its steps use NCCL too, so none of them may run during a transfer
    slice: BlockSlice | None = None  # what its blocks hold. With None, a peer's rank of the same number holds the same
    overflow_mapping: bytes = b""  # as `mapping`, if the pool has an overflow

    @property
    def ranks(self) -> tuple["Endpoint", ...]:
        return (self, *self.followers)


class RankPair(NamedTuple):
    sender: int
    receiver: int


def rank_pairs(sender: Endpoint, receiver: Endpoint) -> list[RankPair]:
    """Which ranks of two workers copy to which. Every rank takes its pairs in this order, so none can block another.

    A rank reads from each that has some of its slice. Where several hold the same, their readers are spread over them.
    """
    held = [rank.slice for rank in sender.ranks]
    wanted = [rank.slice for rank in receiver.ranks]
    if held == wanted:
        return [RankPair(rank, rank) for rank in range(len(held))]
    pairs = []
    for reader, part in enumerate(wanted):
        for offered in dict.fromkeys(held):
            assert part is not None and offered is not None
            if part.overlap(offered).num_bytes:
                holders = [rank for rank, each in enumerate(held) if each == offered]
                pairs.append(RankPair(holders[wanted[:reader].count(part) % len(holders)], reader))
    return pairs


def link_between(one: Endpoint, other: Endpoint) -> LinkKind:
    """The one link that a pair uses. If it does not work, transfers fail visibly: there is no slower fallback."""
    same_node = one.node == other.node
    if one.gpu is None:
        return LinkKind.SHARED_MEMORY if same_node else LinkKind.GLOO
    return LinkKind.CUDA_IPC if same_node and one.gpu == other.gpu else LinkKind.NCCL


class Transfer(Struct, frozen=True):
    """One end's view of a copy from `source_blocks` of the sender's pool to `target_blocks` of the receiver's.

    Both ends get every transfer, and all workers get theirs in the order of `number`.
    """

    number: int
    # Names the pair's communicator. After a failure the router picks a new channel, and both ends then make a new one.
    channel: int
    peer: Endpoint
    source_blocks: tuple[BlockId, ...]
    target_blocks: tuple[BlockId, ...] | None  # None at the sending end


OnEnd = Callable[[int, str | None], None]
"""Told a transfer's number and its error, if any: exactly once, and only when this end no longer touches its blocks.

It is called on a thread of the link's own, never from within `start`.
"""


class Links(Protocol):
    """One rank's links to all of its peers. No method blocks."""

    @property
    def endpoint(self) -> Endpoint: ...

    def start(self, transfer: Transfer, on_end: OnEnd) -> None:
        """Begin this end of the transfer. It ends by a deadline at the latest, whatever the peer does."""

    def remove_peer(self, peer: Endpoint) -> None:
        """The peer is gone: fail its transfers as soon as that is safe, and let go of its mapping and communicator."""

    def close(self) -> None: ...
