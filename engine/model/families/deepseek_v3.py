"""DeepSeek-V3: latent attention, a few dense layers, and then experts beside a shared one."""

import math
from collections.abc import Collection
from typing import Any

from ..spec import AttentionSpec, ExpertsSpec, LatentSpec, LayerSpec, ModelSpec
from .rope import read_rope
from .settings import read_mlp, read_model
from .unsupported import UnsupportedError


def read_spec(config: Any) -> ModelSpec:
    if config.kv_lora_rank % 2:
        raise UnsupportedError(f"a kv_lora_rank of {config.kv_lora_rank}", "even ones")
    latent = LatentSpec(
        width=config.kv_lora_rank,
        query_rank=config.q_lora_rank,
        plain_dim=config.qk_nope_head_dim,
        output_dim=config.v_head_dim,
        adjacent_pairs=bool(config.rope_interleave),
    )
    attention = AttentionSpec(
        num_heads=config.num_attention_heads,
        num_kv_heads=1,
        head_dim=latent.width + config.qk_rope_head_dim,
        rope=read_rope(config, layer_type=None, may_be_partial=False),
        score_scale=_score_scale(config),
        latent=latent,
    )
    return read_around(attention, config, ("q_a_proj", "kv_a_proj", "o_proj") if config.attention_bias else ())


def _score_scale(config: Any) -> float:
    rope = config.rope_parameters
    sharpening = 1.0
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
        sharpening = 1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])
    return sharpening**2 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim)


def read_around(attention: AttentionSpec, config: Any, biased: Collection[str]) -> ModelSpec:
    """All of the model but its attention, which other families have taken over."""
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
    return read_model(config, layers, biased, ignored=ignored)
