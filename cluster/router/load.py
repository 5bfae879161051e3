"""Measures the *load* of each role: how many workers its work would keep fully busy, at the measured step times.

Prompts count as they are dispatched, and again while they wait. Streams count by what they take of a step, a batch or a
pool, whichever runs out first. However slow a request is, it never asks for more than a worker to itself.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from ...engine.config import Slo
from ...engine.scheduling.budget import busy_weights_ms
from .health import TICK_S
from .request_state import RequestState
from .routing import RouteCosts
from .worker_state import WorkerState, prompts_under_way

TARGET_UTILIZATION = 0.75  # the rest is for bursts
_MOST_PER_REQUEST = TARGET_UTILIZATION  # the load at which it is given a worker to itself
_TICK_MS = TICK_S * 1000


@dataclass(frozen=True)
class RoleLoad:
    """In workers."""

    prefill: float = 0.0
    decode: float = 0.0
    colocated: float = 0.0  # both kinds of work, in steps that they share

    def __str__(self) -> str:
        return f"prompts need {self.prefill:.1f} workers and streams {self.decode:.1f}"

    def utilization(self, num_prefill: int, num_workers: int) -> float:
        """How busy the busier role would be. With no prefill worker, the roles are colocated."""
        if not num_prefill:
            return self.colocated / num_workers
        return max(self.prefill / num_prefill, self.decode / (num_workers - num_prefill))


class _Demand(NamedTuple):
    """What one tick saw, or the average of several. Work is in workers, and leaves out each step's base time."""

    num_prompts: float = 0.0
    prompt_work: float = 0.0
    num_streams: float = 0.0
    decode: float = 0.0  # the load of streams on workers of their own
    stream_work: float = 0.0

    def toward(self, other: Self, weight: float) -> "_Demand":
        return _Demand(*(old + (new - old) * weight for old, new in zip(self, other, strict=True)))


class _Streams(NamedTuple):
    """The streams that are running."""

    number: int
    rows_ms: float  # what they add to one step each
    room: float  # the workers whose batches or pools they fill


class LoadMeter:
    def __init__(self) -> None:
        self.load = RoleLoad()  # averaged over about one first-token limit
        self.num_filled = 0.0  # the workers that the streams open right now fill
        self._demand = _Demand()
        # Since the last tick.
        self._dispatched_ms = 0.0
        self._num_dispatched = 0
        # At the last tick.
        self._num_prompts = 0
        self._num_output_tokens = 0

    def dispatched(self, prefill_ms: float) -> None:
        self._dispatched_ms += prefill_ms
        self._num_dispatched += 1

    def tick(
        self,
        workers: Collection[WorkerState],
        queue: Iterable[RequestState],
        costs: RouteCosts,
        slo: Slo,
        num_output_tokens: int,
    ) -> None:
        """Call every `TICK_S`. `num_output_tokens` counts from the router's start."""
        queued_ms = [costs.step_in("prefill").of_row(0, len(state.tokens)) for state in queue]
        backlog_ms = sum(queued_ms) + sum(worker.prefill_ms.total for worker in workers)
        prompt_work = self._dispatched_ms / _TICK_MS + backlog_ms / slo.ttft_ms
        num_prompts = self._num_prompts + self._num_dispatched
        self._num_prompts = len(queued_ms) + len(prompts_under_way(workers))
        self._dispatched_ms = 0.0
        self._num_dispatched = 0

        # Streams alone may take the whole gap: the step limit only says where prompts stop being added to them.
        spare_ms = max(slo.gap_ms, costs.step_limit_ms) - busy_weights_ms(costs.step)
        streams = _running_streams(workers)
        filled = max(streams.rows_ms / spare_ms, streams.room)
        self.num_filled = min(filled, streams.number * _MOST_PER_REQUEST)

        # On fuller workers each step would take longer, so more streams would be open at once than are now.
        steps_per_ms = (num_output_tokens - self._num_output_tokens) / _TICK_MS / max(1, streams.number)
        self._num_output_tokens = num_output_tokens
        stream_work = steps_per_ms * streams.rows_ms
        decode = max(filled, stream_work + steps_per_ms * filled * busy_weights_ms(costs.step))

        seen = _Demand(num_prompts, prompt_work, streams.number, decode, stream_work)
        self._demand = self._demand.toward(seen, weight=min(1.0, _TICK_MS / slo.ttft_ms))
        if workers:
            self.load = _load_of(self._demand, costs, chunk_tokens=next(iter(workers)).info.chunk_tokens)


def _running_streams(workers: Collection[WorkerState]) -> _Streams:
    not_running = prompts_under_way(workers)
    number = 0
    all_rows_ms = 0.0
    room = 0.0
    for worker in workers:
        rows_ms = [ms for sequence_id, ms in worker.decode_ms.items() if sequence_id not in not_running]
        blocks_each = worker.stats.num_used_blocks / max(1, worker.stats.num_running)
        number += len(rows_ms)
        all_rows_ms += sum(rows_ms)
        room += len(rows_ms) * max(1 / worker.info.max_batch, blocks_each / worker.info.num_blocks)
    return _Streams(number, all_rows_ms, room)


def _load_of(demand: _Demand, costs: RouteCosts, chunk_tokens: int) -> RoleLoad:
    """Adds the steps' base time. Prompts pay it once for a whole chunk, but far more often between streams' tokens."""
    step = costs.step_in("prefill")
    prefill = demand.prompt_work * (1 + step.weights_ms(chunk_tokens) / step.of_row(0, chunk_tokens))
    prefill = min(prefill, demand.num_prompts * _MOST_PER_REQUEST)
    decode = min(demand.decode, demand.num_streams * _MOST_PER_REQUEST)

    useful_share = 1 - busy_weights_ms(costs.step) / costs.step_limit_ms
    in_short_steps = (demand.prompt_work + demand.stream_work) / useful_share
    # Only a worker with a stream keeps its steps short, and each stream is on one worker.
    colocated = min(in_short_steps, prefill + demand.num_streams)
    colocated = max(colocated, prefill, decode)
    colocated = min(colocated, (demand.num_prompts + demand.num_streams) * _MOST_PER_REQUEST)
    return RoleLoad(prefill, decode, colocated)
