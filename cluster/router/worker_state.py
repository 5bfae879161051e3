"""A worker as the router sees it: its role, its cache, its health, and the work that it has been sent."""

from collections.abc import Iterable
from enum import StrEnum
from itertools import islice

from ...engine.config import Timeouts
from ...engine.kv.keys import BlockKey
from ...engine.kv.window import Window
from ...engine.step import SequenceId
from ..messages import Hello, WorkerStats
from .health import HealthMonitor
from .prefix_index import KeyCounter, PrefixIndex


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    COLOCATED = "colocated"


class PendingWork(dict[SequenceId, float]):
    """Milliseconds by sequence. `total` is summed anew at each change, as rounding would drift and hide ties."""

    __slots__ = ("total",)

    def __init__(self) -> None:
        self.total = 0.0

    def __setitem__(self, sequence_id: SequenceId, ms: float) -> None:
        super().__setitem__(sequence_id, ms)
        self.total = sum(self.values())

    def __delitem__(self, sequence_id: SequenceId) -> None:
        super().__delitem__(sequence_id)
        self.total = sum(self.values(), 0.0)


class WorkerState:
    def __init__(self, hello: Hello, timeouts: Timeouts) -> None:
        self.id = hello.worker_id
        self.pid = hello.pid
        self.endpoint = hello.endpoint
        self.pool_name = hello.pool_name
        self.info = hello.info
        self.window = Window(hello.info)
        self.role = Role.COLOCATED
        self.draining = False  # it gets nothing new, and is removed once it has handed on its requests

        # As the worker last reported them.
        self.cost = hello.cost
        self.tier_block_ms = 0.0
        self.stats = WorkerStats()
        self.index = PrefixIndex(hello)
        self.health = HealthMonitor(timeouts)
        self.earlier_peers = dict(hello.peers)  # from under an earlier router, and perhaps gone since

        # Adapters, by digest.
        self.adapters: frozenset[str] = frozenset()  # that it holds, and has not been told to drop
        self.adapter_failures: dict[str, str] = {}  # why it could not load each of these
        self.awaited_adapters: int | None = None  # the number of the `HoldAdapters` that it has yet to answer

        # Load is counted at dispatch, so a burst cannot pile up on a worker before it reports.
        self.prefill_ms = PendingWork()  # left to compute, for every prompt that it still holds
        self.decode_ms = PendingWork()  # added to each of its steps
        self.last_dispatch = -1  # the id of the latest sequence that it was sent
        self.overflowing = KeyCounter()  # what the prompts that it has been sent take of its overflow
        self._unfetched_interactive = KeyCounter()
        self._unfetched_background = KeyCounter()

    @property
    def num_sequences(self) -> int:
        return len(self.prefill_ms) + len(self.decode_ms)

    def pending(self, role: Role) -> PendingWork:
        return self.prefill_ms if role is Role.PREFILL else self.decode_ms

    def unfetched(self, background: bool) -> KeyCounter:
        """The blocks that it protects for handoffs, of job items or of interactive requests."""
        return self._unfetched_background if background else self._unfetched_interactive

    def has_overflow_for(self, keys: list[BlockKey]) -> bool:
        """Whether a prompt with these keys fits the overflow beside the others."""
        if self.info.overflow is None or not self.overflowing:
            return True
        num_new = sum(key not in self.overflowing for key in keys[self.window.overflow_index :])
        return not num_new or len(self.overflowing) + num_new <= self.info.overflow.num_blocks

    def can_protect(self, keys: list[BlockKey], background: bool) -> bool:
        """Whether one more handoff fits without evicting an unfetched one. Job items get only half of the pool."""
        unfetched = self.unfetched(background)
        capacity = self.info.num_blocks
        if background:
            capacity = capacity // 2 - len(self._unfetched_interactive)
        if self.info.overflow is not None:  # a handoff that fits there is held back by what it takes of the pool alone
            capacity += len(self.overflowing) + max(0, len(keys) - self.window.overflow_index)
        num_over = len(unfetched) + len(keys) - capacity
        if num_over <= 0 or not unfetched:
            return True
        # It still fits if it shares that many blocks with the others, and those would be its first.
        return num_over <= len(keys) and all(key in unfetched for key in islice(keys, num_over))


def prompts_under_way(workers: Iterable[WorkerState]) -> set[SequenceId]:
    """The sequences that have some of their prompt left. Their streams are in `decode_ms`, but are not yet running."""
    return {sequence_id for worker in workers for sequence_id, left_ms in worker.prefill_ms.items() if left_ms}
