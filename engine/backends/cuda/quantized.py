"""The steps of backends/codec.py in Triton: the kernel that appends quantized KV, and attention's means to read it.

fp8 is converted with integer arithmetic, since Ampere has no instruction for it.
"""

from dataclasses import dataclass, replace

import triton
import triton.language as tl
from torch import Tensor

from ..codec import Codec
from ..layer_kv import KvView


@dataclass(frozen=True)
class Coding:
    """What one layer has beside its codes."""

    codec: Codec
    scales: Tensor  # [blocks, key or value, slots, KV heads]
    statistics: Tensor  # [KV heads, 3, dim]
    rope_table: Tensor  # [positions, cosines then sines] in the model's dtype

    def over(self, kv: KvView) -> "Coding":
        """For other blocks of the layer than the pool's."""
        assert kv.scales is not None
        return replace(self, scales=kv.scales)

    @property
    def constants(self) -> dict[str, int]:
        return {"BITS": self.codec.bits, "FLOATING": self.codec.floating, "HADAMARD": self.codec.hadamard_size}


def append(kv: Tensor, rotation: Tensor, codes: Tensor, coding: Coding, blocks: Tensor, positions: Tensor) -> None:
    """Quantize [tokens, rotated key or value, KV heads, dim] into each token's block, unless that is negative.

    `codes` is one layer's [blocks, key or value, slots, KV heads, bytes].
    """
    num_tokens, _, num_kv_heads, head_dim = kv.shape
    num_tries, ratio = coding.codec.clipping
    _append[num_tokens, 2](
        kv,
        rotation,
        coding.statistics,
        codes,
        coding.scales,
        codes.stride(0),
        blocks,
        positions,
        **coding.constants,
        TRIES=num_tries,
        RATIO=ratio,
        BLOCK_SIZE=codes.shape[2],
        KV_HEADS=num_kv_heads,
        DIM=head_dim,
        PADDED_HEADS=max(16, triton.next_power_of_2(num_kv_heads)),  # the fewest rows that tensor cores take
        PADDED_DIM=triton.next_power_of_2(head_dim),
    )


@triton.jit
def _append(
    kv,
    rotation,
    statistics,
    codes,
    scales,
    block_stride,
    blocks,
    positions,
    BITS: tl.constexpr,
    FLOATING: tl.constexpr,
    HADAMARD: tl.constexpr,
    TRIES: tl.constexpr,
    RATIO: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1)  # 0 for the key, 1 for the value
    block = tl.load(blocks + token).to(tl.int64)
    position = tl.load(positions + token)
    if block < 0:
        return
    heads = tl.arange(0, PADDED_HEADS)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    real = (heads < KV_HEADS) & (dims < DIM)
    x = tl.load(kv + ((token * 2 + part) * KV_HEADS + heads) * DIM + dims, real, 0.0).to(tl.float32)
    if part == 0:
        center = statistics + (heads * 3 + tl.minimum(position, 1)) * DIM
        cos = tl.load(rotation + token * DIM + dims % (DIM // 2))
        sin = tl.load(rotation + token * DIM + dims % (DIM // 2) + DIM // 2) * tl.where(dims < DIM // 2, -1.0, 1.0)
        x -= tl.load(center + dims, real, 0.0) * cos + tl.load(center + (dims + DIM // 2) % DIM, real, 0.0) * sin
        x *= tl.load(statistics + (heads * 3 + 2) * DIM + dims, real, 0.0)
    x = hadamard(x.to(kv.dtype.element_ty), HADAMARD)

    unit = x / tl.maximum(tl.max(tl.abs(x), 1), 1e-30)[:, None]
    best = tl.full([PADDED_HEADS, PADDED_DIM], 0, tl.int32)
    best_fit = tl.full([PADDED_HEADS, 1], -1, tl.float32)
    best_length = tl.full([PADDED_HEADS, 1], 1, tl.float32)
    for _ in tl.static_range(TRIES):
        code = _round(unit, BITS, FLOATING)
        level = tl.where(dims < DIM, _level(code, BITS, FLOATING), 0.0)
        length = tl.maximum(tl.sqrt(tl.sum(level * level, 1)), 1e-30)[:, None]
        fit = tl.sum(level * x, 1)[:, None] / length
        best = tl.where(fit > best_fit, code, best)
        best_length = tl.where(fit > best_fit, length, best_length)
        best_fit = tl.maximum(fit, best_fit)
        unit /= RATIO

    vectors = (part * BLOCK_SIZE + position % BLOCK_SIZE) * KV_HEADS + heads
    packed = tl.sum(tl.reshape(best << dims * BITS % 8, [PADDED_HEADS, PADDED_DIM * BITS // 8, 8 // BITS]), 2)
    columns = tl.arange(0, PADDED_DIM * BITS // 8)[None, :]
    offsets = block * block_stride + vectors * (DIM * BITS // 8) + columns
    tl.store(codes + offsets, packed.to(tl.uint8), (heads < KV_HEADS) & (columns < DIM * BITS // 8))
    scale = tl.sqrt(tl.sum(x * x, 1))[:, None] / best_length
    rounded = (scale.to(tl.int32, bitcast=True) + 0x8000 >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    tl.store(scales + block * (block_stride // 2) + vectors, rounded, heads < KV_HEADS)


@triton.jit
def widen(codes, scales, is_row, BITS: tl.constexpr, FLOATING: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr):
    """The vectors whose codes and scales are at these addresses, in float32. The padding of a row is finite."""
    columns = tl.arange(0, PADDED * BITS // 8)[None, :]
    code = tl.load(codes[:, None] + columns, is_row[:, None] & (columns < DIM * BITS // 8), 0).to(tl.int32)
    if BITS < 8:
        shifts = tl.arange(0, 8 // BITS)[None, None, :] * BITS
        code = tl.reshape(code[:, :, None] >> shifts & (1 << BITS) - 1, [codes.shape[0], PADDED])
    return _level(code, BITS, FLOATING) * tl.load(scales, is_row, 0.0).to(tl.float32)[:, None]


@triton.jit
def hadamard(x, SIZE: tl.constexpr):
    """Transforms each piece of each row, in float32. An entry's sign is the parity of its indices' shared bits."""
    shared = tl.arange(0, SIZE)[:, None] & tl.arange(0, SIZE)[None, :]
    signs = (1 - 2 * (0x6996 >> (shared >> 4 ^ shared & 15) & 1)).to(tl.float32).to(x.dtype)
    pieces = tl.reshape(x, [x.shape[0] * x.shape[1] // SIZE, SIZE])
    return tl.reshape(tl.dot(pieces, signs, input_precision="ieee"), x.shape) * SIZE**-0.5


@triton.jit
def _round(unit, BITS: tl.constexpr, FLOATING: tl.constexpr):
    if FLOATING:  # E4M3: its exponent's bias is 120 less than a float's, and below 2^-6 it counts in steps of 2^-9
        size = tl.abs(unit) * 448.0
        normal = (size.to(tl.int32, bitcast=True) + 0x80000 >> 20) - (120 << 3)
        code = tl.where(size < 0.015625, (size * 512 + 0.5).to(tl.int32), normal) | tl.where(unit < 0, 0x80, 0)
    else:
        top = (1 << BITS) - 1.0
        code = tl.minimum(tl.maximum(unit * (top / 2) + (top + 1) / 2, 0.0), top).to(tl.int32)
    return code


@triton.jit
def _level(code, BITS: tl.constexpr, FLOATING: tl.constexpr):
    if FLOATING:
        half = ((code & 0x80) << 8 | (code & 0x7F) << 7).to(tl.int16).to(tl.float16, bitcast=True)
        level = half.to(tl.float32) * 256
    else:
        level = code.to(tl.float32) - ((1 << BITS) - 1) / 2
    return level
