"""Mistral: Llama without biases, and with one optional window for all layers."""

from typing import Any

from ..spec import LayerSpec, ModelSpec
from .settings import read_attention, read_mlp, read_model


def read_spec(config: Any) -> ModelSpec:
    layer = LayerSpec(read_attention(config), read_mlp(config))
    layers = [layer.with_window(config.sliding_window)] * config.num_hidden_layers
    return read_model(config, layers)
