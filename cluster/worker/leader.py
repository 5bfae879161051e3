"""Makes a worker's ranks look like one runner, with one set of links and tiers.

The leader is rank 0, which has the scheduler. It sends the followers every plan, transfer, tier operation and change
of adapters as it issues them itself. Each rank moves, stores and reads its own shard, so such work has ended only once
it has on all ranks. Without tensor parallelism there are no followers.
"""

import contextlib
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from msgspec.structs import replace

from ...engine.errors import StartError
from ...engine.kv.keys import BlockKey
from ...engine.model.adapters.adapter import Adapter
from ...engine.request import Sampling
from ...engine.step import Row, RowResult, Runner, SampleRequest, StepPlan
from ...transfer.fetch.link import Endpoint, Links, OnEnd, Transfer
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

    def __init__(self, num_ranks: int) -> None:
        self._num_ranks = num_ranks
        self._results: dict[int, list[_T]] = {}
        self._callbacks: dict[int, Callable[[list[_T]], None]] = {}
        self._lock = threading.Lock()

    def expect(self, number: int, on_all: Callable[[list[_T]], None]) -> None:
        with self._lock:
            self._results[number] = []
            self._callbacks[number] = on_all

    def add(self, number: int, result: _T) -> None:
        with self._lock:
            self._results[number].append(result)
            if len(self._results[number]) < self._num_ranks:
                return
            results = self._results.pop(number)
            on_all = self._callbacks.pop(number)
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
        self._transfer_errors = _RankResults[str | None](1 + len(followers))
        self._tier_results = _RankResults[TierResult](1 + len(followers))
        self._adapter_failures = _RankResults[Failures](1 + len(followers))
        self._sending = threading.Lock()  # tier operations come from any thread

    def listen(self, on_loss: Callable[[], None]) -> None:
        """Begin taking in the followers' results. `on_loss` is called if a follower ever goes."""
        for follower in self._followers:
            threading.Thread(target=self._listen_to, args=(follower, on_loss), name="follower", daemon=True).start()

    def launch(self, plan: StepPlan) -> None:
        if self._followers:
            rows = tuple(map(_for_followers, plan.rows))
            self._send_to_all(RunStep(StepPlan(rows, copies=plan.copies)))
        self._runner.launch(plan)

    def collect(self) -> list[RowResult]:
        """The followers have written their KV too: the step's last collective comes after that."""
        return self._runner.collect()

    def start(self, transfer: Transfer, on_end: OnEnd) -> None:
        self._transfer_errors.expect(transfer.number, lambda errors: on_end(transfer.number, _first_error(errors)))
        self._send_to_each([StartShardTransfer(replace(transfer, peer=peer)) for peer in transfer.peer.followers])
        self._links.start(transfer, self._transfer_errors.add)

    def remove_peer(self, peer: Endpoint) -> None:
        self._send_to_each([RemovePeer(peer_rank) for peer_rank in peer.followers])
        self._links.remove_peer(peer)

    def submit(self, op: TierOp, on_result: OnTierResult) -> None:
        if not isinstance(op, TouchBlocks):
            self._tier_results.expect(op.number, lambda results: on_result(_combined(results)))
        if self._followers:
            with contextlib.suppress(OSError):  # the thread that listens to the follower will find it gone too
                self._send_to_all(op)
        self._tiers.submit(op, self._add_tier_result)

    def read_adapters(self, number: int, adapters: Sequence[Adapter], on_read: OnRead) -> None:
        self._adapter_failures.expect(number, lambda failures: on_read(number, _all_failures(failures)))
        with contextlib.suppress(OSError):  # the thread that listens to the follower will find it gone too
            self._send_to_all(ReadAdapters(number, tuple(adapters)))
        self._adapters.read_adapters(number, adapters, self._adapter_failures.add)

    def use_adapters(self, digests: Collection[str]) -> None:
        self._send_to_all(UseAdapters(tuple(digests)))
        self._adapters.use_adapters(digests)

    def close(self) -> None:
        for follower in self._followers:
            follower.shutdown()
        self._links.close()
        self._tiers.close()

    def _send_to_all(self, command: LeaderCommand) -> None:
        with self._sending:
            Connection.send_to_all(self._followers, command)

    def _send_to_each(self, commands: Sequence[StartShardTransfer | RemovePeer]) -> None:
        with self._sending:
            for follower, command in zip(self._followers, commands, strict=True):
                follower.send(command)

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
