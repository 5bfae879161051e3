"""Qwen3: Llama with a norm on each head of the queries and keys, and a window on any of the layers."""

from dataclasses import replace
from typing import Any

from ..spec import LayerSpec, ModelSpec
from .modules import ATTENTION_PROJECTIONS
from .settings import read_attention, read_mlp, read_model, read_windows


def read_spec(config: Any) -> ModelSpec:
    layer = LayerSpec(read_attention(config, qk_norm=True), read_mlp(config))
    layers = [layer.with_window(window) for window in read_windows(config)]
    model = read_model(config, layers, biased=ATTENTION_PROJECTIONS if config.attention_bias else ())
    return replace(model, groups_layers=False)  # users' disk caches have all its layers in each block
