"""Loads and runs an `AttentionSpec` that has a latent.

The checkpoint's `kv_b_proj` would expand a latent into each head's key and value. Here its key half goes into the
queries and its value half into the results, so all heads attend to the stored latents as they are. Prefill does the
same, though expanding would take less arithmetic there, so that chunks change no bit.
"""

from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from ...backends.base import Backend, Matrix, Norm, Step, Value, Weight
from ..spec import AttentionSpec, LatentSpec
from .loader import Loader

_NORM_EPS = 1e-6  # of both bottlenecks, whatever the config's


@dataclass(frozen=True)
class LatentAttention(Generic[Matrix]):
    spec: AttentionSpec
    kv_layer: int
    query_bottleneck: tuple[Matrix, Norm] | None
    queries: Matrix
    into_latents: Matrix  # for each head
    latent: Matrix
    latent_norm: Norm
    out_of_latents: Matrix  # for each head
    out: Matrix

    def mix(self, ops: Backend[Matrix, Value, Step], step: Step, x: Value) -> Value:
        ops.append_latent(step, self.kv_layer, self.spec, ops.linear(x, self.latent), self.latent_norm)
        if self.query_bottleneck is not None:
            narrowing, norm = self.query_bottleneck
            x = ops.norm(ops.linear(x, narrowing), norm)
        queries = ops.linear_by_head(ops.linear(x, self.queries), self.into_latents)
        mixed_latents = ops.attend(step, self.kv_layer, self.spec, ops.rotate(step, self.spec, queries, None), None)
        return ops.linear_by_head(mixed_latents, self.out_of_latents)


def load_latent_attention(
    spec: AttentionSpec, latent: LatentSpec, kv_layer: int, loader: Loader[Matrix, Value, Step]
) -> LatentAttention[Matrix]:
    rotary_order = torch.arange(spec.head_dim - latent.width)
    if latent.adjacent_pairs:  # the kernels pair each dim of the first half with one of the second
        rotary_order = rotary_order.view(-1, 2).T.flatten()
    latent_order = torch.cat([torch.arange(latent.width), latent.width + rotary_order])
    expansion = loader.read("kv_b_proj.weight").view(spec.num_heads, -1, latent.width)
    to_keys, to_values = expansion.tensor_split([latent.plain_dim], dim=1)

    query_bottleneck = None
    if latent.query_rank:
        query_bottleneck = loader.matrix("q_a_proj"), loader.norm("q_a_norm", eps=_NORM_EPS)
    return LatentAttention(
        spec=spec,
        kv_layer=kv_layer,
        latent=loader.matrix("kv_a_proj", orders={"kv_a_proj": latent_order}),
        latent_norm=loader.norm("kv_a_norm", eps=_NORM_EPS),
        query_bottleneck=query_bottleneck,
        queries=loader.matrix("q_proj"),
        into_latents=loader.backend.matrix(Weight(_into_latents(to_keys, rotary_order))),
        out_of_latents=loader.backend.matrix(Weight(to_values.contiguous())),
        out=loader.summed_matrix("o_proj"),
    )


def _into_latents(to_keys: Tensor, rotary_order: Tensor) -> Tensor:
    """For each head, the matrix that takes a query's plain dims to the latent's, and passes on its rotary dims."""
    num_heads, plain_dim, width = to_keys.shape
    num_rotary_dims = len(rotary_order)
    matrices = to_keys.new_zeros(num_heads, width + num_rotary_dims, plain_dim + num_rotary_dims)
    matrices[:, :width, :plain_dim] = to_keys.mT
    matrices[:, width:, plain_dim:] = torch.eye(num_rotary_dims)[rotary_order]
    return matrices
