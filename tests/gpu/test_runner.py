"""A tiny model through the whole GPU path, with transformers as the oracle."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvbaton.engine.backends.cuda import graphs
from kvbaton.engine.cores import OwnCores
from kvbaton.engine.model import calibration
from kvbaton.engine.request import Sampling
from kvbaton.engine.runtime.probe import probe
from kvbaton.engine.step import Row, SampleRequest, StepPlan
from tests.checkpoints import tiny_checkpoint
from tests.engine.harness import KV_ERRORS, logits, oracle, oracle_over, prompt, tables, unlike_layers, with_holes

from .harness import assert_close, load, load_opened

TOKENS = prompt(40)
GREEDY = SampleRequest(Sampling(), 0)
MODELS = {
    "qwen2-one-layer-slides": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen3-yarn-biases": ("qwen3", {"attention_bias": True, "rope_scaling": {"type": "yarn", "factor": 4.0}}),
}


def plan(*rows):
    return StepPlan(rows)


@pytest.mark.parametrize("name", MODELS)
def test_logits_of_chunks_and_then_of_decoding(tmp_path, gpu, attention, name):
    family, overrides = MODELS[name]
    folder = tiny_checkpoint(tmp_path, family, **overrides)
    dtype = "float16" if gpu else "bfloat16"
    runner = load(folder, attention=attention, dtype=dtype, max_batch=1)
    assert runner.info.backend == f"cuda ({attention})"
    (blocks,) = tables(runner, 16)
    found = [logits(runner, TOKENS[:14], blocks, chunk=9), logits(runner, TOKENS[:16], blocks, start=14, chunk=1)]
    assert_close(torch.cat(found), oracle(folder, TOKENS[:16]), dtype)


@pytest.mark.parametrize(("kv_dtype", "precision"), [("auto", "float32"), ("int8", "bfloat16")])
def test_layers_with_their_own_heads_rope_and_width(tmp_path, gpu, monkeypatch, kv_dtype, precision):
    monkeypatch.setattr(calibration, "_MAX_TOKENS", 12 if gpu else 320)  # the interpreter is slow
    checkpoint, expected = unlike_layers(tmp_path, TOKENS[:10])
    runner = load_opened(checkpoint, dtype="float32", max_batch=1, kv={"dtype": kv_dtype})
    assert_close(logits(runner, TOKENS[:10], (1,), chunk=9), expected, precision)


def test_a_window_and_sinks_over_freed_blocks(gpu, llama):
    kv = {"block_size": 4, "window": 6, "sink_tokens": 3}
    runner, blocks = load(llama, dtype="float32", max_batch=1, kv=kv), tuple(range(1, 11))
    found = [
        logits(runner, TOKENS[:end], with_holes(runner, blocks, start), start=start)
        for start, end in ((0, 2), (2, 17), (17, 39), (39, 40))
    ]
    assert_close(torch.cat(found), oracle(llama, TOKENS, window=6, sink_tokens=3), "float32")


@pytest.mark.parametrize(("kv_dtype", "head_dim"), [("fp8", 16), ("int8", 32), ("int4", 48), ("int2", 64)])
def test_quantized_kv_is_close_and_is_what_attention_reads(tmp_path, gpu, monkeypatch, kv_dtype, head_dim):
    monkeypatch.setattr(calibration, "_MAX_TOKENS", 12 if gpu else 320)  # the interpreter is slow
    shape = {"head_dim": head_dim, "num_hidden_layers": 1, "rope_scaling": {"type": "yarn", "factor": 4.0}}
    folder, mask = tiny_checkpoint(tmp_path, "qwen2", **shape), {"window": 6, "sink_tokens": 2}
    dtype = "float32" if head_dim == 48 else "float16" if gpu else "bfloat16"
    runner = load(folder, dtype=dtype, max_batch=1, kv={"dtype": kv_dtype, "block_size": 3} | mask)
    assert runner.pool.eq(0xFF).all(), "capturing writes no KV"
    blocks = (5, 2, 4, 1)
    found = [logits(runner, TOKENS[:11], blocks), logits(runner, TOKENS[:12], with_holes(runner, blocks, 11), start=11)]
    expected, errors = oracle_over(folder, TOKENS[:12], runner, blocks, **mask)
    assert_close(torch.cat(found), expected, dtype)
    assert max(errors) < KV_ERRORS[kv_dtype] * 1.2


def test_graphs_pad_reuse_their_buffers_and_write_only_real_slots(gpu, llama, monkeypatch):
    monkeypatch.setattr(graphs, "_NUM_ROWS", (1, 4))
    monkeypatch.setattr(graphs, "_LENGTHS", (8, 16))
    runner, expected = load(llama, dtype="float32", max_batch=5, kv={"block_size": 4}), oracle(llama, TOKENS[:17])
    assert runner.pool.eq(0xFF).all(), "capturing writes no KV"
    shared, *own = [tuple(range(first, first + 5)) for first in range(1, 31, 5)]
    logits(runner, TOKENS[:17], shared)
    # Each shape follows a larger one, whose rows are still in the buffer. The last two are too large for any graph.
    for positions in ([12, 3, 15, 8], [9, 1], [7, 4, 0], [2], [13], [16], [1, 2, 3, 4, 5]):
        for blocks in own:
            runner.pool[list(blocks)] = runner.pool[list(shared)]
        slots = runner.pool.view(len(runner.pool), 4, 4, -1)  # [block, layer and key or value, slot, bytes]
        written = (
            [blocks[p // 4] for p, blocks in zip(positions, own, strict=False)],
            slice(None),
            [p % 4 for p in positions],
        )
        slots[written] = 0xFF
        before = slots.clone()
        rows = [Row(0, p, TOKENS[p : p + 1], blocks) for p, blocks in zip(positions, own, strict=False)]
        assert_close(runner.logits(plan(*rows)), expected[positions], "float32")
        slots[written] = 0xFF
        assert torch.equal(slots, before)
    assert gpu is None or gpu.num_replays == 5


def test_draft_tokens_are_rows_of_one_sequence_in_one_graph(gpu, attention, llama):
    runner = load(llama, attention=attention)
    logits(runner, TOKENS[:2], (1,))
    found = runner.logits(plan(Row(0, 2, TOKENS[2:3], (1,)), Row(0, 3, TOKENS[3:4], (1,))))
    assert_close(found, oracle(llama, TOKENS[:4])[2:], "float16")


def test_steps_planned_ahead_generate_the_oracles_tokens(gpu, llama):
    runner = load(llama, dtype="float32", max_batch=3, kv={"block_size": 4})
    assert runner.info.depth == 2
    first, second, (a, b, c) = TOKENS[:3], TOKENS[10:15], tables(runner, 12, 12, 12)

    def carry(start, blocks, row):
        return Row(0, start, (0,), blocks, GREEDY, carried_from=row)

    plans = [  # rows change places, and sit behind rows that sample nothing, in graphs and outside them
        plan(Row(0, 0, TOKENS[:2], c), Row(0, 0, first, a, GREEDY)),
        plan(carry(3, a, 1), Row(0, 2, TOKENS[2:4], c), Row(0, 0, second, b, GREEDY)),
        plan(carry(5, b, 2), carry(4, a, 0)),
        plan(carry(5, a, 1), carry(6, b, 0)),
    ]
    runner.launch(plans[0])
    sampled = {a: [], b: [], c: []}
    for index, running in enumerate(plans):
        for ahead in plans[index + 1 : index + 2]:
            runner.launch(ahead)
        for row, result in zip(running.rows, runner.collect(), strict=True):
            sampled[row.blocks].append(result.token_id)
    assert sampled[c] == [None, None]
    for tokens, output in ((first, sampled[a]), (second, sampled[b])):
        assert oracle(llama, (*tokens, *output))[len(tokens) - 1 : -1].argmax(dim=1).tolist() == output
    assert gpu is None or gpu.waited == [0, "device", 1, 2, 3, 4], "after the trial step, each waits for its own"


@pytest.mark.gpu
def test_launching_never_waits_for_the_gpu(real_gpu, llama):
    runner, sample = load(llama), SampleRequest(Sampling(temperature=1.0, top_p=0.9, num_logprobs=2), 0)
    steps = [plan(Row(0, 0, (1, 2), (0,)), Row(0, 0, (1, 2), (1,), sample)), plan(Row(0, 2, (0,), (1,), sample, 1))]
    try:
        for mode in ("default", "error"):  # the first round loads the kernels
            for step in steps:
                torch.cuda.set_sync_debug_mode(mode)
                runner.launch(step)
            torch.cuda.set_sync_debug_mode("default")
            assert all(runner.collect()[-1].token_id is not None for _ in steps)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_drivers_probes_leave_nothing_that_matters(gpu, llama):
    runner = load(llama, chunk_tokens=4, kv={"memory": "8KiB", "block_size": 8})
    assert len(list(probe(runner, 8, OwnCores()))) == 5
    assert_close(logits(runner, TOKENS[:5], (0,)), oracle(llama, TOKENS[:5]), "float16")
    keys, values = runner.lookup(1, [0], 5)
    assert keys.shape == values.shape == (5, 2, 16) and torch.equal(
        keys[:, 0, 0], runner.pool.view(torch.half)[0, 512:672:32]
    )


class Ranks:
    """A group of threads whose sums a graph can record."""

    size = 2

    def __init__(self, machine, rank, barrier, parts):
        self.machine, self.rank, self.barrier, self.parts = machine, rank, barrier, parts

    def all_gather(self, tensor):
        self.parts[self.rank] = tensor.clone()
        self.barrier.wait()
        gathered = torch.cat(self.parts, dim=-1)
        self.barrier.wait()
        return gathered

    def all_reduce(self, tensor):
        self.machine.launch("all_reduce", lambda: tensor.copy_(sum(self.all_gather(tensor).chunk(2, dim=-1))))


def test_two_ranks_capture_their_sums_overlap_their_steps_and_match_the_oracle(machine, llama):
    barrier, parts = threading.Barrier(2, timeout=60), [None, None]

    def run(rank):
        runner = load(llama, dtype="float32", max_batch=1, group=Ranks(machine, rank, barrier, parts))
        sample = SampleRequest(Sampling(num_logprobs=0), 0)
        assert runner.info.depth == 2
        runner.launch(plan(Row(0, 0, TOKENS[:3], (1,), sample)))
        runner.launch(plan(Row(0, 3, (0,), (1,), sample, carried_from=0)))
        return runner.collect()[0], runner.collect()[0]

    with ThreadPoolExecutor(2) as threads:
        (first, leader), (_, follower) = threads.map(run, range(2))
    best = oracle(llama, (*TOKENS[:3], first.token_id))[-1].log_softmax(dim=0).max(dim=0)
    assert (leader.token_id, follower.token_id, machine.num_replays) == (best.indices, None, 2)
    assert leader.logprobs.chosen == pytest.approx(best.values.item(), abs=1e-3)
