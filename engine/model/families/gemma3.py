"""Gemma 3: norms on both sides of each branch, and sliding layers between full ones, each kind with its own rope."""

import math
from dataclasses import replace
from typing import Any

from ..spec import LayerSpec, MlpSpec, ModelSpec
from .modules import ATTENTION_PROJECTIONS
from .settings import read_attention, read_gate, read_model, read_windows
from .unsupported import UnsupportedError


def read_spec(config: Any) -> ModelSpec:
    if config.use_bidirectional_attention:
        raise UnsupportedError("use_bidirectional_attention", "causal attention")
    mlp = MlpSpec(config.intermediate_size, read_gate(config.hidden_activation))
    layers = []
    for window, layer_type in zip(read_windows(config), config.layer_types, strict=True):
        attention = read_attention(config, qk_norm=True, layer_type=layer_type)
        attention = replace(attention, window=window, score_scale=config.query_pre_attn_scalar**-0.5)
        layers.append(LayerSpec(attention, mlp, output_norms=True))
    return replace(
        read_model(config, layers, biased=ATTENTION_PROJECTIONS if config.attention_bias else ()),
        norm_offset=1.0,
        embedding_scale=math.sqrt(config.hidden_size),
        logit_cap=config.final_logit_softcapping,
    )
