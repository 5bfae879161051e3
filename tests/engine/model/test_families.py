"""Every family against transformers, on the reference backend and each vector path.

tests/gpu/test_families.py does the same for Triton, and tests/cluster/test_families.py checks that tokens never vary.
"""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import pytest
import torch

from kvbaton.engine.errors import StartError
from kvbaton.engine.kv.layout import KvLayout
from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.engine.model.families import registry
from kvbaton.engine.model.shard import Shard
from kvbaton.engine.model.spec import GELU_TANH, DeltaNetSpec
from kvbaton.engine.runtime.fingerprint import fingerprint
from kvbaton.engine.step import StepPlan
from tests.engine.backends.test_tensor_parallel import ThreadGroup
from tests.engine.harness import (
    BACKENDS,
    FLOAT32_PATHS,
    NATIVE,
    assert_beats_bfloat16,
    assert_matches,
    load,
    logits,
    opened,
    oracle,
    prompt,
    row,
    shard,
    tables,
)
from tests.engine.model.test_checkpoint import edit_weights
from tests.families import FAMILIES, saved_checkpoint

TOKENS = prompt(290)  # past the native kernels' first span of keys
UNQUANTIZABLE = ("deepseek_v3", "gemma4", "gemma4_text")
every_family = pytest.mark.parametrize("family", FAMILIES)


@cache
def expected(folder, dtype=torch.float32):
    return oracle(folder, TOKENS, dtype, attention="eager")


def assert_right(found, folder, path):
    """Rounding can turn a close choice between two experts, so outside float32 a few tokens may be further off."""
    wanted = expected(folder)[: len(found)]
    if path == "avx512_bf16":
        assert_beats_bfloat16(found, wanted, expected(folder, torch.bfloat16)[: len(found)])
        return
    if path is not None and opened(folder).spec.chosen_share:
        errors = (found - wanted).norm(dim=-1) / wanted.norm(dim=-1)
        usual = errors <= errors.quantile(0.9)
        found, wanted = found[usual], wanted[usual]
    assert_matches(found, wanted, path)


def test_every_family_is_tested():
    assert FAMILIES.keys() == registry.FAMILIES.keys()


@every_family
@pytest.mark.parametrize("path", BACKENDS)
def test_logits(saved, family, path):
    assert_right(logits(load(saved(family), path), TOKENS, chunk=100), saved(family), path)


@every_family
@pytest.mark.parametrize("path", [None, *NATIVE[:1]])
def test_two_ranks(saved, family, path):
    folder = saved(family)
    opened(folder)
    barrier, shared = threading.Barrier(2), [None] * 2

    def run(rank):
        runner = load(folder, path, group=ThreadGroup(rank, 2, barrier, shared))
        plan = StepPlan((row(TOKENS[:60], *tables(runner, 60)),))
        return runner.launch(plan) if rank else runner.logits(plan)

    with ThreadPoolExecutor(2) as ranks:
        found, _ = ranks.map(run, range(2))
    assert_right(found, folder, path)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in UNQUANTIZABLE])
@pytest.mark.parametrize("path", [None, *FLOAT32_PATHS[:1]])
def test_quantized_kv(saved, family, path):
    found = logits(load(saved(family), path, block_size=32, kv={"dtype": "int8"}), TOKENS[:60], chunk=37)
    wanted = expected(saved(family))[:60]
    assert ((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median() < 0.03


@every_family
@pytest.mark.parametrize("path", NATIVE)
def test_the_same_bits_for_any_chunks_and_threads(saved, family, path):
    whole = logits(load(saved(family), path), TOKENS)
    for chunk, threads in [(1, 2), (13, 3), (257, 5)]:
        assert torch.equal(logits(load(saved(family), path, threads=threads), TOKENS, chunk=chunk), whole)


@pytest.mark.parametrize("path", NATIVE)
def test_an_expert_with_several_bands_of_rows(tmp_path, path):
    folder = saved_checkpoint(tmp_path, "mixtral", intermediate_size=4100, num_local_experts=2, num_experts_per_tok=2)
    runner = load(folder, path, threads=2)
    whole = logits(runner, TOKENS[:150])
    assert_matches(whole, expected(folder)[:150], path)
    assert torch.equal(logits(runner, TOKENS[:150], chunk=9), whole)


@pytest.mark.parametrize("path", BACKENDS)
def test_an_expert_that_no_token_chooses_is_not_read(saved, tmp_path, path):
    def shun_and_spoil(weights):
        for layer in range(2):
            weights[f"model.layers.{layer}.mlp.router.bias"][4] = -100
            weights[f"model.layers.{layer}.mlp.experts.gate_up_proj"][4] = torch.nan

    edit_weights(shutil.copytree(saved("gpt_oss"), tmp_path, dirs_exist_ok=True), shun_and_spoil)
    assert logits(load(tmp_path, path), TOKENS[:50]).isfinite().all()


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        *((family, {"kv": {"dtype": "int8"}}, "kv.dtype is int8") for family in UNQUANTIZABLE),
        ("qwen3_next", {"speculation": {"draft": "ngram"}}, "speculation.draft .* recurrent state"),
        ("qwen3_next", {"kv": {"window": 64}}, "kv.window .* recurrent state"),
        ("qwen3_next", {"block_size": 1}, "kv.block_size is 1.*raise it to 2 or more"),
        ("qwen3_next", {"memory": 8192}, "with two recurrent states"),
    ],
)
def test_an_option_that_a_family_cannot_support(saved, family, settings, message):
    with pytest.raises(StartError, match=message):
        load(saved(family), None, **settings)


@pytest.mark.parametrize("path", BACKENDS)
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}),
        ("deepseek_v3", {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "q_lora_rank": 6 * (11 + 64)}),
        ("gemma4_text", {"global_head_dim": 512, "head_dim": 256, "enable_moe_block": False}),
        ("qwen3_5_text", {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 512}),
    ],
    ids=["plain queries", "a real latent", "real heads", "a real state"],
)
def test_other_shapes(tmp_path, family, overrides, path):
    folder = saved_checkpoint(tmp_path, family, **overrides)
    runner = load(folder, path, block_size=32, memory="64MiB")
    assert_right(logits(runner, TOKENS[:70], chunk=33), folder, path)


def test_experts_may_be_stored_stacked(saved, tmp_path):
    def stack(weights):
        def take(layer, projection):
            return torch.stack([weights.pop(f"{layer}.{expert}.{projection}_proj.weight") for expert in range(19)])

        for layer in {name.partition(".experts.")[0] + ".experts" for name in weights if ".experts." in name}:
            weights[f"{layer}.gate_up_proj"] = torch.cat([take(layer, "gate"), take(layer, "up")], dim=1)
            weights[f"{layer}.down_proj"] = take(layer, "down")

    folder = saved("qwen3_5_moe_text")
    edit_weights(shutil.copytree(folder, tmp_path, dirs_exist_ok=True), stack)
    assert_matches(logits(load(tmp_path, None), TOKENS[:9]), expected(folder)[:9], None)


def test_longrope_takes_the_frequencies_that_suit_max_model_len(saved):
    folder = saved("phi3")
    short, long = load(folder, None, max_model_len=8), load(folder, None, max_model_len=9)
    assert_matches(logits(short, TOKENS[:8]), oracle(folder, TOKENS[:8]), None)
    assert_matches(logits(long, TOKENS[:8]), expected(folder)[:8], None)
    assert short.info.fingerprint != long.info.fingerprint


def test_each_setting_that_changes_kv_changes_the_fingerprint(saved):
    model = opened(saved("glm4_moe")).spec
    dense, sparse = model.layers
    attention, experts = sparse.attention, sparse.experts
    other_experts = {"num_chosen": 1, "normalizes": False, "scale": 2, "sigmoid": False, "num_chosen_groups": 1}
    other_experts |= {"expert_scales": True, "own_norms": True}
    attention_flags = ("sink_logits", "value_norm", "values_from_keys", "output_gate")
    layers = [
        replace(sparse, output_norms=True),
        replace(sparse, branch_scale=0.5),
        replace(sparse, output_scale=True),
        replace(sparse, own_input=sparse.mlp),
        replace(sparse, mlp=replace(sparse.mlp, output_gate=True)),
        replace(sparse, attention=DeltaNetSpec(1, 1, 2, 2, 4)),
        *(replace(sparse, attention=replace(attention, **{flag: True})) for flag in attention_flags),
        replace(sparse, mlp=replace(sparse.mlp, gate=GELU_TANH)),
        replace(sparse, attention=replace(attention, score_scale=1.0)),
        *(replace(sparse, experts=replace(experts, **{name: value})) for name, value in other_experts.items()),
    ]
    models = [model, replace(model, embedding_scale=2.0), replace(model, norm_offset=1.0)]
    models += [replace(model, layers=(dense, layer)) for layer in layers]
    found = {fingerprint("weights", KvLayout(Shard.of(each), "bfloat16", 16), "format", ()) for each in models}
    assert len(found) == len(models)


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize(
    ("family", "name", "is_refused"),
    [
        ("mistral", "model.layers.0.self_attn.q_proj.bias", True),
        ("mistral", "model.layers.2.input_layernorm.weight", True),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.7.w1.weight", True),
        ("mistral", "model.layers.0.self_attn.rotary_emb.inv_freq", False),
        ("glm4_moe", "model.layers.2.eh_proj.weight", False),
    ],
)
def test_a_tensor_that_nothing_reads(saved, tmp_path, family, name, is_refused, is_sharded):
    shutil.copytree(saved(family), tmp_path, dirs_exist_ok=True)
    edit_weights(tmp_path, lambda weights: weights.update({name: torch.ones(8)}))
    if is_sharded:
        shard(tmp_path)
    if is_refused:
        with pytest.raises(StartError, match=f"have {name}, for which a {family} model"):
            load(tmp_path, None)
    else:
        assert_matches(logits(load(tmp_path, None), TOKENS[:9]), expected(saved(family))[:9], None)


@pytest.mark.parametrize("start", ["language_model.model.", "model.language_model."])
def test_either_name_of_a_nested_text_model(saved, tmp_path, start):
    def rename(weights):
        for name in [name for name in weights if "language_model" in name]:
            weights[start + name.partition("language_model.")[2].removeprefix("model.")] = weights.pop(name)

    edit_weights(shutil.copytree(saved("gemma3"), tmp_path, dirs_exist_ok=True), rename)
    assert_matches(logits(load(tmp_path, None), TOKENS[:9]), expected(saved("gemma3"))[:9], None)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "relu"}, "activation 'relu'"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 3}, "linear attention alone"),
        ("gpt_oss", {"quantization_config": {"quant_method": "quark"}}, r"quantized weights \(quark\)"),
        ("mistral3", {"text_config": {"model_type": "ministral3"}}, "text model of type 'ministral3'"),
        ("mixtral", {"num_experts_per_tok": 8}, "chooses 8 of 7 experts"),
        ("glm4_moe", {"n_group": 3}, "20 experts do not make 3 equal groups"),
        ("glm4_moe", {"topk_group": 1}, "chooses 5 of 4 experts"),
        ("granite", {"model_type": "granitemoehybrid"}, "model type 'granitemoehybrid'.*granitemoe, llama"),
    ],
)
def test_refused_by_name(saved, tmp_path, family, settings, message):
    config = shutil.copytree(saved(family), tmp_path, dirs_exist_ok=True) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(StartError, match=message):
        open_checkpoint(str(tmp_path))
