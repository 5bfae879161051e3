"""`kv.replicate`: has each running request's full blocks cached on a second worker, its holder.

A replica is an ordinary cache entry, which a replay finds by key. So nothing here needs an answer or an end: each tick
asks for what the holders' indexes lack. A copy that failed, or a block that was evicted, is simply asked for again.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import filterfalse
from typing import NamedTuple

from ...engine.kv.keys import BlockKey, num_blocks_for
from ...transfer.fetch.coordinator import Send
from ..messages import Replicate
from .request_state import RequestId, RequestState
from .worker_state import WorkerState

_POOL_SHARE = 0.5  # of the blocks that a holder's own requests leave; the rest are for its prefix cache
_TOKENS_PER_COPY = 4096  # at most, as a handoff may have to wait behind it


class Coverage(NamedTuple):
    num_tokens: int  # of the running requests
    num_covered: int  # that a replay would not have to compute


class Replicas:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._holders: dict[RequestId, WorkerState] = {}

    def tick(self, states: Iterable[RequestState], workers: Collection[WorkerState]) -> None:
        """Call every `TICK_S`. Where room is short, it goes to the requests that have most to lose."""
        room = {worker: _room_on(worker) for worker in workers if not worker.draining}
        earlier_holders, self._holders = self._holders, {}
        lacking: defaultdict[tuple[WorkerState, WorkerState], list[BlockKey]] = defaultdict(list)

        for state in sorted(states, key=lambda state: (state.request.background, -len(state.tokens))):
            source = _source_of(state)
            if source is None:
                continue
            keys = _keys_to_replay_from(state, source)
            holder = earlier_holders.get(state.id)
            if holder is None or holder is source or room.get(holder, -1) < len(keys):
                holder = _pick_holder(state, source, room, len(keys))
            if holder is None:
                continue
            self._holders[state.id] = holder
            room[holder] -= len(keys)
            lacking[source, holder] += filterfalse(holder.index.has, keys)

        for (source, holder), keys in lacking.items():
            max_blocks = num_blocks_for(_TOKENS_PER_COPY, source.info.block_size)
            if keys:
                self._send(holder.id, Replicate(source.id, tuple(dict.fromkeys(keys))[:max_blocks]))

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


def _keys_to_replay_from(state: RequestState, source: WorkerState) -> list[BlockKey]:
    """Those that a replay would read, after the longest prefix that the source can send."""
    num_blocks = source.index.num_fetchable(state.full_keys)
    keys = source.window.in_window(state.full_keys[:num_blocks], num_blocks * source.info.block_size)
    return list(filter(source.index.pooled.__contains__, keys))


def _pick_holder(
    state: RequestState, source: WorkerState, room: dict[WorkerState, int], num_blocks: int
) -> WorkerState | None:
    """One on another node, since neighbours die together. Then the one with most of it: often its prefill worker."""

    def merit(worker: WorkerState) -> tuple[bool, int, int]:
        is_elsewhere = worker.endpoint.node != source.endpoint.node
        return is_elsewhere, worker.index.num_fetchable(state.full_keys), room[worker]

    able = [worker for worker, num_free in room.items() if worker is not source and num_free >= num_blocks]
    return max(able, key=merit, default=None)


def _room_on(worker: WorkerState) -> int:
    return int(_POOL_SHARE * (worker.info.num_blocks - worker.stats.num_used_blocks))
