"""Makes a worker's ranks look like one runner, with one set of links and tiers.

The leader is rank 0, which has the scheduler and is in the last stage, where the logits are. It sends the followers
every plan, transfer, tier operation and change of adapters as it issues them itself. Each rank moves, stores and reads
its own shard, so such work has ended only once it has on all ranks. A worker of one rank has no followers.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from msgspec.structs import replace

from ...engine.errors import StartError
from ...engine.kv.keys import BlockKey
from ...engine.model.adapters.adapter import Adapter
from ...engine.request import Sampling
from ...engine.step import Row, RowResult, Runner, SampleRequest, StepPlan
from ...transfer.fetch.link import Endpoint, Links, OnEnd, Transfer, rank_pairs
from ...transfer.fetch.tier import OnTierResult, Tier, TierOp, TierResult, Tiers, TouchBlocks
from ...transfer.io.connection import Connection
from ...transfer.io.listener import Listener
from ...transfer.io.waiting import Deadline, LinkError
from ...transfer.links.group import rank_secret
from ..messages import RemovePeer
from .adapters import AdapterHolder, Failures, OnRead
from .rank_messages import (
    AdaptersRead,
    LeaderCommand,
    RankHello,
    ReadAdapters,
    RunStep,
    StartShardTransfer,
    TierOpEnded,
    TransferEnded,
    UseAdapters,
    decode_follower_event,
)

_PLAIN_SAMPLE = SampleRequest(Sampling(), 0)
_T = TypeVar("_T")


@dataclass(frozen=True)
class JoinedFollower:
    connection: Connection
    hello: RankHello


def accept_followers(listener: Listener, secret: bytes, num_ranks: int, deadline: Deadline) -> list[JoinedFollower]:
    """Wait for the followers to connect, and return them in the order of rank. Raises StartError."""
    followers = []
    for rank in range(1, num_ranks):
        try:
            connection = listener.take(rank_secret(secret, rank), deadline)
            followers.append(JoinedFollower(connection, connection.receive(RankHello, deadline)))
        except (LinkError, OSError) as error:
            raise StartError(f"rank {rank} of {num_ranks} did not join its leader: {error}") from error
    return followers


class _RankResults(Generic[_T]):
    """Collects every rank's result for each numbered piece of work. Any thread may call it."""

    def __init__(self) -> None:
        self._results: dict[int, list[_T]] = {}
        self._expected: dict[int, tuple[int, Callable[[list[_T]], None]]] = {}
        self._lock = threading.Lock()

    def expect(self, number: int, num_results: int, on_all: Callable[[list[_T]], None]) -> None:
        with self._lock:
            self._results[number] = []
            self._expected[number] = num_results, on_all

    def add(self, number: int, result: _T) -> None:
        with self._lock:
            self._results[number].append(result)
            num_results, on_all = self._expected[number]
            if len(self._results[number]) < num_results:
                return
            results = self._results.pop(number)
            del self._expected[number]
        on_all(results)


class Leader:
    """The whole worker's `Runner`, `Links`, `Tiers` and `AdapterHolder`, made from rank 0's own and its followers."""

    def __init__(
        self, runner: Runner, links: Links, tiers: Tiers, adapters: AdapterHolder, followers: Sequence[JoinedFollower]
    ) -> None:
        hellos = [follower.hello for follower in followers]
        self.info = runner.info
        self.endpoint = replace(links.endpoint, followers=tuple(hello.endpoint for hello in hellos))
        self.contents = _keys_on_all_ranks(tiers, hellos)
        self._runner = runner
        self._links = links
        self._tiers = tiers
        self._adapters = adapters
        self._followers = [follower.connection for follower in followers]
        self._num_ranks = 1 + len(followers)
        self._in_earlier_stages: deque[StepPlan] = deque()
        self._transfer_errors = _RankResults[str | None]()
        self._tier_results = _RankResults[TierResult]()
        self._adapter_failures = _RankResults[Failures]()
        self._sending = threading.Lock()  # transfers and tier operations come from any thread

    def listen(self, on_loss: Callable[[], None]) -> None:
        """Begin taking in the followers' results. `on_loss` is called if a follower ever goes."""
        for follower in self._followers:
            threading.Thread(target=self._listen_to, args=(follower, on_loss), name="follower", daemon=True).start()

    def launch(self, plan: StepPlan) -> None:
        if self._followers:
            rows = tuple(map(_for_followers, plan.rows))
            self._send(self._followers, RunStep(StepPlan(rows, copies=plan.copies)))
        if self.info.num_stages == 1:
            self._runner.launch(plan)
        else:  # running it now would keep this thread from planning the first stage's next step
            self._in_earlier_stages.append(plan)

    def collect(self) -> list[RowResult]:
        """The followers have written their KV too: their last collective, or their residuals, come after that."""
        if self._in_earlier_stages:
            self._runner.launch(self._in_earlier_stages.popleft())
        return self._runner.collect()

    def start(self, transfer: Transfer, on_end: OnEnd) -> None:
        if transfer.target_blocks is None:
            own_and_peer = [(pair.sender, pair.receiver) for pair in rank_pairs(self.endpoint, transfer.peer)]
        else:
            own_and_peer = [(pair.receiver, pair.sender) for pair in rank_pairs(transfer.peer, self.endpoint)]
        number = transfer.number
        self._transfer_errors.expect(number, len(own_and_peer), lambda errors: on_end(number, _first_error(errors)))
        for own_rank, peer_rank in own_and_peer:
            between_ranks = replace(transfer, peer=transfer.peer.ranks[peer_rank])
            if own_rank == 0:
                self._links.start(between_ranks, self._transfer_errors.add)
            else:
                self._send([self._followers[own_rank - 1]], StartShardTransfer(between_ranks))

    def remove_peer(self, peer: Endpoint) -> None:
        for peer_rank in peer.ranks:
            self._send(self._followers, RemovePeer(peer_rank))
            self._links.remove_peer(peer_rank)

    def submit(self, op: TierOp, on_result: OnTierResult) -> None:
        if not isinstance(op, TouchBlocks):
            self._tier_results.expect(op.number, self._num_ranks, lambda results: on_result(_combined(results)))
        self._send(self._followers, op)
        self._tiers.submit(op, self._add_tier_result)

    def read_adapters(self, number: int, adapters: Sequence[Adapter], on_read: OnRead) -> None:
        self._adapter_failures.expect(
            number, self._num_ranks, lambda failures: on_read(number, _all_failures(failures))
        )
        self._send(self._followers, ReadAdapters(number, tuple(adapters)))
        self._adapters.read_adapters(number, adapters, self._adapter_failures.add)

    def use_adapters(self, digests: Collection[str]) -> None:
        self._send(self._followers, UseAdapters(tuple(digests)))
        self._adapters.use_adapters(digests)

    def close(self) -> None:
        for follower in self._followers:
            follower.shutdown()
        self._links.close()
        self._tiers.close()

    def _send(self, followers: Sequence[Connection], command: LeaderCommand) -> None:
        if not followers:
            return
        with self._sending, contextlib.suppress(OSError):  # the thread that listens to one will find it gone too
            Connection.send_to_all(followers, command)

    def _listen_to(self, follower: Connection, on_loss: Callable[[], None]) -> None:
        with contextlib.suppress(OSError):
            for body in follower.bodies():
                match decode_follower_event(body):
                    case TransferEnded(number, error):
                        self._transfer_errors.add(number, error)
                    case TierOpEnded(result):
                        self._add_tier_result(result)
                    case AdaptersRead(number, failures):
                        self._adapter_failures.add(number, failures)
        on_loss()

    def _add_tier_result(self, result: TierResult) -> None:
        self._tier_results.add(result.number, result)


def _for_followers(row: Row) -> Row:
    """Followers need to know which rows are sampled, but do not sample, so they are spared grammars and histories."""
    if row.sample is None:
        return row
    return replace(row, sample=_PLAIN_SAMPLE)


def _keys_on_all_ranks(own: Tiers, hellos: Sequence[RankHello]) -> dict[Tier, list[BlockKey]]:
    contents = {}
    for tier, keys in own.contents.items():
        on_all = set(keys).intersection(*(hello.tier_contents[tier] for hello in hellos))
        contents[tier] = [key for key in keys if key in on_all]
    return contents


def _first_error(errors: Sequence[str | None]) -> str | None:
    return next((error for error in errors if error), None)


def _all_failures(of_ranks: Sequence[Failures]) -> Failures:
    return {digest: cause for failures in of_ranks for digest, cause in failures.items()}


def _combined(results: Sequence[TierResult]) -> TierResult:
    """The worker's result, from those of its ranks. A block counts only if every rank has its shard."""
    return TierResult(
        number=results[0].number,
        num_done=min(result.num_done for result in results),
        lost=tuple(dict.fromkeys(key for result in results for key in result.lost)),
        elapsed_ms=max(result.elapsed_ms for result in results),
        error=_first_error([result.error for result in results]),
    )
