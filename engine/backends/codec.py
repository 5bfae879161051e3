"""What a quantized key or value means, in plain torch. The native and Triton kernels implement the same steps.

    key ─▶ minus its head's center ─▶ rotary ─▶ times gains ─▶ Hadamard ─▶ codes and one scale
    value ───────────────────────────────────────────────────▶ Hadamard ─▶ codes and one scale

Centers and gains are fixed at load (model/calibration.py), so a token's bytes depend on no other token. Position 0
has a center of its own: most heads put much of their weight on its key, which is unlike any other.

The kernels never undo these steps for a key. They divide the query by the gains and apply the Hadamard matrix, which
keeps its product with the key. The center's share of a score is a second product, with the cosines and sines of the
key's position: its `waves`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..kv.layout import CODE_BITS, KvLayout

FP8_MAX = 448.0
_TINY = 1e-30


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
        head_dim = self.layout.spec.head_dim
        return min(head_dim & -head_dim, 128)

    @property
    def search(self) -> tuple[int, float]:
        """With few bits it pays to clip the largest numbers: how many ranges to try, and the ratio between them."""
        return {8: (1, 1.0), 4: (5, 0.92), 2: (5, 0.8)}[self.bits]

    def views(self, pool: Tensor) -> tuple[Tensor, Tensor]:
        """The torch backends' block: packed codes of [layer, key or value, slot, KV head, byte], then their scales."""
        spec = self.layout.spec
        shape = (spec.num_layers, 2, self.layout.block_size, spec.num_kv_heads)
        code_bytes = torch.Size(shape).numel() * spec.head_dim * self.bits // 8
        codes, scales = pool[:, :code_bytes], pool[:, code_bytes:].view(torch.bfloat16)
        return codes.view(len(pool), *shape, -1), scales.view(len(pool), *shape)

    def encode(self, layer: int, positions: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
        """The codes and scales of [tokens, rotated key or value, KV heads, head_dim]."""
        keys, values = kv.float().unbind(1)
        keys = (keys - self._centers(layer, positions)) * self.statistics[layer, :, 2]
        x = self._hadamard(torch.stack([keys, values], dim=1))
        unit = x / x.abs().amax(-1, keepdim=True).clamp(min=_TINY)
        num_tries, ratio = self.search
        codes = torch.stack([self._round(unit / ratio**attempt) for attempt in range(num_tries)])
        levels = self._levels(codes)
        lengths = levels.norm(dim=-1, keepdim=True).clamp(min=_TINY)
        best = ((levels * unit).sum(-1, keepdim=True) / lengths).argmax(0, keepdim=True)
        scales = x.norm(dim=-1) / lengths.take_along_dim(best, 0)[0, ..., 0]  # so that a vector keeps its length
        return codes.take_along_dim(best, 0)[0], scales.bfloat16()

    def decode(self, layer: int, positions: Tensor, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """Rotated keys, and values, in float32."""
        keys, values = self._hadamard(self._levels(codes) * scales[..., None]).unbind(1)
        return keys / self.statistics[layer, :, 2] + self._centers(layer, positions), values

    def lookup(self, layer: int, pool: Tensor, blocks: Sequence[int]) -> tuple[Tensor, Tensor]:
        """A sequence's first blocks, decoded, from a pool that is laid out as `views` says."""
        packed, scales = (part[list(blocks), layer].transpose(1, 2).flatten(0, 1) for part in self.views(pool))
        return self.decode(layer, torch.arange(len(packed), device=pool.device), self.unpack(packed), scales)

    def pack(self, codes: Tensor) -> Tensor:
        """Neighbours share a byte, the first in its low bits."""
        neighbours = torch.unflatten(codes, -1, (-1, 8 // self.bits))
        return neighbours.bitwise_left_shift(self._shifts()).sum(-1, dtype=torch.uint8)

    def unpack(self, packed: Tensor) -> Tensor:
        return packed[..., None].bitwise_right_shift(self._shifts()).flatten(-2).bitwise_and(2**self.bits - 1)

    def waves(self, positions: Tensor) -> Tensor:
        """[positions, cosines then sines]."""
        spec = self.layout.spec
        angles = positions[:, None] * torch.tensor(spec.rope_frequencies, device=positions.device)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * spec.rope_scale

    def _centers(self, layer: int, positions: Tensor) -> Tensor:
        low, high = self.statistics[layer].transpose(0, 1)[positions.clamp(max=1)].chunk(2, dim=-1)
        cos, sin = self.waves(positions)[:, None].chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    def _round(self, unit: Tensor) -> Tensor:
        """-1 and 1 get the extreme codes."""
        if self.floating:
            return (unit * FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
        top = 2**self.bits - 1
        return unit.mul(top / 2).add((top + 1) / 2).clamp(0, top).to(torch.uint8)

    def _levels(self, codes: Tensor) -> Tensor:
        return codes.view(torch.float8_e4m3fn).float() if self.floating else codes.sub((2**self.bits - 1) / 2)

    def _hadamard(self, x: Tensor) -> Tensor:
        """Orthonormal, and its own inverse. It spreads one large number over all the others."""
        pieces = torch.unflatten(x, -1, (-1, self.hadamard_size))
        for _ in range(self.hadamard_size.bit_length() - 1):
            even, odd = pieces[..., 0::2], pieces[..., 1::2]
            pieces = torch.cat([even + odd, even - odd], dim=-1)
        return pieces.flatten(-2).mul(self.hadamard_size**-0.5)

    def _shifts(self) -> Tensor:
        return torch.arange(0, 8, self.bits, dtype=torch.uint8, device=self.statistics.device)
