"""Loads and runs an `AttentionSpec`. Under tensor parallelism each rank has its own heads."""

from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from ...backends.base import Backend, Matrix, Norm, QkNorms, Step, Value, Weight
from ..spec import AttentionSpec, LayerSpec
from .branch import Branch, load_branch
from .loader import Loader


@dataclass(frozen=True)
class Attention(Generic[Matrix]):
    spec: AttentionSpec
    kv_layer: int  # its number among the shard's layers
    norm: Norm
    qkv: Matrix
    qk_norms: QkNorms | None
    sink_logits: Tensor | None
    out: Matrix
    branch: Branch

    def project(self, ops: Backend[Matrix, Value, Step], hidden: Value) -> Value:
        """Each token's queries, keys and values, before their norms and rotary."""
        return ops.linear(ops.norm(hidden, self.norm), self.qkv)

    def forward(self, ops: Backend[Matrix, Value, Step], step: Step, hidden: Value, only_outputs: bool) -> Value:
        """Write KV, and add attention to `hidden`. With `only_outputs`, the result has just the batch's outputs."""
        qkv = self.project(ops, hidden)
        queries = ops.rotate_and_append(step, self.kv_layer, self.spec, qkv, self.qk_norms)
        attended = ops.attend(step, self.kv_layer, self.spec, queries, self.sink_logits)
        if only_outputs:
            hidden, attended = ops.keep_outputs(step, hidden, attended)
        return self.branch.add_projection(ops, hidden, attended, self.out)


def load_attention(layer: LayerSpec, kv_layer: int, loader: Loader[Matrix, Value, Step]) -> Attention[Matrix]:
    spec = layer.attention
    order = _order_of_dims(spec)
    qk_norms = None
    if spec.qk_norm:
        qk_norms = QkNorms(query=loader.norm("q_norm", order), key=loader.norm("k_norm", order))
    queries = _reordered(loader.weight("q_proj"), order)
    keys = _reordered(loader.weight("k_proj"), order)
    return Attention(
        spec=spec,
        kv_layer=kv_layer,
        norm=loader.norm("input_layernorm"),
        qkv=loader.matrix(queries, keys, loader.weight("v_proj")),
        qk_norms=qk_norms,
        sink_logits=loader.vector("sink_logits") if spec.sink_logits else None,
        out=loader.summed_matrix("o_proj"),
        branch=load_branch(layer, "attention_output_norm", loader),
    )


def _order_of_dims(spec: AttentionSpec) -> Tensor | None:
    """The kernels pair each dim with the one half a head further on, so a partial rope's dims are moved there.

    Queries and keys move alike, which leaves their products as they were.

        stored   | low | high | still        |
        loaded   | low | still | high | still |
    """
    num_turned = spec.rope.num_partial_dims
    if num_turned is None:
        return None
    dims = torch.arange(spec.head_dim)
    return torch.cat([dims[:num_turned].view(2, -1), dims[num_turned:].view(2, -1)], dim=1).flatten()


def _reordered(weight: Weight, order: Tensor | None) -> Weight:
    if order is None:
        return weight
    rows = torch.arange(len(weight.data)).view(-1, len(order))[:, order].flatten()
    return Weight(weight.data[rows], None if weight.bias is None else weight.bias[rows])
