"""What a quantized key or value means, in plain torch. The native and Triton kernels implement the same steps.

    key ─▶ minus its head's center ─▶ rotary ─▶ times gains ─▶ Hadamard ─▶ codes and one scale
    value ───────────────────────────────────────────────────▶ Hadamard ─▶ codes and one scale

Centers and gains are fixed at load (model/calibration.py), so a token's bytes depend on no other token. Position 0
has a center of its own: most heads put much of their weight on its key, which is unlike any other.

The kernels never undo these steps for a key. They divide the query by the gains and apply the Hadamard matrix, which
keeps its product with the key. The center's share of a score is a second product, with the cosines and sines of the
key's position: its row of `Rotary.table`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..kv.layout import CODE_BITS, KvLayout
from .rotary import Rotary

FP8_MAX = 448.0
_TINY = 1e-30
_MAX_HADAMARD_SIZE = 128
_GAINS = 2  # their row in a head's statistics


class Clipping(NamedTuple):
    """With few bits it pays to clip the largest numbers, so several ranges are tried."""

    num_tries: int
    ratio: float  # of each range to the one before


_CLIPPING_BY_BITS = {8: Clipping(1, 1.0), 4: Clipping(5, 0.92), 2: Clipping(5, 0.8)}


@dataclass(frozen=True)
class Codec:
    VERSION: ClassVar = 1  # goes into the fingerprint. It must change with these steps, and with the calibration's

    layout: KvLayout
    statistics: Tensor  # float32 [layers, KV heads, 3, head_dim]: position 0's center, the others' center, the gains

    @property
    def bits(self) -> int:
        return CODE_BITS[self.layout.kv_dtype]

    @property
    def floating(self) -> bool:
        return self.layout.kv_dtype == "fp8"

    @property
    def hadamard_size(self) -> int:
        """A head is transformed in pieces of this size."""
        head_dim = self.layout.head_dim
        largest_power_of_2_factor = head_dim & -head_dim
        return min(largest_power_of_2_factor, _MAX_HADAMARD_SIZE)

    @property
    def clipping(self) -> Clipping:
        return _CLIPPING_BY_BITS[self.bits]

    def views(self, pool: Tensor) -> tuple[Tensor, Tensor]:
        """The torch backends' block: packed codes of [layer, key or value, slot, KV head, byte], then their scales."""
        layout = self.layout
        shape = (layout.block_depth, 2, layout.block_size, layout.num_kv_heads)
        code_bytes = torch.Size(shape).numel() * layout.head_dim * self.bits // 8
        codes = pool[:, :code_bytes].view(len(pool), *shape, -1)
        scales = pool[:, code_bytes:].view(torch.bfloat16).view(len(pool), *shape)
        return codes, scales

    def encode(self, layer: int, positions: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
        """The codes and scales of [tokens, rotated key or value, KV heads, head_dim]."""
        keys, values = kv.float().unbind(1)
        keys = (keys - self._centers(layer, positions)) * self.statistics[layer, :, _GAINS]
        vectors = self._hadamard(torch.stack([keys, values], dim=1))
        unit = vectors / vectors.abs().amax(-1, keepdim=True).clamp(min=_TINY)
        # Of the tries, along a new first axis, each vector keeps the one that points closest to it.
        num_tries, ratio = self.clipping
        codes = torch.stack([self._round(unit / ratio**attempt) for attempt in range(num_tries)])
        levels = self._levels(codes)
        lengths = levels.norm(dim=-1, keepdim=True).clamp(min=_TINY)
        best = ((levels * unit).sum(-1, keepdim=True) / lengths).argmax(0, keepdim=True)
        scales = vectors.norm(dim=-1) / lengths.take_along_dim(best, 0)[0, ..., 0]  # so that a vector keeps its length
        return codes.take_along_dim(best, 0)[0], scales.bfloat16()

    def decode(self, layer: int, positions: Tensor, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """Rotated keys, and values, in float32."""
        keys, values = self._hadamard(self._levels(codes) * scales[..., None]).unbind(1)
        return keys / self.statistics[layer, :, _GAINS] + self._centers(layer, positions), values

    def lookup(self, layer: int, pool: Tensor, blocks: Sequence[int]) -> tuple[Tensor, Tensor]:
        """A sequence's first blocks, decoded, from a pool that is laid out as `views` says."""
        where = self.layout.blocks_of(layer, blocks), self.layout.places[layer].depth
        packed, scales = (part[where].transpose(1, 2).flatten(0, 1) for part in self.views(pool))
        return self.decode(layer, torch.arange(len(packed), device=pool.device), self.unpack(packed), scales)

    def pack(self, codes: Tensor) -> Tensor:
        """Neighbours share a byte, the first in its low bits."""
        neighbours = torch.unflatten(codes, -1, (-1, 8 // self.bits))
        return neighbours.bitwise_left_shift(self._shifts()).sum(-1, dtype=torch.uint8)

    def unpack(self, packed: Tensor) -> Tensor:
        return packed[..., None].bitwise_right_shift(self._shifts()).flatten(-2).bitwise_and(2**self.bits - 1)

    def _centers(self, layer: int, positions: Tensor) -> Tensor:
        """The center of each head at each position, rotated to that position."""
        centers = self.statistics[layer].transpose(0, 1)[positions.clamp(max=1)]
        low, high = centers.chunk(2, dim=-1)
        rope = self.layout.layers[layer].rope
        cos, sin = Rotary(rope, positions.device).table(positions)[:, None].chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    def _round(self, unit: Tensor) -> Tensor:
        """The codes of numbers from -1 to 1. Those two get the extreme codes."""
        if self.floating:
            return (unit * FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
        top = 2**self.bits - 1
        return unit.mul(top / 2).add((top + 1) / 2).clamp(0, top).to(torch.uint8)

    def _levels(self, codes: Tensor) -> Tensor:
        """The number that each code stands for, before its vector's scale."""
        if self.floating:
            return codes.view(torch.float8_e4m3fn).float()
        return codes.sub((2**self.bits - 1) / 2)

    def _hadamard(self, x: Tensor) -> Tensor:
        """The transform is orthonormal, and its own inverse. It spreads one large number over all the others."""
        pieces = torch.unflatten(x, -1, (-1, self.hadamard_size))
        for _ in range(self.hadamard_size.bit_length() - 1):
            even, odd = pieces[..., 0::2], pieces[..., 1::2]
            pieces = torch.cat([even + odd, even - odd], dim=-1)
        return pieces.flatten(-2).mul(self.hadamard_size**-0.5)

    def _shifts(self) -> Tensor:
        return torch.arange(0, 8, self.bits, dtype=torch.uint8, device=self.statistics.device)
