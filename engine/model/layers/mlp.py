"""Loads and runs a layer's `MlpSpec` and `ExpertsSpec`.

Under tensor parallelism each rank has a slice of the width of every MLP, experts too, and all route alike.
"""

from dataclasses import dataclass
from typing import Generic

from ...backends.base import Backend, Experts, Matrix, Norm, Step, Value
from ..spec import ExpertsSpec, GateSpec, LayerSpec, MlpSpec
from .branch import Branch, load_branch
from .loader import Loader


@dataclass(frozen=True)
class _Dense(Generic[Matrix]):
    gate: GateSpec
    gate_up: Matrix
    down: Matrix

    def gated(self, ops: Backend[Matrix, Value, Step], x: Value) -> Value:
        return ops.gated_linear(x, self.gate_up, self.gate)


@dataclass(frozen=True)
class Mlp(Generic[Matrix]):
    norm: Norm
    dense: _Dense[Matrix] | None
    experts: Experts[Matrix] | None
    branch: Branch

    def forward(self, ops: Backend[Matrix, Value, Step], hidden: Value) -> Value:
        """Add the result to `hidden`."""
        x = ops.norm(hidden, self.norm)
        if self.experts is None:
            assert self.dense is not None
            return self.branch.add_projection(ops, hidden, self.dense.gated(ops, x), self.dense.down)
        share = ops.mix_experts(x, self.experts)
        if self.dense is not None:
            share = ops.add(share, ops.linear(self.dense.gated(ops, x), self.dense.down))
        return self.branch.add(ops, hidden, share)


def load_mlp(spec: LayerSpec, loader: Loader[Matrix, Value, Step]) -> Mlp[Matrix]:
    return Mlp(
        norm=loader.norm("post_attention_layernorm"),
        experts=None if spec.experts is None else _load_experts(spec.experts, loader),
        dense=None if spec.mlp is None else _load_dense(spec.mlp, loader),
        branch=load_branch(spec, "mlp_output_norm", loader),
    )


def _load_dense(spec: MlpSpec, loader: Loader[Matrix, Value, Step]) -> _Dense[Matrix]:
    return _Dense(spec.gate, loader.gated_matrix("gate_proj", "up_proj"), loader.summed_matrix("down_proj"))


def _load_experts(spec: ExpertsSpec, loader: Loader[Matrix, Value, Step]) -> Experts[Matrix]:
    return Experts(
        spec=spec,
        router=loader.matrix(loader.weight("router")),
        choice_bias=loader.vector("choice_bias") if spec.sigmoid else None,
        gate_up=loader.gated_matrix("experts.gate_proj", "experts.up_proj"),
        down=loader.summed_matrix("experts.down_proj"),
    )
