"""Opening and loading a checkpoint: equivalent forms agree, and what cannot run is refused by name."""

import json
import pickle
import subprocess
import sys

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file

from kvbaton.engine.errors import StartError
from kvbaton.engine.model.checkpoint import open_checkpoint
from tests.checkpoints import tiny_checkpoint
from tests.engine.harness import NATIVE, assert_matches, load, logits, opened, oracle, prompt, shard

TOKENS = prompt(24)


def edit_weights(folder, change):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def assert_loads_right(folder):
    expected = oracle(folder, TOKENS)
    for path in [None, *NATIVE[:1]]:
        assert_matches(logits(load(folder, path), TOKENS), expected, path)


@pytest.mark.parametrize("stored", ["embedding", "head", "both equal", "both different"])
def test_tied_embeddings(tmp_path, stored):
    def change(weights):
        table = weights["model.embed_tokens.weight"]
        if stored != "embedding":
            weights["lm_head.weight"] = table.flip(0) if stored == "both different" else table.clone()
        if stored == "head":
            del weights["model.embed_tokens.weight"]

    edit_weights(tiny_checkpoint(tmp_path, tie_word_embeddings=True), change)
    assert_loads_right(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop("lm_head.weight"), "lack lm_head.weight"),
        (lambda weights: weights.pop("model.layers.1.mlp.up_proj.weight"), "lack model.layers.1.mlp.up_proj.weight"),
        (
            lambda weights: weights.update({"model.norm.weight": torch.ones(63)}),
            r"model.norm.weight .*\(63,\).*\(64,\)",
        ),
        (lambda weights: weights.update({"model.norm.weight": torch.ones(64, dtype=torch.int8)}), "int8.*quantized"),
    ],
)
def test_bad_weights(tmp_path, change, message):
    edit_weights(tiny_checkpoint(tmp_path), change)
    with pytest.raises(StartError, match=message):
        load(tmp_path, None)


def test_truncated_weights(tmp_path):
    file = tiny_checkpoint(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(StartError, match=r"model\.safetensors cannot be read"):
        load(tmp_path, None)


def test_equivalent_rope_configs(tmp_path):
    yarn = {"factor": 4.0, "original_max_position_embeddings": 2048}
    forms = [
        {"rope_theta": 1e6},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", **yarn}},
        {"rope_theta": 1e6, "rope_scaling": {"rope_type": "yarn", **yarn}},
    ]
    folders = [tiny_checkpoint(tmp_path / str(index), "qwen2", **form) for index, form in enumerate(forms)]
    specs = [opened(folder).spec for folder in folders]
    assert specs[0] == specs[1] != specs[2] == specs[3]
    assert (specs[0].max_positions, specs[2].max_positions) == (2048, 8192)
    for folder in folders[::2]:
        assert_loads_right(folder)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_type": "gpt2"}, "model type 'gpt2'.*llama"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope type 'dynamic'"),
        ({"rope_scaling": {"type": "unheard-of"}}, "unheard-of"),
        ({"partial_rotary_factor": 0.5}, "partial rotary"),
        ({"hidden_act": "relu2"}, "activation 'relu2'"),
        ({"quantization_config": {"quant_method": "hqq"}}, r"quantized weights \(hqq\)"),
        ({"num_key_value_heads": 3}, "4 heads over 3 KV heads"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
    ],
)
def test_refused_by_name(tmp_path, overrides, message):
    with pytest.raises(StartError, match=message):
        open_checkpoint(str(tiny_checkpoint(tmp_path, **overrides)))


def test_shards_follow_the_index(tmp_path):
    shard(tiny_checkpoint(tmp_path))
    save_file({"model.norm.weight": torch.zeros(64)}, tmp_path / "stray.safetensors")
    assert_loads_right(tmp_path)
    (tmp_path / "model-2.safetensors").unlink()
    with pytest.raises(StartError, match=r"has no model-2\.safetensors"):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_missing_file_is_named(tmp_path, file):
    (tiny_checkpoint(tmp_path) / file).unlink()
    with pytest.raises(StartError, match=file):
        open_checkpoint(str(tmp_path))


def test_a_folder_has_no_revisions(llama):
    with pytest.raises(StartError, match="is a folder"):
        open_checkpoint(str(llama), "main")


def test_eos_ids_and_sampling_defaults(tmp_path):
    generation = {"eos_token_id": [7, 9], "temperature": 0.6, "top_k": None, "max_length": 5}
    (tiny_checkpoint(tmp_path, eos_token_id=5) / "generation_config.json").write_text(json.dumps(generation))
    assert opened(tmp_path).eos_ids == {2, 5, 7, 9}
    assert opened(tmp_path).sampling_defaults == {"temperature": 0.6}


def test_a_worker_loads_without_transformers(llama):
    script = """
import pickle, sys
checkpoint = pickle.load(sys.stdin.buffer)
from kvbaton.engine.placement import Placement
assert "torch" not in sys.modules
import torch
from kvbaton.engine.config import Config
from kvbaton.engine.runtime.load import load_runner, vector_paths
placement = Placement("cpu", 1, 0.5, [*vector_paths(), None][0])
config = Config(model="unused", kv={"block_size": 16, "memory": "1MiB"})
runner = load_runner(checkpoint, config, placement, lambda size: torch.zeros(size, dtype=torch.uint8))
assert "transformers" not in sys.modules
print(runner.info.fingerprint.hex())
"""
    worker = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(opened(llama)), capture_output=True)
    assert worker.stdout.decode().strip() == load(llama, [*NATIVE, None][0]).info.fingerprint.hex(), worker.stderr


@pytest.mark.parametrize(
    ("family", "architecture"),
    [("llama", "FSDPLlamaForCausalLM"), ("llama", "LLaMAForCausalLM"), ("mistral", "LlamaForCausalLM")],
)
def test_other_spellings_of_the_architecture(tmp_path, family, architecture):
    assert_loads_right(tiny_checkpoint(tmp_path, family, architectures=[architecture]))


@pytest.mark.parametrize(
    "settings",
    [
        {"architectures": ["BitnetForCausalLM"]},
        {"architectures": ["OwnLlamaForCausalLM"], "auto_map": {"AutoModelForCausalLM": "own.OwnLlamaForCausalLM"}},
    ],
)
def test_an_architecture_that_may_compute_otherwise_is_refused(tmp_path, settings):
    with pytest.raises(StartError, match=settings["architectures"][0]):
        open_checkpoint(str(tiny_checkpoint(tmp_path, **settings)))


def test_a_tokenizer_that_is_only_a_sentencepiece_model(tmp_path):
    folder = tiny_checkpoint(tmp_path)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    text = "the river runs to the sea"
    with (folder / "tokenizer.model").open("wb") as file:
        options = {"model_type": "bpe", "vocab_size": 30, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([text]), model_writer=file, **options)
    expected = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model")).encode(text)
    _, tokenizer = open_checkpoint(str(folder))
    assert tokenizer.encode(text, add_special_tokens=False) == expected
