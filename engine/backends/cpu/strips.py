"""Reads quantized KV back out of the strips that the native kernels wrote, which native/codes.h describes."""

import torch
from torch import Tensor

from ..codec import Codec

_WORD = 4  # a strip keeps this many bytes of a key together, and the same byte of this many tokens' values


def decode_strips(codec: Codec, layer: int, blocks: Tensor, num_lanes: int) -> tuple[Tensor, Tensor]:
    """One layer's keys and values, from a sequence's first blocks as [blocks, block bytes]."""
    layout = codec.layout
    num_heads = layout.num_kv_heads
    strip_tokens = num_lanes if layout.block_size % num_lanes == 0 else 1
    code_bytes = layout.head_dim * codec.bits // 8  # of one vector

    by_layer = blocks.view(len(blocks), layout.block_depth, num_heads, layout.block_size // strip_tokens, -1)
    strips = (
        by_layer[:, layout.places[layer].depth].transpose(0, 1).flatten(0, 2)
    )  # [each head's strips in turn, bytes]
    keys, values, scales = strips.tensor_split([strip_tokens * code_bytes, 2 * strip_tokens * code_bytes], dim=1)

    keys = torch.unflatten(keys, 1, (-1, strip_tokens, _WORD)).transpose(1, 2)
    values = torch.unflatten(values, 1, (-1, code_bytes, min(strip_tokens, _WORD))).mT
    packed = torch.stack([part.reshape(num_heads, -1, code_bytes) for part in (keys, values)])
    packed = packed.permute(2, 0, 1, 3)  # [tokens, key or value, heads, bytes]
    # Dim d is in byte d % code_bytes, whereas `unpack` puts the codes of one byte side by side.
    codes = torch.unflatten(codec.unpack(packed), 3, (code_bytes, -1)).mT.flatten(3)
    scales = scales.view(torch.bfloat16).reshape(num_heads, -1, 2).permute(1, 2, 0)
    return codec.decode(layer, torch.arange(len(codes)), codes, scales)
