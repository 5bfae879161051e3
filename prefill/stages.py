"""Supplies the sequences that are stages of a pipeline with blocks, and passes on those that they have computed.

Whole blocks go down the pipeline, by the one fetch. A stage fetches a block and its tokens' residuals from the stage
before, fills in its own layers, and publishes both under keys that only the next stage knows. So the last stage has
every layer of all that it has computed. It can therefore stop being a stage at any point, and go on as any prompt does:
at the end of the pipeline's blocks, to make way for other work, or because a fetch has failed.

The prefill scheduler admits a stage and sizes its chunks. The router sees to it that a worker runs nothing beside one.
"""

import struct
from collections.abc import Callable, Iterator
from functools import partial

from ..engine.kv.keys import BlockKey
from ..engine.scheduling.block_manager import BlockManager
from ..engine.scheduling.cost import StepCost
from ..engine.scheduling.sequence import Sequence, Status
from ..engine.scheduling.stage import Stage, StagePlan, ring_length
from ..engine.step import BlockId, RunnerInfo, SequenceId
from ..transfer.fetch.fetcher import Fetch, Fetcher


class Stages:
    def __init__(
        self, info: RunnerInfo, blocks: BlockManager, fetcher: Fetcher, on_failed: Callable[[SequenceId], None]
    ) -> None:
        self._info = info
        self._blocks = blocks
        self._pool = blocks.pool
        self._fetcher = fetcher
        self._on_failed = on_failed
        self._stages: dict[Sequence, Stage] = {}  # several only while a finished one waits for its last step

    def holds(self) -> Iterator[BlockId]:
        for stage in self._stages.values():
            for blocks in stage.ring:
                yield from blocks

    def step_cost(self, whole: StepCost) -> StepCost:
        """What the worker's next step costs, given the cost of one that runs every layer."""
        stage = self.running
        return whole if stage is None else whole.scaled(stage.layers.share)

    @property
    def running(self) -> Stage | None:
        for sequence, stage in self._stages.items():
            if sequence.status is not Status.FINISHED and not stage.is_stopped:
                return stage
        return None

    # The beginning and the end.

    def add(self, sequence: Sequence, plan: StagePlan) -> None:
        sequence.stage = Stage(plan.layers, plan.source, plan.end, self._info.block_size)
        self._stages[sequence] = sequence.stage

    def admitted(self, sequence: Sequence) -> None:
        """Give a stage its ring, now that its cached prefix is known. Like its table, that is all or nothing."""
        stage = self._stages.get(sequence)
        if stage is None:
            return
        first = sequence.num_computed // stage.block_size
        length = ring_length(self._info, stage.end - first)
        if length * self._info.num_residual_blocks > self._pool.num_free:
            self._fail(sequence, stage)
        else:
            stage.ring = [self._pool.acquire((), self._info.num_residual_blocks) for _ in range(length)]
        stage.num_supplied = stage.num_taken = first
        stage.passed_on = range(first, first)
        self._advance(sequence, stage)

    def stop(self, sequence_id: SequenceId) -> None:
        """Have a last stage go on alone, as soon as its step and its fetch have ended."""
        if stage := self._find(sequence_id):
            stage.is_stopped = True

    def remove(self, sequence: Sequence) -> None:
        """Free what the sequence holds as a stage, if it is one. Call before its table is released."""
        stage = self._stages.pop(sequence, None)
        if stage is None:
            return
        if stage.passed_on:
            table = self._blocks.block_ids(sequence)
            for index in stage.passed_on:
                self._pool.unpublish(table[index])
        for blocks in stage.ring:
            self._unpublish(blocks)
            self._pool.release(blocks)
        sequence.stage = None

    def _fail(self, sequence: Sequence, stage: Stage) -> None:
        stage.is_stopped = True
        self._on_failed(sequence.id)

    def _find(self, sequence_id: SequenceId) -> Stage | None:
        return next((stage for sequence, stage in self._stages.items() if sequence.id == sequence_id), None)

    # Progress.

    def hear_progress(self, sequence_id: SequenceId, num_announced: int, num_taken: int) -> None:
        if stage := self._find(sequence_id):
            stage.num_announced = num_announced
            stage.num_taken = num_taken

    def advance(self) -> None:
        """Call whenever a stage's marks may have moved, or a step or a fetch has ended."""
        for sequence, stage in list(self._stages.items()):
            self._advance(sequence, stage)

    def _advance(self, sequence: Sequence, stage: Stage) -> None:
        num_computed = sequence.num_computed // stage.block_size
        if stage.layers.are_last:
            stage.num_taken = num_computed  # nobody else needs its residuals
            is_over = stage.is_stopped or num_computed >= stage.end
            if is_over and not (stage.is_fetching or sequence.num_in_flight):
                self.remove(sequence)
                return
        if sequence.status is not Status.PREFILL or stage.is_stopped:
            return
        if sequence.is_helper:
            self._pass_on(sequence, stage, num_computed)
        if not stage.is_fetching:
            self._supply(sequence, stage)

    def _pass_on(self, sequence: Sequence, stage: Stage, num_computed: int) -> None:
        indices = range(stage.passed_on.stop, num_computed)
        for key, block in self._cargo(sequence, stage, indices, sender=sequence.id).items():
            self._pool.publish(block, key)
        stage.passed_on = range(stage.passed_on.start, num_computed)

    def _supply(self, sequence: Sequence, stage: Stage) -> None:
        """Make ready as many more blocks as the stage before has computed, and the ring has room for."""
        num_available = stage.end if stage.source is None else stage.num_announced
        indices = range(stage.num_supplied, min(num_available, stage.num_taken + len(stage.ring)))
        if not indices:
            return
        for index in indices:  # the next stage has taken the residuals that were there
            self._unpublish(stage.residual_blocks(index))
        if stage.source is None:
            stage.num_supplied = indices.stop
            return
        cargo = self._cargo(sequence, stage, indices, sender=stage.source.sequence_id)
        fetch = Fetch(stage.source.worker, tuple(cargo), tuple(cargo.values()))
        stage.is_fetching = True
        self._fetcher.start(fetch, sequence.id, partial(self._land, sequence, stage, fetch, indices.stop))

    def _land(self, sequence: Sequence, stage: Stage, fetch: Fetch, end: int, num_landed: int) -> None:
        stage.is_fetching = False
        if num_landed == len(fetch.keys):
            stage.num_supplied = end
        else:
            self._fail(sequence, stage)

    def _cargo(self, sequence: Sequence, stage: Stage, indices: range, sender: SequenceId) -> dict[BlockKey, BlockId]:
        """Some of the prompt's blocks, each followed by its residuals', by the keys that `sender` gives them."""
        table = self._blocks.block_ids(sequence)
        return {
            _private_key(sender, index, part): block
            for index in indices
            for part, block in enumerate((table[index], *stage.residual_blocks(index)))
        }

    def _unpublish(self, blocks: list[BlockId]) -> None:
        for block in blocks:
            self._pool.unpublish(block)


def _private_key(sender: SequenceId, index: int, part: int) -> BlockKey:
    """Shorter than any hash, so no prompt finds it. Sequence ids are never reused."""
    return BlockKey(struct.pack("<QII", sender, index, part))
