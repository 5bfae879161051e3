"""The communicator between CPU ranks: torch's gloo, bound to one IP address and with no global process group."""

import contextlib
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import msgspec
import torch
from torch import Tensor
from torch._C._distributed_c10d import ProcessGroupGloo, Store

from ..io.waiting import Deadline
from .communicator import Exchange

_DATA_TAG = 0
_UNUSED_TAG = 1


class _ExchangeStore(Store):
    """As much of a store as gloo needs in order to connect. Each rank sets its address once, then reads the others'."""

    def __init__(self, exchange: Exchange) -> None:
        super().__init__()
        self._exchange = exchange
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        for entry in self._exchange(msgspec.msgpack.encode({key: value})):
            self._values |= msgspec.msgpack.decode(entry, type=dict[str, bytes])

    def get(self, key: str) -> bytes:
        return self._values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """`set` has waited already."""


def connect_pair(host: str, rank: int, exchange: Exchange, deadline: Deadline) -> "GlooCommunicator":
    """A `Connect`. gloo cannot be called off while it connects, but it does give up by its own timeout."""
    return deadline.call(partial(GlooCommunicator, host, rank, 2, exchange, deadline), discard=GlooCommunicator.abort)


class GlooCommunicator:
    """`Collectives`, and with two ranks also a `PairCommunicator`."""

    def __init__(self, host: str, rank: int, size: int, exchange: Exchange, deadline: Deadline) -> None:
        self.rank = rank
        self.size = size
        gloo: Any = ProcessGroupGloo  # torch's stubs lack most of it
        options = gloo._Options()
        # Left to itself, gloo listens on whatever the host's name resolves to.
        options._devices = [gloo.create_device(hostname=host, lazy_init=False)]
        options._threads = 1
        options._timeout = timedelta(seconds=deadline.remaining_s)
        self._store = _ExchangeStore(exchange)  # gloo's own reference does not keep the Python half alive
        self._group = gloo(self._store, rank, size, options)

    def set_timeout(self, timeout_s: float) -> None:
        self._group.set_timeout(timedelta(seconds=timeout_s))

    def transmit(self, deadline: Deadline, send: Tensor | None, receive: Tensor | None) -> Callable[[], None]:
        peer = 1 - self.rank
        pending = []
        if send is not None:
            pending.append(self._group.send([send], peer, _DATA_TAG))
        if receive is not None:
            pending.append(self._group.recv([receive], peer, _DATA_TAG))

        def wait() -> None:
            for work in pending:
                work.wait(timedelta(seconds=deadline.remaining_s))

        # gloo's sends and receives cannot be polled, and a wait that times out closes the connection.
        return partial(deadline.call, wait)

    def abort(self) -> None:
        # gloo's own abort does nothing, but any timeout closes every connection and fails all that is pending.
        with contextlib.suppress(RuntimeError):
            never_sent = self._group.recv([torch.empty(1)], (self.rank + 1) % self.size, _UNUSED_TAG)
            never_sent.wait(timedelta(milliseconds=1))
        del self._group

    def all_reduce(self, tensor: Tensor) -> None:
        """Add in rank order. gloo's own order depends on an element's place in the tensor, and so on the batch."""
        parts = tensor.new_empty(self.size, *tensor.shape)
        self.all_gather(parts, tensor)
        tensor.copy_(parts[0])
        for part in parts[1:]:
            tensor.add_(part)

    def all_gather(self, gathered: Tensor, tensor: Tensor) -> None:
        self._group.allgather([list(gathered)], [tensor]).wait()
