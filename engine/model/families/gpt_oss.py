"""gpt-oss: biased experts with a clamped gate, sink logits, and sliding layers between full ones."""

from dataclasses import replace
from typing import Any

from ..spec import ExpertsSpec, GateSpec, LayerSpec, MlpSpec, ModelSpec
from .modules import ATTENTION_PROJECTIONS, EXPERT_PROJECTIONS
from .settings import read_attention, read_model, read_windows
from .stored import Stored, fused

_STORED = {
    "router": Stored("mlp.router.weight"),
    **fused("mlp.experts.gate_up_proj", {"experts.gate_proj": 1, "experts.up_proj": 1}, transposed=True),
    "experts.down_proj": Stored("mlp.experts.down_proj", transposed=True),
}


def read_spec(config: Any) -> ModelSpec:
    gate = GateSpec(slope=config.swiglu_alpha, limit=config.swiglu_limit, up_offset=1.0)
    experts = ExpertsSpec(MlpSpec(config.intermediate_size, gate), config.num_local_experts, config.num_experts_per_tok)
    layer = LayerSpec(replace(read_attention(config), sink_logits=True), mlp=None, experts=experts)
    layers = [layer.with_window(window) for window in read_windows(config)]
    biased = EXPERT_PROJECTIONS + (ATTENTION_PROJECTIONS if config.attention_bias else ())
    return read_model(config, layers, biased, _STORED)
