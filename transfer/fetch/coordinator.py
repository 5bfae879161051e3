"""The router's part in fetches: it brings the two ends together, numbers the transfer and gives the result.

A transfer is numbered only when both ends hold their blocks, and each worker hears of its transfers in that order.
So the lowest number under way is first in line at both of its ends, and a ring of workers cannot block.

Blocks count as landed only if the source was still in the cluster, and so still pinning them, when the copy ended.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from ...engine.step import SequenceId, WorkerId
from .channels import Channel, Channels, Pair
from .link import Endpoint, LinkKind, Transfer, link_between
from .messages import (
    Connect,
    Connected,
    CopyId,
    FinishFetch,
    Message,
    Pin,
    Pinned,
    RequestFetch,
    StartTransfer,
    TransferDone,
)
from .price import BlockPrice

Send = Callable[[WorkerId, Message], None]


class Landed(NamedTuple):
    sequence_id: SequenceId | None
    num_blocks: int


@dataclass
class _OpenFetch:
    request: RequestFetch
    num_pinned: int = 0
    channel: Channel | None = None
    began_ms: float | None = None  # only if its time will say what a block costs
    num_ends_done: int = 0

    @property
    def receiver(self) -> WorkerId:
        return self.request.fetch_id.worker

    @property
    def source(self) -> WorkerId:
        return self.request.source

    @property
    def pair(self) -> Pair:
        return frozenset((self.source, self.receiver))


@dataclass
class _Connecting:
    channel: Channel
    num_ends_done: int = 0


class TransferCoordinator:
    def __init__(self, send: Send, first_number: int) -> None:
        self._send = send
        self._numbers = count(first_number)
        self._endpoints: dict[WorkerId, Endpoint] = {}
        self._fetches: dict[CopyId, _OpenFetch] = {}
        self._connecting: dict[int, _Connecting] = {}  # by the transfer's number
        self._channels = Channels()
        self._price = BlockPrice()
        self._failed_ms: dict[Pair, float] = {}  # when each pair's transfer last failed

    @property
    def block_ms(self) -> float:
        """What moving one block has cost lately."""
        return self._price.ms

    @property
    def is_connecting(self) -> bool:
        return bool(self._connecting)

    @property
    def idle(self) -> bool:
        return not (self._fetches or self._connecting)

    def age_price(self, elapsed_s: float) -> None:
        """Call as time passes in which there are requests to route."""
        self._price.age(elapsed_s)

    def pairs_failed_since(self, earliest_ms: float) -> set[Pair]:
        return {pair for pair, failed_ms in self._failed_ms.items() if failed_ms >= earliest_ms}

    # Workers and their channels.

    def add_worker(self, worker_id: WorkerId, endpoint: Endpoint) -> None:
        links = {peer_id: link_between(endpoint, peer) for peer_id, peer in self._endpoints.items()}
        self._channels.add_worker(worker_id, [peer_id for peer_id, link in links.items() if link is LinkKind.NCCL])
        self._endpoints[worker_id] = endpoint
        self._connect_due_pairs()

    def remove_worker(self, worker_id: WorkerId) -> None:
        del self._endpoints[worker_id]
        for fetch in list(self._fetches.values()):
            if worker_id in fetch.pair:
                self._finish(fetch, num_landed=0)
        for number, connecting in list(self._connecting.items()):
            if worker_id in connecting.channel.pair:
                del self._connecting[number]
        self._failed_ms = {pair: ms for pair, ms in self._failed_ms.items() if worker_id not in pair}
        self._channels.remove_worker(worker_id)
        self._connect_due_pairs()

    def connected(self, connected: Connected) -> None:
        """Hear from one end. A pair that fails to connect tries again only when it has blocks to move."""
        connecting = self._connecting.get(connected.number)
        if connecting is None:
            return
        connecting.num_ends_done += 1
        if connected.error is not None or connecting.num_ends_done == 2:
            del self._connecting[connected.number]
            self._transfer_over(connecting.channel, connected.error)

    def _connect_due_pairs(self) -> None:
        for pair in self._channels.due():
            number = next(self._numbers)
            self._connecting[number] = _Connecting(self._channels.use(pair, number))
            first, second = sorted(pair)
            self._send(first, Connect(second, Transfer(number, number, self._endpoints[second], (), None)))
            self._send(second, Connect(first, Transfer(number, number, self._endpoints[first], (), ())))

    def _transfer_over(self, channel: Channel, error: str | None) -> None:
        was_opening = self._channels.is_opening_at(channel.pair)
        if error is None:
            self._channels.succeeded(channel)
        else:
            self._channels.failed(channel)
        if was_opening:
            self._connect_due_pairs()

    # Fetches.

    def requested(self, request: RequestFetch) -> None:
        """Begin a fetch, or refuse it if its source is gone."""
        if request.source not in self._endpoints:
            self._send(request.fetch_id.worker, FinishFetch(request.fetch_id, num_landed=0))
            return
        self._fetches[request.fetch_id] = _OpenFetch(request)
        self._send(request.source, Pin(request.fetch_id, request.keys))

    def pinned(self, pinned: Pinned, now_ms: float) -> None:
        fetch = self._fetches.get(pinned.fetch_id)
        if fetch is None:
            return
        if not pinned.blocks:
            self._finish(fetch, num_landed=0)
            return

        number = next(self._numbers)
        fetch.num_pinned = len(pinned.blocks)
        fetch.channel = self._channels.use(fetch.pair, number)
        is_replica = fetch.request.sequence_id is None  # most are of one block, whose time is all latency
        if not is_replica and not self._channels.is_opening_at(fetch.pair):
            fetch.began_ms = now_ms
        targets = fetch.request.blocks[: fetch.num_pinned]
        outgoing = Transfer(number, fetch.channel.number, self._endpoints[fetch.receiver], pinned.blocks, None)
        incoming = Transfer(number, fetch.channel.number, self._endpoints[fetch.source], pinned.blocks, targets)
        self._send(fetch.source, StartTransfer(pinned.fetch_id, fetch.receiver, outgoing))
        self._send(fetch.receiver, StartTransfer(pinned.fetch_id, fetch.source, incoming))

    def transfer_done(self, done: TransferDone, now_ms: float) -> Landed | None:
        """Hear from one end of a transfer. Returns what landed, once both ends have succeeded."""
        fetch = self._fetches.get(done.fetch_id)
        if fetch is None:
            return None
        fetch.num_ends_done += 1
        if done.error is None and fetch.num_ends_done < 2:
            return None

        assert fetch.channel is not None
        self._transfer_over(fetch.channel, done.error)
        if done.error is not None:
            self._failed_ms[fetch.pair] = now_ms
            self._finish(fetch, num_landed=0)
            return None
        if fetch.began_ms is not None:
            self._price.observe(now_ms - fetch.began_ms, fetch.num_pinned)
        self._finish(fetch, fetch.num_pinned)
        return Landed(fetch.request.sequence_id, fetch.num_pinned)

    def _finish(self, fetch: _OpenFetch, num_landed: int) -> None:
        fetch_id = fetch.request.fetch_id
        del self._fetches[fetch_id]
        for end in (fetch.receiver, fetch.source):
            if end in self._endpoints:
                self._send(end, FinishFetch(fetch_id, num_landed))
