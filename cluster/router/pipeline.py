"""The router's part in a pipeline: it starts the stages, tells each how far those beside it have got, and ends them.

    helper ──blocks and residuals──▶ helper ──▶ the route's prefill worker, which is the last stage

The last stage is admitted first, with whatever prefix it has or can get, and the helpers fetch that prefix from it.
A pipeline may end at any moment, at the cost of the chunks on their way: the last stage then computes the rest alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from ...engine.request import Request
from ...engine.scheduling.sequence import PeerPrefix, Priority
from ...engine.scheduling.stage import StagePlan, StageSource
from ...engine.step import Layers, SequenceId
from ...transfer.fetch.coordinator import Send
from ..messages import AdvanceStage, Prefill, Release, StopStage
from .worker_state import WorkerState


def num_pipelined_blocks(num_tokens: int, block_size: int) -> int:
    """A pipeline stops short of the prompt's last token, so that no stage has to sample."""
    return (num_tokens - 1) // block_size


def split_layers(num_layers: int, num_stages: int) -> list[Layers]:
    """Spare layers go to the later stages: the model's last one is cheap, as it has only to write KV."""
    cuts = [num_layers * place // num_stages for place in range(num_stages + 1)]
    return [Layers(start, stop, num_layers) for start, stop in pairwise(cuts)]


@dataclass
class _Stage:
    worker: WorkerState
    sequence_id: SequenceId
    plan: StagePlan
    num_computed: int = 0  # blocks


class Pipeline:
    def __init__(
        self, send: Send, workers: dict[SequenceId, WorkerState], request: Request, priority: Priority
    ) -> None:
        """`workers` has each stage's, in order. The caller starts the last, with `last_plan`."""
        self.workers = workers
        self._send = send
        self._request = request
        self._priority = priority
        self._stages = list(_chain(workers, len(request.prompt) + len(request.output)))
        *self._helpers, self._last = self._stages
        self._block_size = self._last.worker.info.block_size
        for helper in self._helpers:
            helper.worker.prefill_ms[helper.sequence_id] = 0.0  # not idle, yet it would make way for any prompt

    @property
    def last_plan(self) -> StagePlan:
        return self._last.plan

    @property
    def is_done(self) -> bool:
        return self._last.num_computed >= self._last.plan.end

    def start_helpers(self, num_cached_tokens: int) -> None:
        """The last stage has been admitted, with that long a prefix."""
        for stage in self._stages:
            stage.num_computed = num_cached_tokens // self._block_size
        if self.is_done:
            return
        prefix = PeerPrefix(self._last.worker.id, self._last.num_computed)
        for helper in self._helpers:
            prefill = Prefill(
                helper.sequence_id, self._request, self._priority, hands_off=True, peer_prefix=prefix, stage=helper.plan
            )
            self._send(helper.worker.id, prefill)

    def has_whole_prefix(self, num_cached_tokens: int) -> bool:
        """Whether a helper that is admitted with that long a prefix got all that it was sent to fetch."""
        return num_cached_tokens == self._last.num_computed * self._block_size

    def computed(self, sequence_id: SequenceId, num_tokens: int) -> None:
        place = list(self.workers).index(sequence_id)
        self._stages[place].num_computed = num_tokens // self._block_size
        for beside in (place - 1, place + 1):
            if 0 <= beside < len(self._stages):
                self._tell_progress(beside)

    def end(self) -> None:
        for helper in self._helpers:
            del helper.worker.prefill_ms[helper.sequence_id]
            self._send(helper.worker.id, Release(helper.sequence_id))
        self._send(self._last.worker.id, StopStage(self._last.sequence_id))

    def _tell_progress(self, place: int) -> None:
        """The first stage has none before it, and the last none after: each ignores that number."""
        stage = self._stages[place]
        before = self._stages[place - 1] if place else stage
        after = stage if stage is self._last else self._stages[place + 1]
        self._send(stage.worker.id, AdvanceStage(stage.sequence_id, before.num_computed, after.num_computed))


def _chain(workers: dict[SequenceId, WorkerState], num_tokens: int) -> Iterator[_Stage]:
    info = next(iter(workers.values())).info
    end = num_pipelined_blocks(num_tokens, info.block_size)
    source = None
    for (sequence_id, worker), layers in zip(workers.items(), split_layers(info.num_layers, len(workers)), strict=True):
        yield _Stage(worker, sequence_id, StagePlan(layers, source, end))
        source = StageSource(worker.id, sequence_id)
