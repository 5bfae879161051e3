"""The collectives among one stage's ranks under tensor parallelism: gloo on the CPU, NCCL on GPUs.

On the CPU a collective fails after `timeout_s`, and a sum is taken in rank order, so a row's bits do not depend on its
batch. On a GPU a collective is only queued, on the current stream, so it can be captured in a CUDA graph and has no
deadline: a rank that dies shows as a worker that makes no progress.
"""

import contextlib
import secrets
import threading
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...engine.errors import StartError
from ..io.connection import Address, dial
from ..io.cuda import CudaCopier, resolve
from ..io.listener import Listener
from ..io.waiting import Deadline, LinkError
from .communicator import Collectives, Exchange
from .gloo import GlooCommunicator
from .nccl import NcclCollectives

_RENDEZVOUS_S = 3600.0  # only a backstop: each rank gives up by its own deadline


def open_rendezvous(host: str, size: int) -> Address:
    """Listen on the IP address `host` for `size` ranks to come to a `meeting`, and stop once they have met."""
    listener = Listener(host, _RENDEZVOUS_S)
    rendezvous = listener.address(secrets.token_bytes(32))
    threading.Thread(target=_carry_exchanges, args=(listener, rendezvous, size), name="rendezvous", daemon=True).start()
    return rendezvous


def rank_secret(secret: bytes, rank: int) -> bytes:
    """One rank's form of the worker's secret, by which a listener tells the ranks apart."""
    return b"%b %d" % (secret, rank)


def _carry_exchanges(listener: Listener, rendezvous: Address, size: int) -> None:
    """Carry the ranks' `Exchange`: take a message from each, and give all of them to each. Ends when one hangs up."""
    deadline = Deadline.after(_RENDEZVOUS_S)
    with contextlib.ExitStack() as stack, contextlib.suppress(LinkError, OSError):
        stack.callback(listener.close)
        connections = []
        for rank in range(size):
            connection = listener.take(rank_secret(rendezvous.secret, rank), deadline)
            connections.append(stack.enter_context(connection))
        while True:
            messages = [connection.receive(bytes, deadline) for connection in connections]
            for connection in connections:
                connection.send(messages, deadline)


@contextlib.contextmanager
def meeting(rendezvous: Address, rank: int, deadline: Deadline) -> Iterator[Exchange]:
    with dial(replace(rendezvous, secret=rank_secret(rendezvous.secret, rank)), deadline) as connection:

        def exchange(message: bytes) -> list[bytes]:
            connection.send(message, deadline)
            return connection.receive(list[bytes], deadline)

        yield exchange


class Group:
    """Every rank makes the same calls in the same order, with tensors of the same shape."""

    def __init__(self, communicator: Collectives) -> None:
        self.rank = communicator.rank
        self.size = communicator.size
        self._communicator = communicator

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum over the ranks, in place."""
        packed = tensor.contiguous()
        self._communicator.all_reduce(packed)
        if packed is not tensor:
            tensor.copy_(packed)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, joined along the last dimension in the order of rank."""
        gathered = tensor.new_empty(self.size, *tensor.shape)
        self._communicator.all_gather(gathered, tensor.contiguous())
        return gathered.movedim(0, -2).flatten(-2)

    def set_timeout(self, timeout_s: float) -> None:
        """Give each later collective on the CPU this long."""
        self._communicator.set_timeout(timeout_s)

    def close(self) -> None:
        """Let go without waiting for the other ranks. Drop any CUDA graph that holds a collective first."""
        self._communicator.abort()


def join_group(
    rendezvous: Address, rank: int, size: int, host: str, device: str | torch.device, timeout_s: float
) -> Group:
    """Meet the other ranks, listening only on the IP address `host`. Raises StartError after `timeout_s`."""
    deadline = Deadline.after(timeout_s)
    device = torch.device(device)
    copier = None
    if device.type == "cuda":
        copier = CudaCopier(resolve(device))  # on the caller's thread, whose device and stream are the steps'

    def connect() -> Group:
        if copier is None:
            return Group(GlooCommunicator(host, rank, size, exchange, deadline))
        with copier.stream.active():
            group = Group(NcclCollectives(host, rank, size, exchange))
            # NCCL connects at the first collective of each kind, which must not be one that a graph is capturing.
            group.all_reduce(group.all_gather(copier.empty(1, 16).view(torch.float32)))
        copier.finish()
        return group

    try:
        with meeting(rendezvous, rank, deadline) as exchange:
            group = deadline.call(connect, discard=Group.close)
    except (LinkError, OSError, RuntimeError) as error:
        raise StartError(f"rank {rank} of {size} could not join its tensor-parallel group: {error}") from error
    group.set_timeout(timeout_s)
    return group
