"""Mixtral: Mistral with experts in every layer."""

from typing import Any

from ..spec import ExpertsSpec, LayerSpec, ModelSpec
from ..tensors import EXPERT
from .settings import read_attention, read_mlp, read_model
from .stored import Stored

_STORED = {
    "router": Stored("block_sparse_moe.gate.weight"),
    "experts.gate_proj": Stored(f"block_sparse_moe.experts.{EXPERT}.w1.weight"),
    "experts.up_proj": Stored(f"block_sparse_moe.experts.{EXPERT}.w3.weight"),
    "experts.down_proj": Stored(f"block_sparse_moe.experts.{EXPERT}.w2.weight"),
}


def read_spec(config: Any) -> ModelSpec:
    experts = ExpertsSpec(read_mlp(config), config.num_local_experts, config.num_experts_per_tok)
    layer = LayerSpec(read_attention(config), mlp=None, experts=experts).with_window(config.sliding_window)
    return read_model(config, [layer] * config.num_hidden_layers, stored=_STORED)
