"""The router's record of each pair's channel, and of the pairs that should connect before a request needs them.

    (wanted) --> opening --> open        a channel opens with its first transfer, and any failure drops it

Opening a NCCL communicator takes far longer than a handoff, and holds up every other transfer at both ends. So those
pairs are wanted from when they join, and each worker opens one at a time: no handoff queues behind them all.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

from ...engine.step import WorkerId

Pair = frozenset[WorkerId]


@dataclass(frozen=True)
class Channel:
    pair: Pair
    number: int  # that of its first transfer


class Channels:
    def __init__(self) -> None:
        self._current: dict[Pair, Channel] = {}
        self._opening: set[Channel] = set()
        self._num_opening_at: Counter[WorkerId] = Counter()
        self._wanted_peers: dict[WorkerId, list[WorkerId]] = {}  # of each worker, among those that joined before it

    def add_worker(self, worker_id: WorkerId, wanted_peers: list[WorkerId]) -> None:
        self._wanted_peers[worker_id] = wanted_peers

    def remove_worker(self, worker_id: WorkerId) -> None:
        del self._wanted_peers[worker_id]
        for peers in self._wanted_peers.values():
            if worker_id in peers:
                peers.remove(worker_id)
        for channel in list(self._current.values()):
            if worker_id in channel.pair:
                self.failed(channel)

    def due(self) -> Iterator[Pair]:
        """The wanted pairs whose turn has come. The caller is to `use` each before it takes the next."""
        for worker_id, peers in self._wanted_peers.items():
            if self._num_opening_at[worker_id]:
                continue
            peer_id = next((peer_id for peer_id in peers if not self._num_opening_at[peer_id]), None)
            if peer_id is not None:
                yield frozenset((worker_id, peer_id))

    def use(self, pair: Pair, transfer_number: int) -> Channel:
        """The pair's channel. If it has none, this transfer opens one."""
        if pair not in self._current:
            self._open(Channel(pair, transfer_number))
        return self._current[pair]

    def is_opening_at(self, pair: Pair) -> bool:
        """Whether either of the two is opening a channel, to anyone."""
        return any(self._num_opening_at[worker_id] for worker_id in pair)

    def succeeded(self, channel: Channel) -> None:
        self._end_opening(channel)

    def failed(self, channel: Channel) -> None:
        """Its sends and receives may no longer match, so the pair's next transfer opens another."""
        self._end_opening(channel)
        if self._current.get(channel.pair) == channel:
            del self._current[channel.pair]

    def _open(self, channel: Channel) -> None:
        self._current[channel.pair] = channel
        self._opening.add(channel)
        self._num_opening_at.update(channel.pair)
        for worker_id, peer_id in permutations(channel.pair, 2):
            if peer_id in self._wanted_peers[worker_id]:
                self._wanted_peers[worker_id].remove(peer_id)

    def _end_opening(self, channel: Channel) -> None:
        if channel in self._opening:
            self._opening.remove(channel)
            self._num_opening_at.subtract(channel.pair)
