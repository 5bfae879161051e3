"""Loads and runs an `AttentionSpec`. Under tensor parallelism each rank has its own heads."""

from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from ...backends.base import Backend, Matrix, Norm, QkNorms, Step, Value
from ..spec import AttentionSpec
from .loader import Loader


@dataclass(frozen=True)
class Attention(Generic[Matrix]):
    spec: AttentionSpec
    kv_layer: int  # which of `KvLayout.layers` it reads
    qkv: Matrix
    qk_norms: QkNorms | None
    sink_logits: Tensor | None
    gate: Matrix | None
    out: Matrix

    def mix(self, ops: Backend[Matrix, Value, Step], step: Step, x: Value) -> Value:
        queries = ops.rotate_and_append(step, self.kv_layer, self.spec, ops.linear(x, self.qkv), self.qk_norms)
        attended = ops.attend(step, self.kv_layer, self.spec, queries, self.sink_logits)
        if self.gate is None:
            return attended
        return ops.multiply(attended, ops.linear(x, self.gate), gate=None)


@dataclass(frozen=True)
class SharedAttention(Generic[Matrix]):
    """It reads the KV that an earlier layer has written."""

    spec: AttentionSpec
    kv_layer: int
    queries: Matrix
    query_norm: Norm | None
    out: Matrix

    def mix(self, ops: Backend[Matrix, Value, Step], step: Step, x: Value) -> Value:
        queries = ops.rotate(step, self.spec, ops.linear(x, self.queries), self.query_norm)
        return ops.attend(step, self.kv_layer, self.spec, queries, None)


def load_attention(spec: AttentionSpec, kv_layer: int, loader: Loader[Matrix, Value, Step]) -> Attention[Matrix]:
    order = _order_of_dims(spec)
    qk_norms = None
    if spec.qk_norm:
        qk_norms = QkNorms(query=loader.norm("q_norm", order), key=loader.norm("k_norm", order))
    return Attention(
        spec=spec,
        kv_layer=kv_layer,
        qkv=loader.matrix("q_proj", "k_proj", "v_proj", orders={"q_proj": order, "k_proj": order}),
        qk_norms=qk_norms,
        sink_logits=loader.vector("sink_logits") if spec.sink_logits else None,
        gate=loader.matrix("attention_gate") if spec.output_gate else None,
        out=loader.summed_matrix("o_proj"),
    )


def load_shared_attention(
    spec: AttentionSpec, kv_layer: int, loader: Loader[Matrix, Value, Step]
) -> SharedAttention[Matrix]:
    order = _order_of_dims(spec)
    return SharedAttention(
        spec=spec,
        kv_layer=kv_layer,
        queries=loader.matrix("q_proj", orders={"q_proj": order}),
        query_norm=loader.norm("q_norm", order) if spec.qk_norm else None,
        out=loader.summed_matrix("o_proj"),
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
