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
from ..base import QkNorms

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
        BLOCK_SIZE=block_size,
        HEADS=num_heads,
        KV_HEADS=num_kv_heads,
        DIM=head_dim,
        PADDED_HEADS=triton.next_power_of_2(num_heads),
        PADDED_KV_HEADS=triton.next_power_of_2(num_kv_heads),
        PADDED_HALF=triton.next_power_of_2(head_dim // 2),
    )
    return queries


@triton.jit
def _rms_norm(x, weight, out, eps, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    real = columns < WIDTH
    row = tl.load(x + offsets, real, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row, 0) / WIDTH + eps)
    tl.store(out + offsets, row * scale * tl.load(weight + columns, real, 0.0).to(tl.float32), real)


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
    _rotate(qkv, queries + token * HEADS * DIM, query_norm, eps, rotation, HEADS, DIM, PADDED_HEADS, PADDED_HALF)
    block = tl.load(blocks + token).to(tl.int64)
    if block >= 0:
        slot = block * block_stride + tl.load(positions + token) % BLOCK_SIZE * (KV_HEADS * DIM)
        _rotate(qkv + HEADS * DIM, keys + slot, key_norm, eps, rotation, KV_HEADS, DIM, PADDED_KV_HEADS, PADDED_HALF)
        columns = tl.arange(0, PADDED_KV_HEADS * 2 * PADDED_HALF)
        real = columns < KV_HEADS * DIM
        tl.store(values + slot + columns, tl.load(qkv + (HEADS + KV_HEADS) * DIM + columns, real), real)


@triton.jit
def _rotate(
    source,
    target,
    norm,
    eps,
    rotation,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_HALF: tl.constexpr,
):
    """Normalizes and rotates one token's heads. Element i of a head is paired with element i + DIM / 2."""
    heads = tl.arange(0, PADDED_HEADS)[:, None]
    pairs = tl.arange(0, PADDED_HALF)[None, :]
    is_pair = pairs < DIM // 2
    offsets = heads * DIM + pairs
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
