"""Steps with chunks from a graph, with the reference backend as the oracle."""

import pytest
from msgspec.structs import replace

from kvbaton.engine.backends.cuda import graphs
from kvbaton.engine.model import calibration
from kvbaton.engine.model.adapters.opening import open_adapters
from kvbaton.engine.model.adapters.weights import read_adapter
from kvbaton.engine.step import Row, StepPlan
from tests.adapters import peft_adapter
from tests.engine import harness as on_cpu
from tests.engine.harness import opened, prompt, tables

from .harness import assert_close, load

# How many tokens each of four sequences runs. Each step follows one whose rows are still in the buffers.
STEPS = [{0: 3, 1: 2, 2: 1}, {0: 1, 1: 1, 3: 2}, {2: 1, 1: 3}]
KINDS_OF_LAYER = ["deepseek_v3", "gemma4_text", "gpt_oss", "qwen3_5_text"]
SETTINGS = {"max_batch": 4, "chunk_tokens": 4}


@pytest.fixture(autouse=True)
def few_graphs(gpu, monkeypatch):
    monkeypatch.setattr(graphs, "_NUM_ROWS", (1,))
    monkeypatch.setattr(graphs, "_LENGTHS", (256,))
    monkeypatch.setattr(graphs, "_MIXED_LENGTHS", (256,))
    monkeypatch.setattr(graphs, "_MIXED_TOKENS", (7,))
    monkeypatch.setattr(graphs, "_MIXED_SINGLES", (3,))
    monkeypatch.setattr(graphs, "_MAX_CHUNKS", 3)


def check_steps(runner, reference, precision, steps=STEPS, adapters=(None,) * 4):
    all_blocks, progress = tables(runner, 8, 8, 8, 8), [0] * 4
    for step in steps:
        rows = []
        for index, count in step.items():
            start, progress[index] = progress[index], progress[index] + count
            row = Row(index, start, prompt(8, seed=index)[start : start + count], all_blocks[index])
            rows.append(replace(row, adapter=adapters[index], continues=start > 0))
        plan = StepPlan(tuple(rows))
        assert_close(runner.logits(plan), reference.logits(plan), precision)
    unused = sorted(set(range(len(runner.pool))).difference(*all_blocks))
    assert runner.pool[unused].eq(0xFF).all(), "padding writes nothing"


def reference_for(runner, model, **settings):
    memory = 2 * runner.pool.nbytes  # its numbers may be twice as wide
    return on_cpu.load(model, None, block_size=runner.info.block_size, memory=memory, **settings)


def test_each_kind_of_attention(gpu, attention, llama):
    if gpu:
        gpu.num_multiprocessors = 132  # so that keys are split, and merged for tokens that are nobody's too
    runner = load(llama, attention=attention, kv={"block_size": 256}, **SETTINGS)
    check_steps(runner, reference_for(runner, llama), "float16")
    assert gpu is None or gpu.num_replays == len(STEPS)


def test_a_step_that_no_graph_holds_goes_on_from_those_that_one_did(gpu, llama):
    runner = load(llama, dtype="float32", kv={"block_size": 2}, **SETTINGS)
    too_many_chunks, too_many_tokens = {0: 2, 1: 1, 2: 1, 3: 1}, {1: 4, 2: 4}
    check_steps(runner, reference_for(runner, llama), "float32", [{0: 3}, too_many_chunks, too_many_tokens, {1: 2}])
    assert gpu is None or gpu.num_replays == 2


@pytest.mark.slow
@pytest.mark.parametrize("family", KINDS_OF_LAYER)
def test_each_kind_of_layer(saved, gpu, family):
    runner = load(saved(family), dtype="float32", kv={"block_size": 3}, **SETTINGS)
    check_steps(runner, reference_for(runner, saved(family)), "float32", STEPS[:2])
    assert gpu is None or gpu.num_replays == 2


@pytest.mark.slow
def test_quantized_weights_and_kv(saved, gpu, monkeypatch):
    monkeypatch.setattr(calibration, "_MAX_TOKENS", 6)  # the interpreter is slow
    model, settings = saved("llama"), {"quantization": "int4", "dtype": "float32"}
    runner = load(model, kv={"dtype": "int8"}, **settings, **SETTINGS)
    check_steps(runner, reference_for(runner, model, kv={"dtype": "int8"}, **settings), "float16", STEPS[:2])
    assert gpu is None or gpu.num_replays == 2


@pytest.mark.slow
def test_adapters(llama, gpu, tmp_path):
    peft_adapter(tmp_path, llama, prompt(2), target_modules=["q_proj", "down_proj"])
    table = opened(llama).spec.tensors
    (adapter,) = open_adapters({"one": str(tmp_path)}, table).values()
    runner = load(llama, dtype="float32", **SETTINGS)
    reference = reference_for(runner, llama)
    for each in (runner, reference):
        each.set_adapters({adapter.digest: read_adapter(adapter, table)})
    check_steps(runner, reference, "float32", STEPS[:2], adapters=(None, adapter.digest, None, adapter.digest))
    assert gpu is None or gpu.num_replays == 2
