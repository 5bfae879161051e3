"""Adapters through the GPU path, in a chunk and then from a graph, with PEFT as the oracle."""

import pytest
import torch
from msgspec.structs import replace

from kvbaton.engine.model.adapters.opening import open_adapters
from kvbaton.engine.model.adapters.weights import read_adapter
from kvbaton.engine.step import StepPlan
from tests.adapters import peft_adapter
from tests.engine.harness import opened, prompt, row, tables

from .harness import assert_close, load

TOKENS = prompt(10)  # the interpreter is slow, but transformers needs this many to take Phi's long rope


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_two_adapters_in_one_batch(saved, gpu, family, tmp_path):
    model = saved(family)
    table = opened(model).spec.tensors
    expected = [
        peft_adapter(tmp_path / "all", model, TOKENS),
        peft_adapter(tmp_path / "some", model, TOKENS, seed=1, r=19, target_modules=["o_proj", "down_proj"]),
    ]
    adapters = open_adapters({name: str(tmp_path / name) for name in ("all", "some")}, table).values()
    runner = load(model, dtype="float32", chunk_tokens=18)
    runner.set_adapters({adapter.digest: read_adapter(adapter, table) for adapter in adapters})
    sequences = list(zip(adapters, tables(runner, len(TOKENS), len(TOKENS)), strict=True))

    def logits(start, end):
        rows = [replace(row(TOKENS, blocks, start, end), adapter=adapter.digest) for adapter, blocks in sequences]
        return runner.logits(StepPlan(tuple(rows))).unflatten(0, (2, -1))

    assert_close(torch.cat([logits(0, 9), logits(9, 10)], dim=1), torch.stack(expected), "float32")
    assert gpu is None or gpu.num_replays == 1
