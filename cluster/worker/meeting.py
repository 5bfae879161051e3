"""How the ranks of a worker find each other: each stage's group, the relays between stages, and the leader.

Ranks are numbered from the last stage back, so that rank 0, the leader, is where the logits are:

    stage 0   rank 2   rank 3        each row is a tensor-parallel group
                 |        |          each column is joined by relays
    stage 1   rank 0   rank 1
"""

from contextlib import closing
from dataclasses import dataclass

from msgspec import Struct, msgpack

from ...engine.config import Config
from ...engine.errors import StartError
from ...engine.placement import Placement
from ...engine.runtime.agreement import from_leader
from ...transfer.io.connection import Address, Connection, dial
from ...transfer.io.listener import Listener
from ...transfer.io.waiting import Deadline, LinkError
from ...transfer.links.group import Group, join_group, meeting, open_rendezvous, rank_secret
from ...transfer.links.relay import StageRelay
from .follower import join_leader
from .leader import JoinedFollower, accept_followers
from .rank_messages import RankHello

_LOADING_S = 7 * 24 * 3600.0  # gloo has no way to say "no limit"


@dataclass(frozen=True)
class RankLocation:
    rank: int  # within its worker
    node: str  # Ray's id of the host
    host: str  # the IP address to listen on


class _Contact(Struct, frozen=True):
    relay: Address  # for the stage before to dial
    group: Address | None  # on a stage's first rank, if it has others: their rendezvous


class Meeting:
    """All of a worker's ranks make one at once. Its `rendezvous` is on the leader's host. Raises StartError."""

    def __init__(self, rendezvous: Address, location: RankLocation, config: Config, device: str) -> None:
        self.group: Group | None = None
        self.relay: StageRelay | None = None
        self._rendezvous = rendezvous
        self._location = location
        self._config = config
        self._device = device
        self._step_s = config.timeouts.step_s
        if config.pipeline_parallel == 1:
            self._join_group(rendezvous)
            return
        try:
            self._join_stages()
        except (LinkError, OSError) as error:
            raise StartError(f"rank {location.rank} could not join its worker's other stages: {error}") from error

    def with_followers(self, placement: Placement) -> list[JoinedFollower]:
        """The leader calls this once it has loaded."""
        with closing(Listener(self._rendezvous.host, hold_s=self._step_s)) as listener:
            _, deadline = self._finish_loading(listener.port, placement)
            return accept_followers(listener, self._rendezvous.secret, self._config.num_ranks, deadline)

    def with_leader(self, placement: Placement, hello: RankHello) -> Connection:
        """And each follower this."""
        port, deadline = self._finish_loading(None, placement)
        secret = rank_secret(self._rendezvous.secret, self._location.rank)
        return join_leader(Address(self._rendezvous.host, port, secret), hello, deadline)

    def close(self) -> None:
        if self.relay is not None:
            self.relay.close()

    def _finish_loading(self, leader_port: int | None, placement: Placement) -> tuple[int, Deadline]:
        port = from_leader(leader_port, placement)  # this waits for the slowest rank, so deadlines begin after it
        if self.group is not None:
            self.group.set_timeout(self._step_s)
        return port, Deadline.after(self._step_s)

    def _join_group(self, rendezvous: Address) -> None:
        size = self._config.tensor_parallel
        rank = self._location.rank % size
        self.group = join_group(rendezvous, rank, size, self._location.host, self._device, self._step_s)
        self.group.set_timeout(_LOADING_S)

    def _join_stages(self) -> None:
        rank, host = self._location.rank, self._location.host
        group_size, num_stages = self._config.tensor_parallel, self._config.pipeline_parallel
        num_later_stages, rank_in_group = divmod(rank, group_size)
        stage = num_stages - 1 - num_later_stages
        secret = self._rendezvous.secret
        deadline = Deadline.after(self._step_s)
        with closing(Listener(host, self._step_s)) as listener, meeting(self._rendezvous, rank, deadline) as exchange:
            group = open_rendezvous(host, group_size) if group_size > 1 and rank_in_group == 0 else None
            own = _Contact(listener.address(secret), group)
            contacts = [msgpack.decode(each, type=_Contact) for each in exchange(msgpack.encode(own))]
            later = dial(contacts[rank - group_size].relay, deadline) if num_later_stages else None
            earlier = listener.take(secret, deadline) if stage else None
        if own_group := contacts[rank - rank_in_group].group:
            self._join_group(own_group)
        self.relay = StageRelay(stage, num_stages, earlier, later, self.group)
