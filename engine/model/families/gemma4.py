"""Gemma 4: Gemma 3's layers with wider heads in the full ones, and perhaps shared KV, experts or own inputs."""

import math
from dataclasses import replace
from typing import Any

from ..spec import ExpertsSpec, LayerSpec, MlpSpec, ModelSpec
from .modules import ATTENTION_PROJECTIONS
from .settings import read_attention, read_gate, read_model, read_windows
from .stored import Stored, stacked_experts
from .unsupported import UnsupportedError


def read_spec(config: Any) -> ModelSpec:
    if config.use_bidirectional_attention == "all":
        raise UnsupportedError("use_bidirectional_attention", "causal attention")
    input_width = config.hidden_size_per_layer_input
    if input_width and config.vocab_size_per_layer_input != config.vocab_size:
        raise UnsupportedError("a vocab_size_per_layer_input of its own", "one equal to vocab_size")
    gate = read_gate(config.hidden_activation)
    own_input = MlpSpec(input_width, gate) if input_width else None
    experts = None
    stored = {}
    if config.enable_moe_block:
        expert = MlpSpec(config.moe_intermediate_size, gate)
        experts = ExpertsSpec(expert, config.num_experts, config.top_k_experts, expert_scales=True, own_norms=True)
        stored = stacked_experts("experts", experts) | {"router": Stored("router.proj.weight")}

    layers = []
    ignored = []
    for index, window in enumerate(read_windows(config)):
        source = _kv_source(config, index)
        attention = replace(
            read_attention(config.per_layer_config[index], qk_norm=True, layer_type=config.layer_types[index]),
            window=window,
            score_scale=1.0,
            value_norm=True,
            values_from_keys=config.attention_k_eq_v and window is None,
            reads_kv_of=source,
        )
        is_wide = config.use_double_wide_mlp and source is not None
        mlp = MlpSpec(config.intermediate_size * (2 if is_wide else 1), gate)
        layers.append(LayerSpec(attention, mlp, experts, output_norms=True, own_input=own_input, output_scale=True))
        if source is not None:
            ignored.append(rf"model\.(language_model\.)?layers\.{index}\.self_attn\.[kv]_(proj|norm)\.")
    return replace(
        read_model(config, layers, ATTENTION_PROJECTIONS if config.attention_bias else (), stored, ignored),
        embedding_scale=math.sqrt(config.hidden_size),
        logit_cap=config.final_logit_softcapping,
    )


def _kv_source(config: Any, index: int) -> int | None:
    """The last layers read the KV of the latest layer of their type that has its own."""
    num_unshared = config.num_hidden_layers - config.num_kv_shared_layers
    if index < num_unshared:
        return None
    alike = [other for other in range(num_unshared) if config.layer_types[other] == config.layer_types[index]]
    if not alike:
        raise ValueError(f"layer {index} shares KV, but no {config.layer_types[index]} layer has any of its own")
    return alike[-1]
