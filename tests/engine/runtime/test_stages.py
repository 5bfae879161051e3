"""A prompt that passes through several runners, each with a range of layers, leaves the KV that one runner would."""

import pytest
import torch

from kvbaton.engine.step import Layers, Row, StageChunk, StepPlan
from tests.checkpoints import tiny_checkpoint
from tests.engine.harness import BACKENDS, load, logits, prompt

TOKENS = prompt(36)
BLOCKS = (5, 2, 7)
FIRST_RESIDUAL_BLOCK = 8


def run_stage(runner, layers, num_tokens, chunk):
    size, num_parts = runner.info.block_size, runner.info.num_residual_blocks
    for start in range(0, num_tokens, chunk):
        end = min(start + chunk, num_tokens)
        parts = range(start // size * num_parts, -(-end // size) * num_parts)
        stage = StageChunk(layers, tuple(FIRST_RESIDUAL_BLOCK + part for part in parts))
        runner.launch(StepPlan((Row(0, start, TOKENS[start:end], BLOCKS, stage=stage),)))
        runner.collect()


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=4)


@pytest.mark.parametrize("path", BACKENDS)
@pytest.mark.parametrize("kv_dtype", ["auto", "int8", "int2"])
def test_stages_with_chunks_of_their_own_give_one_runners_logits(deep, path, kv_dtype):
    runners = [load(deep, path, kv={"dtype": kv_dtype}) for _ in range(2)]
    assert (runners[0].info.num_residual_blocks > 1) == (kv_dtype == "int2")
    chunks = (7, 32, 1) if path else (32, 32, 32)  # the reference backend's rounding depends on them
    for layers, chunk in zip((Layers(0, 1, 4), Layers(1, 3, 4), Layers(3, 4, 4)), chunks, strict=True):
        runners.reverse()
        runners[0].pool.copy_(runners[1].pool)
        run_stage(runners[0], layers, 32, chunk)

    last, alone = runners
    alone.reset()
    logits(alone, TOKENS[:32], BLOCKS)
    assert torch.equal(logits(last, TOKENS, BLOCKS, start=32), logits(alone, TOKENS, BLOCKS, start=32))


def test_no_stages_where_a_block_cannot_hold_one_tokens_residual(llama):
    assert load(llama, None, block_size=1, kv={"dtype": "int2"}).info.num_residual_blocks == 0
