"""A rank other than 0. It decides nothing: it repeats each of the leader's steps and copies on its own shard."""

import contextlib
import threading

from ...engine.errors import StartError
from ...engine.step import Runner
from ...transfer.fetch.link import Links
from ...transfer.fetch.tier import TierResult, Tiers
from ...transfer.io.connection import Address, Connection, dial
from ...transfer.io.waiting import Deadline, LinkError
from ..messages import RemovePeer
from .adapters import AdapterHolder, Failures
from .rank_messages import (
    AdaptersRead,
    FollowerEvent,
    RankHello,
    ReadAdapters,
    RunStep,
    StartShardTransfer,
    TierOpEnded,
    TransferEnded,
    UseAdapters,
    decode_leader_command,
)


def join_leader(leader: Address, hello: RankHello, deadline: Deadline) -> Connection:
    """Connect to the leader and introduce this rank. Raises StartError."""
    try:
        connection = dial(leader, deadline)
        connection.send(hello, deadline)
    except (LinkError, OSError) as error:
        raise StartError(f"a rank could not join its leader: {error}") from error
    return connection


class FollowerRank:
    def __init__(
        self,
        runner: Runner,
        links: Links,
        tiers: Tiers,
        adapters: AdapterHolder,
        leader: Connection,
        claims: contextlib.ExitStack,
    ) -> None:
        """`claims` are given up once the rank has followed."""
        self.info = runner.info
        self._runner = runner
        self._links = links
        self._tiers = tiers
        self._adapters = adapters
        self._leader = leader
        self._claims = claims
        self._num_in_flight = 0
        self._sending = threading.Lock()  # the links, tiers and adapters call back on their own threads

    def follow(self) -> None:
        """Obey the leader until it goes."""
        with self._claims, self._leader, contextlib.closing(self._tiers), contextlib.closing(self._links):
            for body in self._leader.bodies():
                match decode_leader_command(body):
                    case RunStep(plan):
                        self._collect(num_left=self.info.depth - 1)
                        self._runner.launch(plan)
                        self._num_in_flight += 1
                    case StartShardTransfer(transfer):
                        if self._links.endpoint.takes_turns:
                            self._collect(num_left=0)
                        self._links.start(transfer, self._transfer_ended)
                    case RemovePeer(peer):
                        self._links.remove_peer(peer)
                    case ReadAdapters(number, adapters):
                        self._adapters.read_adapters(number, adapters, self._adapters_read)
                    case UseAdapters(digests):
                        self._collect(num_left=0)
                        self._adapters.use_adapters(digests)
                    case tier_op:
                        self._tiers.submit(tier_op, self._tier_op_ended)

    def _collect(self, num_left: int) -> None:
        while self._num_in_flight > num_left:
            self._runner.collect()
            self._num_in_flight -= 1

    def _transfer_ended(self, number: int, error: str | None) -> None:
        self._send(TransferEnded(number, error))

    def _tier_op_ended(self, result: TierResult) -> None:
        self._send(TierOpEnded(result))

    def _adapters_read(self, number: int, failures: Failures) -> None:
        self._send(AdaptersRead(number, failures))

    def _send(self, event: FollowerEvent) -> None:
        with self._sending, contextlib.suppress(OSError):  # `follow` will find the connection broken too
            self._leader.send(event)
