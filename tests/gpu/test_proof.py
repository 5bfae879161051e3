"""A start that finds a wrong kernel or graph says so, and gives the right answer by the next best means."""

import pytest
import torch

from kvbaton.engine.backends.cuda import delta_net, kernels, paged
from kvbaton.engine.errors import StartError
from kvbaton.engine.model import calibration
from kvbaton.engine.request import Sampling
from kvbaton.engine.sampling import kernels as sampling
from kvbaton.engine.sampling.kernels import Setting
from kvbaton.engine.sampling.proof import card_fault
from tests.engine import harness as on_cpu
from tests.engine.harness import logits, oracle, prompt, tables

from . import standins
from .harness import assert_close, load
from .test_sampling import generate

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


def ignoring(setting, value):
    """Has a kernel of the sampler see this value in place of a setting's."""

    def change(logits, settings, *others):
        settings = settings.clone()
        settings[:, setting] = value
        return logits, settings, *others

    return change


@pytest.mark.parametrize(
    ("name", "change", "wrong"),
    [
        ("pick", ignoring(Setting.TOP_K, 1e9), "top_k"),
        ("pick", ignoring(Setting.TOP_P, 1), "top_p"),
        ("pick", ignoring(Setting.MIN_P, 0), "min_p"),
        ("pick", ignoring(Setting.COUNTS, -1), "repetition_penalty, presence_penalty, frequency_penalty"),
        ("edit", ignoring(Setting.MASK, -1), "masks and biases"),
    ],
    ids=["top_k", "top_p", "min_p", "picks that are not counted", "masks"],
)
def test_the_proof_of_sampling_sees_each_part(machine, monkeypatch, name, change, wrong):
    right = getattr(sampling, name)
    monkeypatch.setattr(sampling, name, lambda *args: right(*change(*args)))
    assert card_fault(300).endswith(f"the host's in {wrong}")


@pytest.mark.parametrize("vocab_size", [20, 128_256])
def test_right_sampling_kernels_pass(gpu, vocab_size):
    assert card_fault(min(vocab_size, 9000) if gpu else vocab_size) is None  # the interpreter is slow


@pytest.mark.parametrize(
    ("change", "said"), [(lambda picks, *_: picks + 1, "in greedy picks"), (lambda *_: 1 / 0, "fail: division by zero")]
)
def test_a_wrong_sampling_kernel_gives_way_to_the_host(machine, proving_sampling, llama, monkeypatch, change, said):
    spoil(monkeypatch, sampling, "pick", change)
    settings = {"dtype": "float32", "max_batch": 1, "kv": {"block_size": 4}}
    runner = load(llama, **settings)
    (notice,) = runner.info.notices
    assert runner.info.backend == "cuda (triton)" and "sampled on the host" in notice and said in notice
    samplings = [Sampling(seed=1, temperature=0.5, top_p=0.9, frequency_penalty=2.0)]
    assert generate(runner, samplings) == generate(on_cpu.load(llama, None, **settings), samplings)
