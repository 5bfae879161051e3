"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values, and a window on any of the layers."""

from dataclasses import replace
from typing import Any

from ..spec import LayerSpec, ModelSpec
from .modules import QKV_PROJECTIONS
from .settings import read_attention, read_mlp, read_model, read_windows


def read_spec(config: Any) -> ModelSpec:
    layer = LayerSpec(read_attention(config), read_mlp(config))
    layers = [layer.with_window(window) for window in read_windows(config)]
    model = read_model(config, layers, biased=QKV_PROJECTIONS)
    return replace(model, groups_layers=False)  # users' disk caches have all its layers in each block
