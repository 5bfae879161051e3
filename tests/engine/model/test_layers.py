"""Each layer runs by its own spec, and the tensor table divides a model among ranks."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from kvbaton.engine.config import Config
from kvbaton.engine.kv.layout import KvLayout
from kvbaton.engine.model.shard import Shard
from kvbaton.engine.model.spec import RopeSpec
from kvbaton.engine.model.weights import WeightReader
from kvbaton.engine.placement import Placement
from kvbaton.engine.runtime.fingerprint import fingerprint
from kvbaton.engine.runtime.load import load_runner
from tests.checkpoints import tiny_checkpoint
from tests.engine.harness import BACKENDS, assert_matches, logits, opened, poisoned, prompt, unlike_layers

TOKENS = prompt(60)


@pytest.fixture(scope="module")
def unlike(tmp_path_factory):
    return unlike_layers(tmp_path_factory.mktemp("unlike"), TOKENS)


@pytest.mark.parametrize("path", BACKENDS)
@pytest.mark.parametrize("kv_dtype", ["auto", "int8"])
def test_layers_with_their_own_heads_rope_and_width_match_transformers(unlike, path, kv_dtype):
    checkpoint, expected = unlike
    config = Config(model="unused", kv={"dtype": kv_dtype, "block_size": 16, "memory": "1MiB"})
    runner = load_runner(checkpoint, config, Placement("cpu", 2, 0.5, path), poisoned)
    found = logits(runner, TOKENS, chunk=37)
    if kv_dtype == "auto":
        assert_matches(found, expected, path)
    else:  # the errors of int8 and of bfloat16 add up
        assert (found - expected).norm() / expected.norm() < 0.04


def test_a_later_layers_rope_is_in_the_fingerprint(llama):
    def fingerprint_of(spec):
        return fingerprint("weights", KvLayout(Shard.of(spec), "bfloat16", 16), "format", ())

    spec = opened(llama).spec
    first, second = spec.layers
    second = replace(second, attention=replace(second.attention, rope=RopeSpec((1.0,) * 8)))
    assert fingerprint_of(replace(spec, layers=(first, second))) != fingerprint_of(spec)


def test_ranks_hold_whole_heads_and_neighbours_share_a_kv_head(tmp_path):
    checkpoint = opened(tiny_checkpoint(tmp_path, "qwen2", num_attention_heads=8))
    tensors = checkpoint.spec.tensors.layers[1]
    whole = {key: WeightReader(checkpoint, torch.float32).read(tensor) for key, tensor in tensors.items()}
    for rank, kv_head in enumerate([0, 0, 1, 1]):
        assert Shard.of(checkpoint.spec, rank, 4).attentions[1].num_kv_heads == 1
        reader = WeightReader(checkpoint, torch.float32, rank, 4)
        expected = {
            "q_proj.bias": whole["q_proj.bias"].chunk(4)[rank],
            "k_proj.weight": whole["k_proj.weight"].chunk(2)[kv_head],
            "down_proj.weight": whole["down_proj.weight"].chunk(4, dim=1)[rank],
            "input_layernorm.weight": whole["input_layernorm.weight"],
        }
        for key, part in expected.items():
            assert torch.equal(reader.read(tensors[key]), part)
            assert tensors[key].num_elements(rank, 4) == part.numel()


def test_presets_are_sized_without_torch():
    code = "import sys, kvbaton.planner.sizing.sizing; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
