"""One worker's part in a pipeline: it runs a range of layers over a prompt's full blocks, chunk by chunk.

    blocks   |-- cached --|-- taken --|-- computed --|-- supplied --|-- announced --|
                          by the next   by this one    this one may   by the stage
                          stage                        compute them   before

The residuals of the blocks from `taken` to `supplied` lie in a ring of blocks, which keeps a stage from running far
ahead of the next. `prefill/stages.py` moves these marks.
"""

from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from ..kv.keys import num_blocks_for
from ..step import BlockId, Layers, RunnerInfo, SequenceId, StageChunk, WorkerId

_RING_CHUNKS = 4  # one for each of: being fetched, being computed, being passed on, and being computed there


class StageSource(NamedTuple):
    """The stage before."""

    worker: WorkerId
    sequence_id: SequenceId


class StagePlan(NamedTuple):
    """What the router asks of a stage."""

    layers: Layers
    source: StageSource | None
    end: int  # the block before which it stops


def ring_length(info: RunnerInfo, num_blocks: int) -> int:
    """For how many blocks a stage keeps residuals at once, if it is to compute `num_blocks`."""
    return min(num_blocks, _RING_CHUNKS * num_blocks_for(info.chunk_tokens, info.block_size))


@dataclass
class Stage:
    """A `StagePlan` under way. Its marks count blocks, from the start of the prompt."""

    layers: Layers
    source: StageSource | None
    end: int
    block_size: int
    num_announced: int = 0
    num_taken: int = 0
    num_supplied: int = 0
    is_fetching: bool = False
    is_stopped: bool = False  # it has failed, or is to end early
    ring: list[list[BlockId]] = field(default_factory=list)  # empty until its sequence is admitted
    passed_on: range = range(0)  # the blocks that it has published for the next stage

    def residual_blocks(self, index: int) -> list[BlockId]:
        return self.ring[index % len(self.ring)]

    def chunk(self, start: int, end: int) -> StageChunk:
        """For the row that has these positions."""
        indices = range(start // self.block_size, num_blocks_for(end, self.block_size))
        return StageChunk(self.layers, tuple(chain.from_iterable(map(self.residual_blocks, indices))))
