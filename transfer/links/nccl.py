"""The communicators between GPU ranks: NCCL, on torch's memory and streams."""

import ipaddress
import os
import socket
import time
from collections.abc import Callable

import psutil
from torch import Tensor

from ...engine.defaults import PAIR_CHANNELS
from ..io.cuda import CudaCopier, SideStream, current_stream
from ..io.waiting import Deadline
from . import libnccl
from .communicator import Exchange

_CONNECTING_POLL_S = 2e-3
_MOVING_POLL_S = 50e-6  # a fraction of a piece's time on NVLink
_IP_FAMILIES = (socket.AF_INET, socket.AF_INET6)


def check_nccl() -> None:
    """Raise StartError unless NCCL can be used."""
    libnccl.load()


def _listen_on(host: str) -> None:
    """Keep NCCL's own sockets to the interface that has `host`. It reads these settings once, on first use."""
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # that service listens on a fixed port of localhost
    if "NCCL_SOCKET_IFNAME" in os.environ:
        return
    wanted = ipaddress.ip_address(host)
    for interface, entries in psutil.net_if_addrs().items():
        addresses = [ipaddress.ip_address(entry.address) for entry in entries if entry.family in _IP_FAMILIES]
        if any(address == wanted or (address.is_loopback and wanted.is_loopback) for address in addresses):
            os.environ["NCCL_SOCKET_IFNAME"] = f"={interface}"  # without "=" it is a prefix
            os.environ.setdefault("NCCL_SOCKET_FAMILY", "AF_INET" if wanted.version == 4 else "AF_INET6")
            return


def _agree_on_id(host: str, rank: int, exchange: Exchange) -> bytes:
    _listen_on(host)
    own_id = libnccl.new_unique_id() if rank == 0 else b""
    return exchange(own_id)[0]


def _poll(is_done: Callable[[], bool], interval_s: float, deadline: Deadline) -> None:
    while not is_done():
        deadline.check()
        time.sleep(interval_s)


class NcclPair:
    """A `PairCommunicator` that never waits inside NCCL, so that it can be aborted at any point.

    Its kernels run on `wire`, and so beside the copier's later copies.
    """

    def __init__(
        self, host: str, copier: CudaCopier, wire: SideStream, rank: int, exchange: Exchange, deadline: Deadline
    ) -> None:
        self._peer = 1 - rank
        self._copies = copier.stream
        self._wire = wire
        scratch = copier.empty(2, 16)
        with wire.active():
            unique_id = _agree_on_id(host, rank, exchange)
            self._comm = libnccl.Comm(unique_id, rank, size=2, blocking=False, max_channels=PAIR_CHANNELS)
        try:
            _poll(self._comm.is_ready, _CONNECTING_POLL_S, deadline)
            self.transmit(deadline, send=scratch[0], receive=scratch[1])()  # each direction connects when first used
        except Exception:
            self.abort()
            raise

    def transmit(self, deadline: Deadline, send: Tensor | None, receive: Tensor | None) -> Callable[[], None]:
        self._wire.follow(self._copies)
        with self._wire.active() as stream:
            self._comm.transmit(self._peer, stream, send, receive)
        _poll(self._comm.is_ready, _MOVING_POLL_S, deadline)  # only then is the kernel on the stream
        has_run = self._wire.progress()

        def wait() -> None:
            # With a dead peer the kernel spins for ever and NCCL may report nothing, so the stream cannot be waited on.
            _poll(lambda: self._comm.is_ready() and has_run(), _MOVING_POLL_S, deadline)
            self._comm.is_ready()  # a kernel also ends when it fails

        return wait

    def abort(self) -> None:
        with self._wire.active():
            self._comm.abort()
        self._wire.finish()


class NcclCollectives:
    """`Collectives` on the current stream. It blocks, so each is queued when its call returns, as a graph needs.

    Construction may wait for ever for a rank that has stopped. The worker then fails to start, and its processes end.
    """

    def __init__(self, host: str, rank: int, size: int, exchange: Exchange) -> None:
        self.rank = rank
        self.size = size
        self._comm = libnccl.Comm(_agree_on_id(host, rank, exchange), rank, size, blocking=True)

    def all_reduce(self, tensor: Tensor) -> None:
        self._comm.all_reduce(tensor, current_stream())

    def all_gather(self, gathered: Tensor, tensor: Tensor) -> None:
        self._comm.all_gather(gathered, tensor, current_stream())

    def set_timeout(self, timeout_s: float) -> None:
        """A collective is only queued, so there is no wait to limit."""

    def abort(self) -> None:
        self._comm.abort()
