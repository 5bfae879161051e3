"""One layer's KV as the torch backends reach it: by block id, whether the block is in the pool or in its overflow."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from ..kv.layout import KvLayout
from .codec import Codec
from .overflow import Overflow
from .views import kv_view


@dataclass(frozen=True)
class KvView:
    data: Tensor  # [blocks, key or value, slot, KV head, dim], as numbers or as packed codes
    scales: Tensor | None  # [blocks, key or value, slot, KV head], beside codes

    @classmethod
    def of(cls, blocks: Tensor, layout: KvLayout, codec: Codec | None, layer: int) -> Self:
        if codec is None:
            return cls(kv_view(blocks, layout, layer), None)
        codes, scales = codec.views(blocks)
        depth = layout.places[layer].depth
        return cls(codes[:, depth], scales[:, depth])

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.data,) if self.scales is None else (self.data, self.scales))

    def __getitem__(self, where: Any) -> "KvView":
        return KvView(self.data[where], None if self.scales is None else self.scales[where])

    def __setitem__(self, where: Any, source: "KvView") -> None:
        for own, given in zip(self, source, strict=True):
            own[where] = given.to(own.device)

    def new_empty(self, num_blocks: int, block_size: int) -> "KvView":
        """Blocks of this layer alone. As in a pool, each has its scales after its codes, which the kernels count on."""
        _, num_parts, _, num_kv_heads, width = self.data.shape
        shape = (num_parts, block_size, num_kv_heads)
        if self.scales is None:
            return KvView(self.data.new_empty(num_blocks, *shape, width), None)
        num_vectors = math.prod(shape)
        blocks = self.data.new_empty(num_blocks, num_vectors * (width + self.scales.itemsize))
        codes, scales = blocks.tensor_split([num_vectors * width], dim=1)
        return KvView(codes.view(num_blocks, *shape, width), scales.view(self.scales.dtype).view(num_blocks, *shape))


class LayerKv:
    """Indexed as a `KvView` is, by a tensor of blocks and then by slices or by tensors of the same length.

    With an overflow, that waits for the device.
    """

    def __init__(
        self, layout: KvLayout, codec: Codec | None, layer: int, pool: Tensor, overflow: Overflow | None = None
    ) -> None:
        self.in_pool = KvView.of(pool, layout, codec, layer)
        self.in_overflow = KvView.of(overflow.blocks, layout, codec, layer) if overflow else None
        self._num_in_pool = len(pool)
        self._overflow = overflow

    def __getitem__(self, where: tuple[Any, ...]) -> KvView:
        if self.in_overflow is None:
            return self.in_pool[where]
        blocks, *within = where
        are_outside = blocks >= self._num_in_pool
        found = self.in_pool[(blocks.masked_fill(are_outside, 0), *within)]
        found[are_outside] = self.in_overflow[self._in_overflow(where, are_outside)]
        self.unload()
        return found

    def __setitem__(self, where: tuple[Any, ...], source: KvView) -> None:
        if self.in_overflow is None:
            self.in_pool[where] = source
            return
        are_outside = where[0] >= self._num_in_pool
        self.in_pool[_select(where, ~are_outside)] = source[~are_outside]
        self.in_overflow[self._in_overflow(where, are_outside)] = source[are_outside]
        self.unload()

    def unload(self) -> None:
        if self._overflow is not None:
            self._overflow.unload()

    def _in_overflow(self, where: tuple[Any, ...], are_outside: Tensor) -> tuple[Any, ...]:
        blocks, *within = (each.cpu() if torch.is_tensor(each) else each for each in _select(where, are_outside))
        return blocks - self._num_in_pool, *within


def _select(where: tuple[Any, ...], mask: Tensor) -> tuple[Any, ...]:
    return tuple(each[mask] if torch.is_tensor(each) else each for each in where)
