"""The pool as the torch backends lay it out, unless `Codec.views` does."""

import math

import torch
from torch import Tensor

from ..kv.layout import KvLayout


def kv_view(pool: Tensor, layout: KvLayout, layer: int) -> Tensor:
    """One layer's [block, key or value, slot, KV head, dim]. A latent is one vector, which is both."""
    num_parts, num_kv_heads, head_dim = layout.layers[layer].kv_shape
    shape = (num_parts, layout.block_size, num_kv_heads, head_dim)
    first = layout.places[layer].offset * layout.block_size
    dtype: torch.dtype = getattr(torch, layout.dtype)
    return pool.view(dtype)[:, first : first + math.prod(shape)].view(len(pool), *shape)


def states_view(pool: Tensor, layout: KvLayout) -> Tensor:
    """[block, head, numbers] in float32. A head has S, and then its convolution's inputs as [token, q, k and v]."""
    head_bytes = layout.head_state_bytes
    num_heads = pool.shape[1] // head_bytes
    return pool[:, : num_heads * head_bytes].view(torch.float32).view(len(pool), num_heads, -1)
