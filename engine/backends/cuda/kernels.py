"""The Triton kernels between the matrix products: norm, gate, and rotary with KV append.

They compute in float32 and round once. Activations are contiguous. Whatever is not a pointer is fixed by the model, so
each kernel is compiled once. Offsets are int64, since a pool has far more than 2**31 elements.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...model.spec import GateSpec
from ..base import Norm, QkNorms

_GATE_TILE = 1024


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    width = len(weight)
    padded = triton.next_power_of_2(width)
    _rms_norm[(len(x),)](x, weight, out, eps, WIDTH=width, PADDED=padded, num_warps=8 if padded >= 4096 else 4)
    return out


def gate(gate_up: Tensor, spec: GateSpec) -> Tensor:
    """`gate_up` is [tokens, the gates and then the ups]."""
    num_tokens = len(gate_up)
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(num_tokens, width)
    _gate[num_tokens, triton.cdiv(width, _GATE_TILE)](
        gate_up,
        out,
        WIDTH=width,
        TILE=_GATE_TILE,
        SLOPE=float(spec.slope),
        CUBIC=float(spec.cubic),
        LIMIT=float(spec.limit) if math.isfinite(spec.limit) else None,
        UP_OFFSET=float(spec.up_offset),
    )
    return out


def rotate_and_append(
    qkv: Tensor,
    norms: QkNorms | None,
    rotation: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Tensor,
    positions: Tensor,
    value_norm: bool = False,
) -> Tensor:
    """Store each token's KV in its block, unless that is negative, and return the queries as [tokens, heads, dim].

    `rotation` is [tokens, cosines then sines]. `keys` and `values` are one layer's [blocks, slots, KV heads, dim].
    """
    _, block_size, num_kv_heads, head_dim = keys.shape
    num_heads = qkv.shape[1] // head_dim - 2 * num_kv_heads
    queries = qkv.new_empty(len(qkv), num_heads, head_dim)
    _rotate_and_append[(len(qkv),)](
        qkv,
        norms.query.weight if norms else None,
        norms.key.weight if norms else None,
        norms.query.eps if norms else 0.0,
        rotation,
        queries,
        keys,
        values,
        keys.stride(0),
        blocks,
        positions,
        VALUE_NORM=value_norm,
        BLOCK_SIZE=block_size,
        HEADS=num_heads,
        KV_HEADS=num_kv_heads,
        DIM=head_dim,
        PADDED_HEADS=triton.next_power_of_2(num_heads),
        PADDED_KV_HEADS=triton.next_power_of_2(num_kv_heads),
        PADDED_HALF=triton.next_power_of_2(head_dim // 2),
    )
    return queries


def rotate(heads: Tensor, norm: Norm | None, rotation: Tensor) -> Tensor:
    """Normalize and rotate the last dims of [tokens, heads, dim]: as many as `rotation` has."""
    num_tokens, num_heads, head_dim = heads.shape
    num_dims = rotation.shape[1]
    out = heads.clone()
    _rotate_heads[(num_tokens,)](
        heads,
        out,
        norm.weight if norm else None,
        norm.eps if norm else 0.0,
        rotation,
        HEADS=num_heads,
        STRIDE=head_dim,
        DIM=num_dims,
        PADDED_HEADS=triton.next_power_of_2(num_heads),
        PADDED_HALF=triton.next_power_of_2(num_dims // 2),
    )
    return out


def append_latent(
    latents: Tensor, norm: Norm, rotation: Tensor, keys: Tensor, blocks: Tensor, positions: Tensor
) -> None:
    """The arguments are like those of `rotate_and_append`."""
    width, num_dims = len(norm.weight), rotation.shape[1]
    _append_latent[(len(latents),)](
        latents,
        norm.weight,
        norm.eps,
        rotation,
        keys,
        keys.stride(0),
        blocks,
        positions,
        BLOCK_SIZE=keys.shape[1],
        WIDTH=width,
        PADDED=triton.next_power_of_2(width),
        DIM=num_dims,
        PADDED_HALF=triton.next_power_of_2(num_dims // 2),
    )


@triton.jit
def _rms_norm(x, weight, out, eps, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * WIDTH
    _normalize(x + start, out + start, weight, eps, WIDTH, PADDED)


@triton.jit
def _normalize(source, target, weight, eps, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)
    real = columns < WIDTH
    row = tl.load(source + columns, real, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row, 0) / WIDTH + eps)
    tl.store(target + columns, row * scale * tl.load(weight + columns, real, 0.0).to(tl.float32), real)


@triton.jit
def _gate(
    gate_up,
    out,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    real = columns < WIDTH
    gates = tl.load(gate_up + token * 2 * WIDTH + columns, real, 0.0).to(tl.float32)
    ups = tl.load(gate_up + (token * 2 + 1) * WIDTH + columns, real, 0.0).to(tl.float32)
    if LIMIT is not None:
        gates = tl.minimum(gates, LIMIT)
        ups = tl.maximum(tl.minimum(ups, LIMIT), -LIMIT)
    steepness = SLOPE + CUBIC * gates * gates
    tl.store(out + token * WIDTH + columns, gates / (1 + tl.exp(-gates * steepness)) * (ups + UP_OFFSET), real)


@triton.jit
def _rotate_and_append(
    qkv,
    query_norm,
    key_norm,
    eps,
    rotation,
    queries,
    keys,
    values,
    block_stride,
    blocks,
    positions,
    VALUE_NORM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_KV_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    qkv += token * (HEADS + 2 * KV_HEADS) * DIM
    rotation += token * DIM
    _rotate(qkv, queries + token * HEADS * DIM, query_norm, eps, rotation, HEADS, DIM, DIM, PADDED_HEADS, PADDED_HALF)
    block = tl.load(blocks + token).to(tl.int64)
    if block >= 0:
        slot = block * block_stride + tl.load(positions + token) % BLOCK_SIZE * (KV_HEADS * DIM)
        new_keys = qkv + HEADS * DIM
        _rotate(new_keys, keys + slot, key_norm, eps, rotation, KV_HEADS, DIM, DIM, PADDED_KV_HEADS, PADDED_HALF)
        heads = tl.arange(0, PADDED_KV_HEADS)[:, None]
        dims = tl.arange(0, 2 * PADDED_HALF)[None, :]
        real = (heads < KV_HEADS) & (dims < DIM)
        value = tl.load(new_keys + (KV_HEADS + heads) * DIM + dims, real, 0.0)
        if VALUE_NORM:
            wide = value.to(tl.float32)
            value = (wide * tl.rsqrt(tl.sum(wide * wide, 1)[:, None] / DIM + eps)).to(value.dtype)
        tl.store(values + slot + heads * DIM + dims, value, real)


@triton.jit
def _rotate_heads(
    heads,
    out,
    norm,
    eps,
    rotation,
    HEADS: tl.constexpr,
    STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    first = token * HEADS * STRIDE + STRIDE - DIM
    _rotate(
        heads + first, out + first, norm, eps, rotation + token * DIM, HEADS, STRIDE, DIM, PADDED_HEADS, PADDED_HALF
    )


@triton.jit
def _append_latent(
    latents,
    norm,
    eps,
    rotation,
    keys,
    block_stride,
    blocks,
    positions,
    BLOCK_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_HALF: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    block = tl.load(blocks + token).to(tl.int64)
    if block >= 0:
        latent = latents + token * (WIDTH + DIM)
        key = keys + block * block_stride + tl.load(positions + token) % BLOCK_SIZE * (WIDTH + DIM)
        _normalize(latent, key, norm, eps, WIDTH, PADDED)
        _rotate(latent + WIDTH, key + WIDTH, None, eps, rotation + token * DIM, 1, DIM, DIM, 1, PADDED_HALF)


@triton.jit
def _rotate(
    source,
    target,
    norm,
    eps,
    rotation,
    HEADS: tl.constexpr,
    STRIDE: tl.constexpr,  # from head to head
    DIM: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
):
    """Normalizes and rotates one token's heads. Element i of a head is paired with element i + DIM / 2."""
    heads = tl.arange(0, PADDED_HEADS)[:, None]
    pairs = tl.arange(0, PADDED_HALF)[None, :]
    is_pair = pairs < DIM // 2
    offsets = heads * STRIDE + pairs
    real = (heads < HEADS) & is_pair
    low = tl.load(source + offsets, real, 0.0).to(tl.float32)
    high = tl.load(source + offsets + DIM // 2, real, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / DIM + eps)
        low *= scale * tl.load(norm + pairs, is_pair, 0.0).to(tl.float32)
        high *= scale * tl.load(norm + pairs + DIM // 2, is_pair, 0.0).to(tl.float32)
    cos, sin = tl.load(rotation + pairs, is_pair, 0.0), tl.load(rotation + pairs + DIM // 2, is_pair, 0.0)
    tl.store(target + offsets, low * cos - high * sin, real)
    tl.store(target + offsets + DIM // 2, high * cos + low * sin, real)
