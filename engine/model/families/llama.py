"""Llama, and the many models that use its config: full attention in every layer, with optional biases."""

from typing import Any

from ..spec import LayerSpec, ModelSpec
from .modules import ATTENTION_PROJECTIONS, MLP_PROJECTIONS
from .settings import read_attention, read_mlp, read_model


def read_spec(config: Any) -> ModelSpec:
    layer = LayerSpec(read_attention(config), read_mlp(config))
    return read_model(config, [layer] * config.num_hidden_layers, read_biased(config))


def read_biased(config: Any) -> list[str]:
    biased: list[str] = []
    if config.attention_bias:
        biased += ATTENTION_PROJECTIONS
    if config.mlp_bias:
        biased += MLP_PROJECTIONS
    return biased
