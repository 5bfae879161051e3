"""Phi-3 and Phi-4: Mistral with its projections stored fused, and a rope that may be partial."""

from typing import Any

from ..spec import LayerSpec, ModelSpec
from .settings import read_attention, read_mlp, read_model
from .stored import fused


def read_spec(config: Any) -> ModelSpec:
    attention = read_attention(config, may_be_partial=True)
    mlp = read_mlp(config)
    # Later models give a window that spans their whole context.
    slides = config.sliding_window is not None and config.sliding_window < config.max_position_embeddings
    layer = LayerSpec(attention, mlp).with_window(config.sliding_window if slides else None)
    query_size = attention.num_heads * attention.head_dim
    kv_size = attention.num_kv_heads * attention.head_dim
    stored = {
        **fused("self_attn.qkv_proj.weight", {"q_proj": query_size, "k_proj": kv_size, "v_proj": kv_size}),
        **fused("mlp.gate_up_proj.weight", {"gate_proj": mlp.width, "up_proj": mlp.width}),
    }
    return read_model(config, [layer] * config.num_hidden_layers, stored=stored)
