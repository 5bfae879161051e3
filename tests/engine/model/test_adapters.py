"""Opening an adapter's files, and reading a rank's share of them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvbaton.engine.errors import StartError
from kvbaton.engine.model.adapters.opening import open_adapters
from kvbaton.engine.model.adapters.stored import digest_of
from kvbaton.engine.model.adapters.weights import read_adapter
from kvbaton.engine.model.factors import Factors
from kvbaton.engine.model.tensors import Module
from tests.adapters import peft_adapter, random_adapter
from tests.engine.harness import opened

from .test_hub import COMMIT, MODEL, hub  # noqa: F401

WEIGHTS = "adapter_model.safetensors"
LAYER = "base_model.model.model.layers.0"
QUERY_A, QUERY_B = (f"{LAYER}.self_attn.q_proj.lora_{factor}.weight" for factor in "AB")


@pytest.fixture
def table(llama):
    return opened(llama).spec.tensors


@pytest.fixture
def folder(tmp_path, table):
    return random_adapter(tmp_path / "adapter", table)


def open_one(source, table):
    return open_adapters({"mine": str(source)}, table)["mine"]


def change_settings(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_tensors(folder, changes):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / WEIGHTS)


def test_the_digest_follows_the_content_and_not_the_place(folder, table, tmp_path):
    first = open_one(folder, table).digest
    copy = shutil.copytree(folder, tmp_path / "copy")
    change_settings(copy, lora_dropout=0.1, base_model_name_or_path="elsewhere", a_later_variant=None)
    assert open_one(copy, table).digest == first

    change_settings(copy, lora_alpha=5)
    change_tensors(folder, {QUERY_B: torch.ones(64, 4)})
    assert len({first, open_one(copy, table).digest, open_one(folder, table).digest}) == 3


def test_the_digest_that_caches_and_jobs_store_never_changes():
    factors = {"model.layers.0.mlp.up_proj": Factors(torch.ones(1, 2), torch.arange(3.0)[:, None])}
    assert (
        digest_of(factors, dict.fromkeys(factors, 2.0))
        == "f1e65da18aa969276985037a5f404b2e5f64c20142ab4b173fe8f65c779eaae4"
    )


@pytest.mark.parametrize(
    "changes",
    [{QUERY_B: torch.ones(64, 4)}, {QUERY_A: None, QUERY_B: None}, {"stray": torch.ones(1)}],
    ids=["other values", "fewer modules", "another tensor"],
)
def test_a_file_that_has_changed_is_not_read_under_the_old_digest(folder, table, changes):
    adapter = open_one(folder, table)
    change_tensors(folder, changes)
    with pytest.raises(StartError, match="has changed since the cluster opened it"):
        read_adapter(adapter, table)


def test_what_has_been_read_is_apart_from_the_files(folder, table):
    adapter = open_one(folder, table)
    expected = load_file(folder / WEIGHTS)[QUERY_A].clone()
    change_settings(folder, lora_alpha=400)
    weights = read_adapter(adapter, table)
    expected_b = load_file(folder / WEIGHTS)[QUERY_B].clone()
    with (folder / WEIGHTS).open("r+b") as file:
        file.write(bytes((folder / WEIGHTS).stat().st_size))
    a, b = weights[Module(0, "q_proj")]
    assert torch.equal(a, expected) and torch.equal(b, expected_b)


def test_a_hub_adapter_is_pinned_to_its_commit(hub, folder, table):  # noqa: F811
    hub.folder = folder
    adapter = open_one(MODEL, table)
    assert (adapter.revision, adapter.folder, adapter.digest) == (COMMIT, None, open_one(folder, table).digest)
    hub.requests.clear()
    assert len(read_adapter(adapter, table)) == 2 * 7
    assert not hub.requests
    with pytest.raises(StartError, match="'mine' cannot be used: team/absent is neither a folder nor a hub model"):
        open_one("team/absent", table)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, r"use_dora \(DoRA\)"),
        ({"bias": "all"}, "bias 'all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"alora_invocation_tokens": [3], "task_type": "CAUSAL_LM"}, "aLoRA"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({"init_lora_weights": "olora"}, "init_lora_weights 'olora'"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "the embedding"),
        ({"target_modules": ["q_proj", "lm_head"]}, "the head"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_variants_that_peft_saves_are_refused_by_name(llama, table, tmp_path, settings, message):
    peft_adapter(tmp_path, llama, (1, 2), **settings)
    with pytest.raises(StartError, match=f"the adapter 'mine' has .*{message}"):
        open_one(tmp_path, table)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "the peft_type 'IA3'"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "factors for experts"),
        ({"use_something_new": True}, r"use_something_new \(an unknown setting\)"),
        ({"r": 0}, r"not valid: .*\$\.r"),
        ({"r": 8}, "a rank of 8 imply"),
        ({"lora_alpha": "16"}, r"not valid: .*lora_alpha"),
        ({"lora_alpha": float("nan")}, "lora_alpha is not a finite number"),
        ({"rank_pattern": {"q_proj(": 2}}, "a bad regex"),
        ({"target_modules": ["q_proj", "v_proj"]}, "down_proj, which target_modules.* leaves out"),
        ({"exclude_modules": ["o_proj"]}, "o_proj, which .* leaves out"),
    ],
)
def test_bad_settings_are_named(folder, table, settings, message):
    change_settings(folder, **settings)
    with pytest.raises(StartError, match=message):
        open_one(folder, table)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({QUERY_B: None}, "q_proj.lora_B"),
        ({QUERY_B: torch.ones(60, 4)}, r"q_proj have the shapes \(\(4, 64\), \(60, 4\)\).*another model"),
        ({QUERY_B: torch.ones(64, 4, dtype=torch.int8)}, "in torch.int8"),
        ({QUERY_A: torch.full((4, 64), torch.inf)}, "q_proj are not all finite"),
        ({QUERY_A.replace(".0.", ".2."): torch.ones(4, 64)}, "layers.2.* of this model"),
        ({f"{LAYER}.input_layernorm.lora_A.weight": torch.ones(4, 64)}, "input_layernorm"),
        ({f"{LAYER}.self_attn.q_proj.lora_magnitude_vector": torch.ones(64)}, "DoRA"),
    ],
)
def test_bad_tensors_are_named(folder, table, changes, message):
    change_tensors(folder, changes)
    with pytest.raises(StartError, match=message):
        open_one(folder, table)


@pytest.mark.parametrize(
    ("module", "message"),
    [("mlp.experts.0.up_proj", r"\(experts\)"), ("mlp.gate", r"mlp\.gate\."), ("self_attn.kv_b_proj", "a latent")],
)
def test_matrices_that_cannot_be_adapted_are_refused(saved, tmp_path, module, message):
    table = opened(saved("deepseek_v3")).spec.tensors
    name = f"base_model.model.model.layers.1.{module}.lora_A.weight"
    change_tensors(random_adapter(tmp_path, table), {name: torch.ones(4, 72)})
    with pytest.raises(StartError, match=message):
        open_one(tmp_path, table)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        (WEIGHTS, None, r"pickled adapter_model\.bin is never loaded"),
        (WEIGHTS, b"version https://git-lfs.github.com/spec/v1", "safetensors cannot be read"),
        (WEIGHTS, b"\x02\0\0\0\0\0\0\0{}", "has no factors"),
        ("adapter_config.json", None, r"has no adapter_config\.json"),
        ("adapter_config.json", b'{"r": 4,}', "cannot be read as JSON.*line 1"),
        ("adapter_config.json", b"[]", "not a JSON object"),
    ],
)
def test_bad_files_are_named(folder, table, file, content, message):
    (folder / file).unlink()
    if content is not None:
        (folder / file).write_bytes(content)
    with pytest.raises(StartError, match=message):
        open_one(folder, table)
