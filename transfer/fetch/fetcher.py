"""A worker's part in every copy of KV: it fetches from peers and tiers, serves its peers' fetches, and saves to tiers.

Every full block is saved to the tiers as soon as it is written. So evicting it from the pool costs nothing, a preempted
sequence is already swapped out, and a killed worker leaves its cache on disk.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import assert_never

from ...engine.kv.keys import BlockKey
from ...engine.kv.pool import BlockPool
from ...engine.step import BlockId, SequenceId, WorkerId
from .copies import CopyTable, OnCopied
from .link import Endpoint
from .messages import (
    Connect,
    Connected,
    CopyId,
    FetchCommand,
    FetchEvent,
    FinishFetch,
    Pin,
    Pinned,
    RequestFetch,
    StartTransfer,
    TransferDone,
)
from .tier import LoadBlocks, SaveBlocks, Tier, TierOp, TierResult, TouchBlocks
from .tier_index import TierIndex


@dataclass(frozen=True)
class Fetch:
    """Fill these blocks of the pool with the KV that the source has under these keys."""

    source: WorkerId | Tier
    keys: tuple[BlockKey, ...]
    blocks: tuple[BlockId, ...]


@dataclass
class _PendingSave:
    """The blocks written since a tier was last given work. They go to it in one operation."""

    id: CopyId
    blocks: dict[BlockKey, BlockId] = field(default_factory=dict)


class Fetcher:
    def __init__(
        self, worker_id: WorkerId, pool: BlockPool, tiers: TierIndex, tell_router: Callable[[FetchEvent], None]
    ) -> None:
        self.peers: dict[WorkerId, Endpoint] = {}  # that the links have been used with, and may keep mapped
        self.num_transfers = 0  # that have ended
        self._worker_id = worker_id
        self._pool = pool
        self._tiers = tiers
        self._tell_router = tell_router
        self._serials = count()
        self._copies = CopyTable(pool)
        self._awaiting_router: list[CopyId] = []  # for their `FinishFetch`
        self._transfers: dict[int, CopyId | None] = {}  # under way, by number; None only connects
        self._pending_saves: dict[Tier, _PendingSave] = {}
        self._untaken_ops: list[TierOp] = []
        self._open_ops: dict[int, SaveBlocks | LoadBlocks] = {}  # by number, which is the copy's serial

    @property
    def transferring(self) -> bool:
        return bool(self._transfers)

    @property
    def awaits_router(self) -> bool:
        return bool(self._awaiting_router)

    def holds(self) -> Iterator[BlockId]:
        return self._copies.holds()

    def start(self, fetch: Fetch, sequence_id: SequenceId | None, on_copied: OnCopied) -> None:
        """Begin a fetch. It runs to its end, whatever becomes of the sequence in whose trace it counts."""
        fetch_id = self._new_id()
        self._copies.open(fetch_id, fetch.blocks, on_copied)
        if isinstance(fetch.source, Tier):
            self._queue_op(LoadBlocks(fetch_id.serial, fetch.source, fetch.keys, fetch.blocks))
        else:
            self._awaiting_router.append(fetch_id)
            self._tell_router(RequestFetch(fetch_id, fetch.source, fetch.keys, fetch.blocks, sequence_id))

    def _new_id(self) -> CopyId:
        return CopyId(self._worker_id, next(self._serials))

    # Peers.

    def handle(self, command: FetchCommand) -> None:
        match command:
            case Pin():
                self._pin(command)
            case StartTransfer():
                self.peers[command.peer_id] = command.transfer.peer
                self._transfers[command.transfer.number] = command.fetch_id
                self._copies.transfer_started(command.fetch_id)
            case Connect():
                self.peers[command.peer_id] = command.transfer.peer
                self._transfers[command.transfer.number] = None
            case FinishFetch():
                self._awaiting_router.remove(command.fetch_id)
                self._copies.finish(command.fetch_id, command.num_landed)
            case _:
                assert_never(command)

    def _pin(self, pin: Pin) -> None:
        blocks = self._pool.lookup(pin.keys)
        self._copies.open(pin.fetch_id, blocks)
        self._awaiting_router.append(pin.fetch_id)
        self._tell_router(Pinned(pin.fetch_id, tuple(blocks)))

    def transfer_ended(self, number: int, error: str | None) -> None:
        fetch_id = self._transfers.pop(number)
        self.num_transfers += 1
        if fetch_id is None:
            self._tell_router(Connected(number, error))
            return
        self._copies.transfer_ended(fetch_id)
        self._tell_router(TransferDone(fetch_id, error))

    def remove_peer(self, removed: Endpoint) -> None:
        self.peers = {peer_id: peer for peer_id, peer in self.peers.items() if peer.name != removed.name}

    def router_lost(self) -> None:
        """Fail every fetch that waits for the router's word."""
        for fetch_id in list(self._awaiting_router):
            self.handle(FinishFetch(fetch_id, num_landed=0))

    # Tiers.

    def save(self, key: BlockKey, block: BlockId) -> None:
        """Have a full block saved to each tier that lacks it."""
        for tier in self._tiers.lacking(key):
            if tier not in self._pending_saves:
                self._pending_saves[tier] = _PendingSave(self._new_id())
                self._copies.open(self._pending_saves[tier].id, [])
            save = self._pending_saves[tier]
            if key not in save.blocks:
                save.blocks[key] = block
                self._copies.extend(save.id, [block])

    def touch(self, keys: Sequence[BlockKey]) -> None:
        """Tell the tiers that a sequence has used these keys. As in the pool, its last will be evicted first."""
        self._queue_saves()
        if keys:
            self._untaken_ops += [TouchBlocks(tier, tuple(reversed(keys))) for tier in self._tiers.enabled]

    def take_tier_ops(self) -> list[TierOp]:
        self._queue_saves()
        ops, self._untaken_ops = self._untaken_ops, []
        return ops

    def tier_op_ended(self, result: TierResult) -> None:
        self._tiers.record(self._open_ops.pop(result.number), result)
        self._copies.finish(CopyId(self._worker_id, result.number), result.num_done)

    def _queue_saves(self) -> None:
        for tier, save in self._pending_saves.items():
            self._queue_op(SaveBlocks(save.id.serial, tier, tuple(save.blocks), tuple(save.blocks.values())))
        self._pending_saves.clear()

    def _queue_op(self, op: SaveBlocks | LoadBlocks) -> None:
        self._open_ops[op.number] = op
        self._untaken_ops.append(op)
