"""GLM-4.5 and later: a partial rope, a few dense layers, and then experts beside a shared one."""

from typing import Any

from ..spec import ExpertsSpec, LayerSpec, ModelSpec
from .settings import read_attention, read_mlp, read_model
from .table import QKV_PROJECTIONS


def read_spec(config: Any) -> ModelSpec:
    attention = read_attention(config, qk_norm=config.use_qk_norm, may_be_partial=True)
    experts = ExpertsSpec(
        mlp=read_mlp(config, config.moe_intermediate_size),
        num_experts=config.n_routed_experts,
        num_chosen=config.num_experts_per_tok,
        normalizes=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        sigmoid=True,
        num_groups=config.n_group,
        num_chosen_groups=config.topk_group,
    )
    shared_width = config.moe_intermediate_size * config.n_shared_experts
    dense = LayerSpec(attention, read_mlp(config))
    sparse = LayerSpec(attention, read_mlp(config, shared_width) if shared_width else None, experts)
    num_layers = config.num_hidden_layers
    layers = [dense if index < config.first_k_dense_replace else sparse for index in range(num_layers)]
    # The layers that predict further tokens are stored after the last.
    ignored = [rf"model\.layers\.{num_layers + index}\." for index in range(config.num_mtp_layers)]
    return read_model(config, layers, biased=QKV_PROJECTIONS if config.attention_bias else (), ignored=ignored)
