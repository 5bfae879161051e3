"""With `batch_invariant: true`, a token's bits depend on nothing else in the batch."""

import numpy as np
import pytest
import torch

from kvbaton.engine.backends.base import Weight
from kvbaton.engine.backends.batch import Batch
from kvbaton.engine.backends.cuda import device, grouped, paged
from kvbaton.engine.backends.cuda.inputs import stage
from kvbaton.engine.backends.cuda.products import InvariantProducts
from kvbaton.engine.errors import StartError
from kvbaton.engine.model.spec import AttentionSpec, RopeSpec
from kvbaton.engine.step import Row, StepPlan
from tests.engine import harness as on_cpu
from tests.engine.harness import logits, oracle, prompt, tables

from .harness import assert_close, load
from .test_kernels import randn

BLOCK_SIZE, LENGTH = 16, 112
TABLE = tuple(range(LENGTH // BLOCK_SIZE))


@pytest.fixture(autouse=True)
def even_products(monkeypatch):
    """A GPU adds every row of a tile in one order. The BLAS behind the interpreter's `dot` does not."""

    def matmul(left, right, dtype):
        return np.einsum("ik,kj->ij", left.astype(dtype), right.astype(dtype))

    monkeypatch.setattr(np, "matmul", matmul)


def attended(spans, queries, kv, spec, sink_logits=None):
    """Each span is a (start, count) of one sequence."""
    inputs = stage(Batch.of([Row(index, start, (0,) * count, TABLE) for index, (start, count) in enumerate(spans)], 16))
    found = []
    for rows in (inputs.groups[0].singles, inputs.groups[0].chunks):
        if len(rows.lengths):
            own = queries[inputs.positions[rows.tokens]]
            found.append(paged.attend(own, kv[:, 0], kv[:, 1], rows, spec, sink_logits=sink_logits, invariant=True))
    return torch.cat(found)


@pytest.mark.parametrize(("window", "sink_tokens"), [(None, 0), (40, 0), (21, 3)])
def test_attention_in_any_chunking(gpu, monkeypatch, window, sink_tokens):
    """Single tokens have a program for each segment, and chunks have one for all."""
    monkeypatch.setattr(paged, "_SEGMENT_KEYS", 32)
    spec = AttentionSpec(2, 1, 16, RopeSpec(()), window, sink_tokens=sink_tokens)
    queries, kv = 2 * randn(LENGTH, 2, 16, dtype="float32"), randn(len(TABLE), 2, BLOCK_SIZE, 1, 16, dtype="float32")
    sink_logits = randn(2, dtype="float32")
    whole = attended([(0, LENGTH)], queries, kv, spec, sink_logits)
    for spans in ([(111, 1)], [(0, 1), (31, 1), (32, 1), (96, 1), (59, 13)], [(95, 2)]):
        positions = [start + offset for start, count in spans for offset in range(count)]
        assert torch.equal(attended(spans, queries, kv, spec, sink_logits), whole[positions])

    rows = stage(Batch.of([Row(0, 0, (0,) * LENGTH, TABLE)], BLOCK_SIZE)).groups[0].chunks
    assert_close(whole, paged.attend(queries, kv[:, 0], kv[:, 1], rows, spec, sink_logits=sink_logits), "float32")


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "deepseek_v3"])
def test_logits_alone_in_a_batch_and_in_chunks(saved, gpu, family):
    runner = load(saved(family), batch_invariant=True, dtype="float32", max_batch=1, kv={"block_size": 5})
    assert runner.info.backend == "cuda (triton, invariant)"
    tokens = tuple(prompt(4))
    (blocks,) = tables(runner, len(tokens))
    whole = logits(runner, tokens, blocks)
    assert_close(whole, oracle(saved(family), tokens, attention="eager"), "float32")
    assert torch.equal(logits(runner, tokens, blocks, chunk=3), whole)  # the last token comes from a graph
    others = tuple(block for block in range(runner.info.num_blocks) if block not in blocks)
    batch = StepPlan((Row(1, 0, tokens[:1], others), Row(0, 0, tokens, blocks)))
    assert torch.equal(runner.logits(batch), whole[[0, -1]])


def test_no_launch_parameter_that_orders_a_sum_follows_the_batch(machine, monkeypatch):
    """The tile of a product's outputs, and the number of attention's splits, only share out the work."""
    launches = {paged._attend: set(), grouped._multiply: set()}
    for kernel, seen in launches.items():

        def note(*args, grid, seen=seen, OUTPUT_TILE=None, num_choices=None, **options):
            seen.add(frozenset(item for item in options.items() if not isinstance(item[1], torch.Tensor)))

        monkeypatch.setattr(kernel, "run", note)
    monkeypatch.setattr(paged._merge, "run", lambda *args, **options: None)
    queries, kv = torch.empty(LENGTH, 32, 128).half(), torch.empty(len(TABLE), 2, BLOCK_SIZE, 8, 128).half()
    for spans in ([(0, 1)], [(111, 1)] * 200, [(5, 1), (0, 2)], [(0, LENGTH)] * 9):
        x = attended(spans, queries, kv, AttentionSpec(32, 8, 128, RopeSpec(()))).flatten(1)
        InvariantProducts().linear(x, Weight(torch.empty(64, 4096).half()))
    assert [len(seen) for seen in launches.values()] == [1, 1]


def test_ranks_are_added_in_their_order(gpu):
    parts = torch.tensor([[[1.0, 1e8]], [[1e8, -1e8]], [[-1e8, 1.0]]], device=device.DEVICE)

    class Group:
        size = 3

        def all_gather(self, own):
            return torch.cat([own, *parts[1:]], dim=-1)

    assert InvariantProducts().sum_over(Group(), parts[0]).tolist() == [[0.0, 1.0]]


def test_what_cannot_be_invariant_is_refused(machine, llama, tmp_path):
    machine.install("flash-attn", tmp_path)
    with pytest.raises(StartError, match=r"attention is flash-attn, but .* batch_invariant"):
        load(llama, attention="flash-attn", batch_invariant="true")
    with pytest.raises(StartError, match=r"batch_invariant is true, but .* reference backend"):
        on_cpu.load(llama, None, batch_invariant=True)
