"""Every family through the GPU path, in chunks and then from a graph, with transformers as the oracle."""

import pytest
import torch

from kvbaton.engine.backends.base import Weight
from kvbaton.engine.backends.cuda import device, grouped
from kvbaton.engine.errors import StartError
from kvbaton.engine.model import calibration
from kvbaton.engine.step import Row, StepPlan
from tests.engine.harness import logits, oracle, prompt, tables
from tests.families import FAMILIES, saved_checkpoint

from .harness import assert_close, load

TOKENS = prompt(10)  # the interpreter is slow, but this is past the window of a sliding layer


@pytest.mark.parametrize("family", FAMILIES)
def test_logits(saved, gpu, family):
    runner = load(saved(family), dtype="float32", max_batch=1, kv={"block_size": 5})
    (blocks,) = tables(runner, len(TOKENS))
    found = [logits(runner, TOKENS[:9], blocks), logits(runner, TOKENS, blocks, start=9)]
    assert_close(torch.cat(found), oracle(saved(family), TOKENS, attention="eager"), "float32")
    assert gpu is None or gpu.num_replays == 1


def test_a_score_scale_reaches_each_kind_of_attention(saved, gpu, attention):
    runner = load(saved("granite"), attention=attention, max_batch=1)
    found = [logits(runner, TOKENS[:5], (1,)), logits(runner, TOKENS[:6], (1,), start=5)]
    assert_close(torch.cat(found), oracle(saved("granite"), TOKENS[:6]), "float16")


def test_sink_logits_count_once_when_keys_are_split(tmp_path, gpu):
    folder = saved_checkpoint(tmp_path, "gpt_oss", num_hidden_layers=1, layer_types=["full_attention"])
    runner = load(folder, dtype="float32", max_batch=1, kv={"block_size": 256})
    assert_close(logits(runner, TOKENS[:3], (1,), chunk=1), oracle(folder, TOKENS[:3], attention="eager"), "float32")


def test_flash_attention_is_refused_for_sink_logits(saved, machine, tmp_path):
    machine.install("flash-attn", tmp_path)
    with pytest.raises(StartError, match="sink logits"):
        load(saved("gpt_oss"), attention="flash-attn")


@pytest.mark.parametrize("family", ["phi3", "gemma3"], ids=["a scaled partial rope", "groups of layers"])
def test_quantized_kv(saved, gpu, monkeypatch, family):
    monkeypatch.setattr(calibration, "_MAX_TOKENS", 12 if gpu else 320)  # the interpreter is slow
    runner = load(saved(family), dtype="float32", max_batch=1, kv={"dtype": "int8"})
    assert_close(logits(runner, TOKENS), oracle(saved(family), TOKENS), "bfloat16")


@pytest.mark.parametrize("counts", [(0, 17, 0, 1, 16), (130, 0, 65)], ids=["small tiles", "large tiles"])
def test_experts_with_any_number_of_rows(gpu, counts):
    generator = torch.Generator().manual_seed(0)
    experts = torch.repeat_interleave(torch.tensor(counts))[torch.randperm(sum(counts), generator=generator)]
    shapes = [(sum(counts), 70), (len(counts), 131, 70), (len(counts), 131)]
    x, data, bias = (torch.randn(shape, generator=generator).half() for shape in shapes)
    expected = torch.einsum("ti,toi->to", x.float(), data[experts].float()) + bias[experts]
    groups = grouped.group(experts.to(device.DEVICE), len(counts))
    found = grouped.linear(x.to(device.DEVICE), Weight(data, bias).to(device.DEVICE), groups)
    assert_close(found, expected, "float16")


def test_a_graphs_padding_leaves_other_states_alone(saved, gpu):
    runner = load(saved("qwen3_5_text"), dtype="float32", max_batch=4, kv={"block_size": 5})
    length = runner.info.num_state_blocks + 1
    blocks = [tuple(range(first, first + length)) for first in range(0, 3 * length, length)]  # block 0 among them
    for position in range(3):
        found = runner.logits(StepPlan(tuple(Row(0, position, (TOKENS[position],), table) for table in blocks)))
    assert_close(found, oracle(saved("qwen3_5_text"), TOKENS[:3])[[-1] * 3], "float32")
