"""Granite and GraniteMoe: Llama with a factor on the embeddings, the scores, each branch and the logits."""

from dataclasses import replace
from typing import Any

from ..spec import ExpertsSpec, LayerSpec, MlpSpec, ModelSpec
from .llama import read_biased
from .modules import ATTENTION_PROJECTIONS
from .settings import read_attention, read_mlp, read_model
from .stored import Stored, fused


def read_spec(config: Any) -> ModelSpec:
    layers = _read_layers(config, read_mlp(config), experts=None)
    return _scaled(config, read_model(config, layers, read_biased(config)))


def read_moe_spec(config: Any) -> ModelSpec:
    mlp = read_mlp(config)
    experts = ExpertsSpec(mlp, config.num_local_experts, config.num_experts_per_tok)
    layers = _read_layers(config, mlp=None, experts=experts)
    biased = ATTENTION_PROJECTIONS if config.attention_bias else ()
    stored = {
        "router": Stored("block_sparse_moe.router.layer.weight"),
        **fused("block_sparse_moe.input_linear.weight", {"experts.gate_proj": mlp.width, "experts.up_proj": mlp.width}),
        "experts.down_proj": Stored("block_sparse_moe.output_linear.weight"),
    }
    return _scaled(config, read_model(config, layers, biased, stored))


def _read_layers(config: Any, mlp: MlpSpec | None, experts: ExpertsSpec | None) -> list[LayerSpec]:
    attention = replace(read_attention(config), score_scale=config.attention_multiplier)
    layer = LayerSpec(attention, mlp, experts, branch_scale=config.residual_multiplier)
    return [layer for _ in range(config.num_hidden_layers)]


def _scaled(config: Any, model: ModelSpec) -> ModelSpec:
    return replace(model, embedding_scale=config.embedding_multiplier, logit_scale=1 / config.logits_scaling)
