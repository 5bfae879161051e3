"""Loads and runs a layer's `MlpSpec` and `ExpertsSpec`.

Under tensor parallelism each rank has a slice of the width of every MLP, experts too, and all route alike.
"""

import math
from dataclasses import dataclass
from typing import Generic, NamedTuple

import torch

from ...backends.base import Backend, Experts, Matrix, Norm, Step, Value
from ..spec import ExpertsSpec, GateSpec, LayerSpec, MlpSpec
from .branch import Branch, load_branch
from .loader import Loader


@dataclass(frozen=True)
class _Dense(Generic[Matrix]):
    gate: GateSpec
    gate_up: Matrix
    output_gate: Matrix | None
    down: Matrix

    def gated(self, ops: Backend[Matrix, Value, Step], x: Value) -> Value:
        gated = ops.gated_linear(x, self.gate_up, self.gate)
        if self.output_gate is None:
            return gated
        return ops.multiply(gated, ops.linear(x, self.output_gate), gate=None)


class _OwnNorms(NamedTuple):
    """As `ExpertsSpec.own_norms` describes them."""

    router_input: Norm
    experts_input: Norm
    experts_output: Norm
    dense_output: Norm


@dataclass(frozen=True)
class Mlp(Generic[Matrix]):
    norm: Norm
    dense: _Dense[Matrix] | None
    experts: Experts[Matrix] | None
    own_norms: _OwnNorms | None
    branch: Branch

    def forward(self, ops: Backend[Matrix, Value, Step], hidden: Value) -> Value:
        """Add the result to `hidden`."""
        if self.own_norms is not None:
            return self.branch.add(ops, hidden, self._sum_of_normalized(ops, hidden, self.own_norms))
        x = ops.norm(hidden, self.norm)
        if self.experts is None:
            assert self.dense is not None
            return self.branch.add_projection(ops, hidden, self.dense.gated(ops, x), self.dense.down)
        share = ops.mix_experts(x, self.experts, router_x=x)
        if self.dense is not None:
            share = ops.add(share, ops.linear(self.dense.gated(ops, x), self.dense.down))
        return self.branch.add(ops, hidden, ops.sum_over_ranks(share))

    def _sum_of_normalized(self, ops: Backend[Matrix, Value, Step], hidden: Value, norms: _OwnNorms) -> Value:
        assert self.experts is not None and self.dense is not None
        router_x = ops.norm(hidden, norms.router_input)
        mixed = ops.sum_over_ranks(ops.mix_experts(ops.norm(hidden, norms.experts_input), self.experts, router_x))
        dense = ops.sum_over_ranks(ops.linear(self.dense.gated(ops, ops.norm(hidden, self.norm)), self.dense.down))
        return ops.add(ops.norm(dense, norms.dense_output), ops.norm(mixed, norms.experts_output))


def load_mlp(spec: LayerSpec, loader: Loader[Matrix, Value, Step]) -> Mlp[Matrix]:
    return Mlp(
        norm=loader.norm("post_attention_layernorm"),
        experts=None if spec.experts is None else _load_experts(spec.experts, loader),
        dense=None if spec.mlp is None else _load_dense(spec.mlp, loader),
        own_norms=_load_own_norms(loader) if spec.experts and spec.experts.own_norms else None,
        branch=load_branch(spec, "mlp_output_norm", loader),
    )


def _load_dense(spec: MlpSpec, loader: Loader[Matrix, Value, Step]) -> _Dense[Matrix]:
    return _Dense(
        gate=spec.gate,
        gate_up=loader.matrix("gate_proj", "up_proj", gated=True),
        output_gate=loader.precise_matrix("mlp_gate") if spec.output_gate else None,
        down=loader.summed_matrix("down_proj"),
    )


def _load_experts(spec: ExpertsSpec, loader: Loader[Matrix, Value, Step]) -> Experts[Matrix]:
    return Experts(
        spec=spec,
        router=loader.precise_matrix("router"),
        choice_bias=loader.vector("choice_bias") if spec.sigmoid else None,
        scales=loader.vector("expert_scales") if spec.expert_scales else None,
        gate_up=loader.matrix("experts.gate_proj", "experts.up_proj", gated=True),
        down=loader.summed_matrix("experts.down_proj"),
    )


def _load_own_norms(loader: Loader[Matrix, Value, Step]) -> _OwnNorms:
    model = loader.shard.model
    router_weight = loader.read("router_norm", torch.float32) / math.sqrt(model.hidden_size)
    return _OwnNorms(
        router_input=Norm(loader.backend.vector(router_weight), model.norm_eps),
        experts_input=loader.norm("experts_input_norm"),
        experts_output=loader.norm("experts_output_norm"),
        dense_output=loader.norm("dense_output_norm"),
    )
