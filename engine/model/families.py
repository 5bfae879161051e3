"""What sets the supported families apart. Each record reads a transformers config as that family's own code does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_QKV = ("q_proj", "k_proj", "v_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Family:
    architecture: str
    biased: Callable[[Any], tuple[str, ...]]
    layer_types: Callable[[Any], list[str]]
    qk_norm: bool = False


def _attention_biases(config: Any) -> tuple[str, ...]:
    return (*_QKV, "o_proj") if config.attention_bias else ()


FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        biased=lambda config: _attention_biases(config) + (_MLP if config.mlp_bias else ()),
        layer_types=lambda config: ["full_attention"] * config.num_hidden_layers,
    ),
    "mistral": Family(
        "MistralForCausalLM",
        biased=lambda config: (),
        layer_types=lambda config: ["sliding_attention"] * config.num_hidden_layers,
    ),
    "qwen2": Family("Qwen2ForCausalLM", biased=lambda config: _QKV, layer_types=lambda config: config.layer_types),
    "qwen3": Family(
        "Qwen3ForCausalLM", biased=_attention_biases, layer_types=lambda config: config.layer_types, qk_norm=True
    ),
}
