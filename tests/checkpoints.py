"""Tiny random checkpoints in the hub's format, written without a download and without importing transformers."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")  # ids 0 to 2; the 256 bytes follow
EOS_ID = 2
VOCAB_SIZE = 272
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_MERGES = ["t h", "th e", "Ġ the", "i n", "e r", "a n", "o n", "r e", "a t", "e n", "o r", "Ġ a", "e s"]
_ARCHITECTURES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
ABSENT = object()  # as an override, leaves the key out of config.json


def tiny_checkpoint(folder, family="llama", *, seed=0, **config_overrides) -> Path:
    """Two layers in bfloat16, with weights large enough that attention is sharp and wrong KV changes the tokens."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "model_type": family,
        "architectures": [f"{_ARCHITECTURES[family]}ForCausalLM"],
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 112,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": EOS_ID,
        "dtype": "bfloat16",
    } | config_overrides
    config = {key: value for key, value in config.items() if value is not ABSENT}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": config.get("eos_token_id")}))
    save_file(random_weights(config, seed), folder / "model.safetensors", metadata={"format": "pt"})
    write_tokenizer(folder)
    return folder


def random_weights(config, seed=0):
    generator = torch.Generator().manual_seed(seed)
    family, hidden, mlp = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    weights = {}

    def add(name, *shape, mean=0.0, std):
        weights[name] = (mean + std * torch.randn(shape, generator=generator)).bfloat16()

    def linear(name, outputs, inputs, biased=False, gain=1.0):
        add(f"{name}.weight", outputs, inputs, std=gain * inputs**-0.5)
        if biased:
            add(f"{name}.bias", outputs, std=0.5)

    def norm(name, size):
        add(f"{name}.weight", size, mean=1.0, std=0.2)

    linear("model.embed_tokens", config["vocab_size"], hidden, gain=3.0)
    attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm", hidden)
        norm(f"{layer}.post_attention_layernorm", hidden)
        for name, size in (("q", queries), ("k", keys), ("v", keys)):
            linear(f"{layer}.self_attn.{name}_proj", size, hidden, attention_bias or family == "qwen2", gain=1.5)
        linear(f"{layer}.self_attn.o_proj", hidden, queries, attention_bias)
        if family == "qwen3":
            norm(f"{layer}.self_attn.q_norm", head_dim)
            norm(f"{layer}.self_attn.k_norm", head_dim)
        linear(f"{layer}.mlp.gate_proj", mlp, hidden, mlp_bias)
        linear(f"{layer}.mlp.up_proj", mlp, hidden, mlp_bias)
        linear(f"{layer}.mlp.down_proj", hidden, mlp, mlp_bias)
    norm("model.norm", hidden)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], hidden, gain=3.0)
    return weights


def write_tokenizer(folder):
    merges = [tuple(merge.split()) for merge in _MERGES]
    pieces = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    assert len(pieces) == VOCAB_SIZE
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": SPECIAL_TOKENS[1],
        "eos_token": SPECIAL_TOKENS[EOS_ID],
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
