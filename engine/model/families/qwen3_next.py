"""Qwen3-Next: Qwen3.5's layers, but a DeltaNet's projections are stored by key head, and any layer may be dense."""

from typing import Any

from ..spec import ModelSpec
from .modules import DELTA_NET_PROJECTIONS
from .qwen3_5 import read_delta_net, read_experts, read_hybrid
from .qwen3_moe import has_experts
from .settings import read_mlp
from .stored import fused


def read_spec(config: Any) -> ModelSpec:
    sparse = read_experts(config, normalizes=config.norm_topk_prob)
    dense = (read_mlp(config), None)
    mlps = [sparse if has_experts(config, index) else dense for index in range(config.num_hidden_layers)]

    delta_net = read_delta_net(config)
    sizes = [size // delta_net.num_key_heads for size in delta_net.projection_sizes]
    of_one_key_head = list(zip(DELTA_NET_PROJECTIONS, sizes, strict=True))
    stored = fused("linear_attn.in_proj_qkvz.weight", dict(of_one_key_head[:4]))
    stored |= fused("linear_attn.in_proj_ba.weight", dict(of_one_key_head[4:]))
    return read_hybrid(config, mlps, stored)
