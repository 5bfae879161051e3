"""`kv.replicate`: has each running request's full blocks cached on a second worker, its holder.

A replica is an ordinary cache entry, which a replay finds by key. So nothing here needs an answer or an end: each tick
asks for what the holders' indexes lack. A block that was evicted, or whose copy failed, is simply asked for again.

What a context has in an overflow is not replicated, as an overflow has room for only one.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import partial
from itertools import filterfalse
from typing import NamedTuple

from ...engine.config import Timeouts
from ...engine.kv.keys import BlockKey, num_blocks_for
from ...transfer.fetch.channels import Pair
from ...transfer.fetch.coordinator import Send, TransferCoordinator
from ..messages import Replicate
from .request_state import RequestId, RequestState
from .worker_state import WorkerState

_POOL_SHARE = 0.5  # of the blocks that a holder's own requests leave; the rest are for its prefix cache
_TOKENS_PER_COPY = 4096  # at most, as a handoff may have to wait behind it
# A failing transfer can hold up its source for a whole timeout. So its pair then makes no replica for this many.
_REST_TIMEOUTS = 10

_Room = dict[WorkerState, int]  # the blocks that each worker can still give to replicas


class Coverage(NamedTuple):
    num_tokens: int  # of the running requests
    num_covered: int  # that a replay would not have to compute


class Replicas:
    def __init__(self, send: Send, transfers: TransferCoordinator, timeouts: Timeouts) -> None:
        self._send = send
        self._transfers = transfers
        self._rest_ms = _REST_TIMEOUTS * timeouts.transfer_s * 1000
        self._holders: dict[RequestId, WorkerState] = {}

    def tick(self, states: Iterable[RequestState], workers: Collection[WorkerState], now_ms: float) -> None:
        """Call every `TICK_S`. Where room is short, it goes to the requests that have most to lose."""
        room = {worker: _room_on(worker) for worker in workers if not worker.draining}
        resting = self._transfers.pairs_failed_since(now_ms - self._rest_ms)
        max_blocks = min((worker.window.overflow_index for worker in workers), default=0)
        earlier_holders, self._holders = self._holders, {}
        lacking: defaultdict[tuple[WorkerState, WorkerState], list[BlockKey]] = defaultdict(list)

        for state in sorted(states, key=lambda state: (state.request.background, -len(state.tokens))):
            source = _source_of(state)
            if source is None:
                continue
            keys = _keys_to_replay_from(state, source, max_blocks)
            holder = earlier_holders.get(state.id)
            can_hold = partial(_can_hold, source, len(keys), room, resting)
            if holder is None or not can_hold(holder):
                holder = max(filter(can_hold, room), key=partial(_merit, state, source, room), default=None)
            if holder is None:
                continue
            self._holders[state.id] = holder
            room[holder] -= len(keys)
            lacking[source, holder] += filterfalse(holder.index.has, keys)

        for (source, holder), keys in lacking.items():
            blocks_per_copy = num_blocks_for(_TOKENS_PER_COPY, source.info.block_size)
            if keys:
                self._send(holder.id, Replicate(source.id, tuple(dict.fromkeys(keys))[:blocks_per_copy]))

    def coverage(self, states: Iterable[RequestState], workers: Collection[WorkerState]) -> Coverage:
        num_tokens = 0
        num_covered = 0
        for state in states:
            if _source_of(state) is None:
                continue
            num_tokens += len(state.tokens)
            holder = self._holders.get(state.id)
            if holder is not None and holder in workers and holder is not _source_of(state):
                num_covered += holder.window.longest_hit(state.full_keys, holder.index.has) * holder.info.block_size
        return Coverage(num_tokens, num_covered)


def _source_of(state: RequestState) -> WorkerState | None:
    """The one worker that the request runs on, if it has begun. During a handoff there are two copies anyway."""
    attempt = state.attempt
    if attempt is None or attempt.route.decode_worker not in attempt.running_on:
        return None
    return attempt.route.decode_worker


def _keys_to_replay_from(state: RequestState, source: WorkerState, max_blocks: int) -> list[BlockKey]:
    """Those that a replay would read, after the longest prefix that the source can send."""
    num_blocks = source.index.num_fetchable(state.full_keys[:max_blocks])
    keys = source.window.in_window(state.full_keys[:num_blocks], num_blocks * source.info.block_size)
    return list(filter(source.index.pooled.__contains__, keys))


def _can_hold(source: WorkerState, num_blocks: int, room: _Room, resting: set[Pair], worker: WorkerState) -> bool:
    if worker is source or worker not in room:
        return False
    return room[worker] >= num_blocks and frozenset((source.id, worker.id)) not in resting


def _merit(state: RequestState, source: WorkerState, room: _Room, worker: WorkerState) -> tuple[bool, int, int]:
    """Another node comes first, since neighbours die together. Then whoever has most: often the prefill worker."""
    is_elsewhere = worker.endpoint.node != source.endpoint.node
    return is_elsewhere, worker.index.num_fetchable(state.full_keys), room[worker]


def _room_on(worker: WorkerState) -> int:
    return int(_POOL_SHARE * (worker.info.num_blocks - worker.stats.num_used_blocks))
