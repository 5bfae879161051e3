"""Qwen3-MoE: Qwen3 with experts in place of the MLP, in all layers or some."""

from typing import Any

from ..spec import ExpertsSpec, LayerSpec, ModelSpec
from .modules import ATTENTION_PROJECTIONS
from .settings import read_attention, read_mlp, read_model


def read_spec(config: Any) -> ModelSpec:
    attention = read_attention(config, qk_norm=True)
    experts = ExpertsSpec(
        mlp=read_mlp(config, config.moe_intermediate_size),
        num_experts=config.num_experts,
        num_chosen=config.num_experts_per_tok,
        normalizes=config.norm_topk_prob,
    )
    dense = LayerSpec(attention, read_mlp(config)).with_window(config.sliding_window)
    sparse = LayerSpec(attention, mlp=None, experts=experts).with_window(config.sliding_window)
    layers = [sparse if has_experts(config, index) else dense for index in range(config.num_hidden_layers)]
    return read_model(config, layers, biased=ATTENTION_PROJECTIONS if config.attention_bias else ())


def has_experts(config: Any, index: int) -> bool:
    if config.num_experts == 0 or index in config.mlp_only_layers:
        return False
    return bool((index + 1) % config.decoder_sparse_step == 0)
