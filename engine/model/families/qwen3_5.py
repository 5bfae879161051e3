"""Qwen3.5: DeltaNets between layers of gated attention, with an MLP or with experts beside a gated shared one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..spec import SILU, DeltaNetSpec, ExpertsSpec, LayerSpec, MlpSpec, ModelSpec
from .modules import ATTENTION_PROJECTIONS
from .settings import read_attention, read_gate, read_mlp, read_model
from .stored import Stored
from .unsupported import UnsupportedError

Mlps = tuple[MlpSpec, ExpertsSpec | None]


def read_spec(config: Any) -> ModelSpec:
    return read_hybrid(config, [(read_mlp(config), None)] * config.num_hidden_layers)


def read_moe_spec(config: Any) -> ModelSpec:
    return read_hybrid(config, [read_experts(config, normalizes=True)] * config.num_hidden_layers)


def read_experts(config: Any, normalizes: bool) -> Mlps:
    shared = replace(read_mlp(config, config.shared_expert_intermediate_size), output_gate=True)
    expert = read_mlp(config, config.moe_intermediate_size)
    return shared, ExpertsSpec(expert, config.num_experts, config.num_experts_per_tok, normalizes)


def read_delta_net(config: Any) -> DeltaNetSpec:
    num_key_heads, num_value_heads = config.linear_num_key_heads, config.linear_num_value_heads
    if num_value_heads % num_key_heads:
        raise UnsupportedError(f"{num_value_heads} value heads over {num_key_heads} key heads", "equal groups of heads")
    if read_gate(config.hidden_act) != SILU:
        raise UnsupportedError(f"the activation {config.hidden_act!r}", "silu in linear attention")
    dims = (config.linear_key_head_dim, config.linear_value_head_dim)
    return DeltaNetSpec(num_key_heads, num_value_heads, *dims, conv_width=config.linear_conv_kernel_dim)


def read_hybrid(config: Any, mlps: Sequence[Mlps], stored: Mapping[str, Stored] | None = None) -> ModelSpec:
    full = replace(read_attention(config, qk_norm=True, may_be_partial=True), output_gate=True)
    layers = []
    for layer_type, (mlp, experts) in zip(config.layer_types, mlps, strict=True):
        if layer_type not in ("full_attention", "linear_attention"):
            raise UnsupportedError(f"layers of type {layer_type!r}", "full_attention and linear_attention")
        layers.append(LayerSpec(full if layer_type == "full_attention" else read_delta_net(config), mlp, experts))
    if "full_attention" not in config.layer_types:
        raise UnsupportedError("linear attention alone", "at least one layer of full_attention")

    biased = (*ATTENTION_PROJECTIONS, "attention_gate") if config.attention_bias else ()
    model = read_model(config, layers, biased, stored, ignored=[r"mtp\."])
    tensors = replace(model.tensors, renamed=(("model.language_model.", "model."),))
    return replace(model, tensors=tensors, norm_offset=1.0)
