"""What gloo and NCCL each provide: to a pair of workers for transfers, and to one worker's ranks for collectives."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from ..io.waiting import Deadline

Exchange = Callable[[bytes], list[bytes]]
"""Gives a message to every rank over TCP and returns all of theirs, by rank. Each rank calls it equally often."""


class PairCommunicator(Protocol):
    """Between the same rank of two workers. After an error, only `abort` may be called."""

    def transmit(self, deadline: Deadline, send: Tensor | None, receive: Tensor | None) -> Callable[[], None]:
        """Begin to send or fill contiguous bytes, after the link's earlier copies. The result waits for the end.

        Several may be under way, and they match the peer's in order.
        """

    def abort(self) -> None:
        """Stop touching any buffer, and let go of the connection, without the peer's help."""


Connect = Callable[[int, Exchange, Deadline], PairCommunicator]
"""Makes a pair's communicator, as rank 0 or 1, or raises by the deadline."""


class Collectives(Protocol):
    """Among one worker's ranks."""

    rank: int
    size: int

    def all_reduce(self, tensor: Tensor) -> None:
        """Replace a contiguous tensor with its sum over the ranks."""

    def all_gather(self, gathered: Tensor, tensor: Tensor) -> None:
        """Fill `gathered`, which is [size, *tensor.shape], with every rank's contiguous tensor."""

    def set_timeout(self, timeout_s: float) -> None:
        """Give each later collective this long, if collectives are waited for."""

    def abort(self) -> None:
        """Stop touching any buffer, and let go of the connections, without the other ranks' help."""
