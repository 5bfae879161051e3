"""Quantized weights through the Triton kernel."""

import pytest
import torch

from kvbaton.engine.backends.base import Weight
from kvbaton.engine.backends.coded import stacked
from kvbaton.engine.backends.cuda import device, grouped
from kvbaton.engine.model.formats import Format
from tests.coded import ARRANGEMENTS, random_coded
from tests.engine import harness
from tests.engine.harness import logits, prompt, tables

from .harness import assert_close, load


@pytest.mark.parametrize("format", Format)
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_products(gpu, format, arrangement):
    coded, weights = random_coded(format, ARRANGEMENTS[arrangement])
    x = torch.randn(3, weights.shape[1], generator=torch.Generator().manual_seed(0)).half()
    found = grouped.linear(x.to(device.DEVICE), Weight(coded).to(device.DEVICE), None)
    assert_close(found, x.float() @ weights.T, "float16")


@pytest.mark.parametrize("format", [Format.INT4, Format.FP8])
def test_many_rows(gpu, format):
    coded, weights = random_coded(format, ARRANGEMENTS["a short last group"])
    x = torch.randn(70, weights.shape[1], generator=torch.Generator().manual_seed(0)).half()
    found = grouped.linear(x.to(device.DEVICE), Weight(coded).to(device.DEVICE), None)
    rounds_to_fp8 = format is Format.FP8 and device.multiplies_fp8()
    assert_close(found, x.float() @ weights.T, "float16", factor=6 if rounds_to_fp8 else 1)


def test_each_expert_has_its_own_order_of_inputs(gpu):
    made = [random_coded(Format.INT4, ARRANGEMENTS["shuffled"].roll(seed), seed=seed) for seed in range(3)]
    experts = torch.tensor([2, 0, 2, 1])
    x = torch.randn(4, 128, generator=torch.Generator().manual_seed(0))
    expected = torch.einsum("ti,toi->to", x, torch.stack([weights for _, weights in made])[experts])
    matrix = Weight(stacked([coded for coded, _ in made], torch.float32)).to(device.DEVICE)
    found = grouped.linear(x.to(device.DEVICE), matrix, grouped.group(experts.to(device.DEVICE), 3))
    assert_close(found, expected, "float32")


def test_a_model_with_experts_in_chunks_and_from_a_graph(saved, gpu):
    folder, tokens = saved("granitemoe"), prompt(4)
    runner = load(folder, dtype="float32", max_batch=1, quantization="int4")
    (blocks,) = tables(runner, len(tokens))
    found = [logits(runner, tokens[:3], blocks), logits(runner, tokens, blocks, start=3)]
    assert_close(torch.cat(found), logits(harness.load(folder, None, quantization="int4"), tokens), "float32")
