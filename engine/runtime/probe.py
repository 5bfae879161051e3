"""Times a runner at start-up, for the first fit of its step cost.

The steps overwrite the pool's first blocks, so they must be done before any block is given a key or loaded from a tier.
"""

from collections.abc import Iterator

from ..cores import Cores
from ..kv.keys import num_blocks_for
from ..request import Sampling
from ..step import BlockId, Row, Runner, SampleRequest, SequenceId, StepPlan

_ID_STRIDE = 997


def probe(runner: Runner, max_positions: int, cores: Cores) -> Iterator[tuple[StepPlan, float]]:
    """Time a few steps of different shapes on the empty pool. This also warms the runner up."""
    info = runner.info
    max_length = min(max_positions, (info.num_blocks - info.num_state_blocks) // info.num_groups * info.block_size)
    if info.overflow is not None:
        max_length = min(max_length, info.overflow.first_index * info.block_size)
    chunk = min(info.chunk_tokens, max(64, info.chunk_tokens // 8), max_length)
    short_chunk = min(chunk, 16)
    far_start = min(1024, max_length - short_chunk)
    num_blocks = num_blocks_for(max(far_start + short_chunk, chunk), info.block_size)
    blocks = tuple(map(BlockId, range(info.num_state_blocks + num_blocks * info.num_groups)))

    def plan_of(num_rows: int, start: int, num_tokens: int) -> StepPlan:
        rows = []
        for first in range(num_rows):
            # The tokens differ, or they would all choose the same experts.
            token_ids = tuple((first + offset) * _ID_STRIDE % info.vocab_size for offset in range(num_tokens))
            rows.append(Row(SequenceId(-1), start, token_ids, blocks, SampleRequest(Sampling(), 0)))
        return StepPlan(tuple(rows))

    plans = [
        plan_of(num_rows=1, start=0, num_tokens=1),
        plan_of(num_rows=1, start=0, num_tokens=chunk),
        plan_of(num_rows=min(8, info.max_batch), start=0, num_tokens=1),
        plan_of(num_rows=1, start=far_start, num_tokens=short_chunk),
        plan_of(num_rows=1, start=far_start, num_tokens=1),
    ]
    for plan in plans:
        yield plan, min(_time_ms(runner, plan, cores) for _ in range(2))  # a shape's first step may pay for set-up


def _time_ms(runner: Runner, plan: StepPlan, cores: Cores) -> float:
    began_s = cores.clock_s()
    runner.launch(plan)
    runner.collect()
    return (cores.clock_s() - began_s) * 1000
