"""A start that finds a wrong kernel or graph says so, and gives the right answer by the next best means."""

import pytest
import torch

from kvbaton.engine.backends.cuda import delta_net, kernels, paged
from kvbaton.engine.errors import StartError
from kvbaton.engine.model import calibration
from tests.engine.harness import logits, oracle, prompt, tables

from . import standins
from .harness import assert_close, load

pytestmark = pytest.mark.usefixtures("proving")
TOKENS = prompt(4)


def assert_right(runner, model):
    (blocks,) = tables(runner, len(TOKENS))
    found = [logits(runner, TOKENS[:3], blocks), logits(runner, TOKENS, blocks, start=3)]
    assert_close(torch.cat(found), oracle(model, TOKENS), "float16")


def spoil(monkeypatch, owner, name, change):
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: change(right(*args, **options), *args))


@pytest.mark.parametrize(
    ("family", "kv"),
    [
        *((family, {}) for family in ("gpt_oss", "gemma4_text", "qwen3_5_text", "deepseek_v3")),
        ("llama", {"dtype": "int2"}),
    ],
)
def test_right_kernels_pass(saved, gpu, monkeypatch, family, kv):
    monkeypatch.setattr(calibration, "_MAX_TOKENS", 12)
    info = load(saved(family), max_batch=1, kv=kv).info
    assert (info.backend, info.notices) == ("cuda (triton)", ())


@pytest.mark.parametrize(
    ("module", "name", "change", "operation"),
    [
        (kernels, "rms_norm", lambda out, *_: out * 1.1, "norm by 10%"),
        (kernels, "gate", lambda out, *_: out.fill_(torch.nan), "gated_linear by inf"),
        (kernels, "rotate_and_append", lambda out, *args: (args[4].neg_(), out)[1], "rotate_and_append"),
        (paged, "attend", lambda out, *_: -out if len(out) == 1 else out, "attend"),
    ],
    ids=["a factor", "NaN", "the values stored", "decode alone"],
)
def test_a_wrong_kernel_gives_way_to_the_reference(machine, llama, monkeypatch, module, name, change, operation):
    spoil(monkeypatch, module, name, change)
    runner = load(llama, attention="auto")
    (notice,) = runner.info.notices
    assert runner.info.backend == "reference" and f"disagrees with the reference on this GPU, in {operation}" in notice
    assert_right(runner, llama)


def test_a_wrong_state_is_caught(machine, saved, monkeypatch):
    spoil(monkeypatch, delta_net, "recur", lambda out, *args: (args[3].zero_(), out)[1])
    with pytest.raises(StartError, match=r"attention is triton, but .* in recur"):
        load(saved("qwen3_5_text"))


@pytest.mark.parametrize("name", ["flash-attn", "flash-attn-4"])
def test_a_wrong_flash_attention_gives_way_to_triton(machine, llama, monkeypatch, tmp_path, name):
    machine.install(name, tmp_path)
    spoil(monkeypatch, standins, "dense_attention", lambda out, *_: out.roll(1, 1))
    runner = load(llama, attention="auto", max_batch=1)
    (notice,) = runner.info.notices
    assert (runner.info.backend, runner.info.block_size) == ("cuda (triton)", 32) and f"not using {name}" in notice
    assert_right(runner, llama)


def test_a_wrong_replay_turns_graphs_off(machine, llama, monkeypatch):
    monkeypatch.setattr(standins.Graph, "replay", lambda graph: None)
    runner = load(llama, max_batch=1)
    (notice,) = runner.info.notices
    assert "CUDA graphs are off" in notice
    assert_right(runner, llama)
