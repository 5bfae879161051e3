"""Paged attention in Triton, for any block size, number format, grouping of heads and window, in prefill and decode.

A program takes one KV head of one row, and a tile of the (token, query head) pairs that read it, so a group of heads
loads its keys once. It loads only slots that one of those pairs may see: the others may hold anything, NaN included.
When that makes too few programs to fill the GPU, each tile's keys are split among several, and a second kernel merges
their results. The kernel is compiled twice for a model, with a small tile and a large one, and never for a length.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...model.spec import AttentionSpec
from . import device
from .inputs import Rows
from .quantized import Coding, hadamard, widen

_MAX_SPLITS = 64
_MIN_SPLIT_KEYS = 128
_PROGRAMS_PER_MULTIPROCESSOR = 2
_NO_WINDOW = 1 << 30
_CENTER_SCALE = tl.constexpr(64.0)
_LOG2_E = tl.constexpr(math.log2(math.e))
_UNQUANTIZED = {"BITS": 0, "FLOATING": False, "HADAMARD": 0}


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    rows: Rows,
    spec: AttentionSpec,
    coding: Coding | None = None,
    sink_logits: Tensor | None = None,
) -> Tensor:
    num_tokens, num_heads, _ = queries.shape
    head_dim = spec.value_dim
    tail_dim = spec.head_dim - head_dim  # what a key has after a latent
    _, block_size, num_kv_heads, _ = keys.shape
    num_rows, table_width = rows.tables.shape
    group = num_heads // num_kv_heads
    padded_dim = max(16, triton.next_power_of_2(head_dim))
    window = min(spec.window or _NO_WINDOW, _NO_WINDOW)

    # The tiles fit the 99 KiB of shared memory that the smallest GPUs since Ampere have.
    key_tile = min(64, 8192 // padded_dim) if queries.itemsize == 2 else 16  # float32 has no tensor cores to feed
    if rows.most_tokens == 1 or padded_dim > 256:
        pair_tile = 16
    elif coding:  # a pair then has two queries
        pair_tile = key_tile
    else:
        pair_tile = 2 * key_tile

    num_busy_programs = num_kv_heads * max(num_rows, num_tokens * group // pair_tile)
    num_splits = min(
        triton.cdiv(_PROGRAMS_PER_MULTIPROCESSOR * device.num_multiprocessors(), num_busy_programs),
        triton.cdiv(min(table_width * block_size, window + spec.sink_tokens), _MIN_SPLIT_KEYS),
        _MAX_SPLITS,
    )
    out = queries.new_empty(num_tokens, num_heads, head_dim)
    num_parts = num_tokens * num_heads * num_splits if num_splits > 1 else 1
    parts = queries.new_empty(num_parts, head_dim, dtype=torch.float32)
    log_weights = queries.new_empty(num_parts, dtype=torch.float32)
    _attend[triton.cdiv(rows.most_tokens * group, pair_tile) * num_splits, num_kv_heads, num_rows](
        queries,
        keys,
        values,
        keys.stride(0),
        rows.starts,
        rows.lengths,
        rows.tables,
        table_width,
        window,
        out,
        parts,
        log_weights,
        num_splits,
        sink_logits,
        coding.scales if coding else None,
        coding.statistics if coding else None,
        coding.rope_table if coding else None,
        len(coding.rope_table) if coding else None,
        **(coding.constants if coding else _UNQUANTIZED),
        SCALE=math.log2(math.e) / spec.score_divisor,
        SINKS=min(spec.sink_tokens, _NO_WINDOW),
        BLOCK_SIZE=block_size,
        KV_HEADS=num_kv_heads,
        GROUP=group,
        DIM=head_dim,
        PADDED_DIM=padded_dim,
        TAIL=tail_dim,
        PADDED_TAIL=max(16, triton.next_power_of_2(tail_dim)),
        PAIR_TILE=pair_tile,
        KEY_TILE=key_tile,
        num_warps=8 if pair_tile >= 64 else 4,
        # The loads from the table take half of the stages, so it takes 5 to have two tiles of keys in flight.
        num_stages=5 if queries.itemsize == 2 and padded_dim <= 128 and not coding else 3,
    )
    if num_splits > 1:
        _merge[(num_tokens * num_heads,)](
            parts, log_weights, num_splits, out, DIM=head_dim, PADDED_DIM=padded_dim, MAX_SPLITS=_MAX_SPLITS
        )
    return out


@triton.jit(do_not_specialize=["width", "window", "num_splits"])
def _attend(
    queries,
    keys,
    values,
    block_stride,
    starts,
    lengths,
    tables,
    width,
    window,
    out,
    parts,
    log_weights,
    num_splits,
    sink_logits,
    scales,
    statistics,
    rope_table,
    num_positions,
    BITS: tl.constexpr,  # 0 unless KV is quantized
    FLOATING: tl.constexpr,
    HADAMARD: tl.constexpr,
    SCALE: tl.constexpr,
    SINKS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TAIL: tl.constexpr,  # the dims that queries and keys have after the first DIM
    PADDED_TAIL: tl.constexpr,
    PAIR_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
):
    first_pair = tl.program_id(0) // num_splits * PAIR_TILE
    split = tl.program_id(0) % num_splits
    kv_head = tl.program_id(1)
    row = tl.program_id(2)
    first_token = tl.load(starts + row)
    num_tokens = tl.load(starts + row + 1) - first_token
    if first_pair >= num_tokens * GROUP:
        return
    length = tl.load(lengths + row)
    pairs = first_pair + tl.arange(0, PAIR_TILE)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    positions = length - num_tokens + pairs // GROUP
    heads = ((first_token + pairs // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + pairs % GROUP  # of all tokens
    is_pair = positions < length
    real = is_pair[:, None] & (dims < DIM)
    query = tl.load(queries + heads[:, None] * (DIM + TAIL) + dims, real, 0.0)
    if TAIL:
        tail_dims = tl.arange(0, PADDED_TAIL)[None, :]
        tails = queries + heads[:, None] * (DIM + TAIL) + DIM + tail_dims
        query_tail = tl.load(tails, is_pair[:, None] & (tail_dims < TAIL), 0.0)
    if BITS:  # backends/codec.py explains these
        statistics += kv_head * 3 * DIM
        low, high = dims % (DIM // 2), dims % (DIM // 2) + DIM // 2
        partner = tl.load(queries + heads[:, None] * DIM + (dims + DIM // 2) % DIM, real, 0.0)
        center_high = tl.load(statistics + DIM + high) * tl.where(dims < DIM // 2, 1.0, -1.0)
        # Float16 could not hold a large center times a large query.
        center_query = query * tl.load(statistics + DIM + low) + partner * center_high
        center_query = (center_query / _CENTER_SCALE).to(query.dtype)
        apart = tl.load(statistics + dims, dims < DIM, 0.0) - tl.load(statistics + DIM + dims, dims < DIM, 0.0)
        first_extra = tl.sum(query * apart * tl.load(rope_table + low), 1)[:, None]
        query = hadamard((query / tl.load(statistics + 2 * DIM + low)).to(query.dtype), HADAMARD).to(query.dtype)

    # The keys that the tile sees, and this program's share of them. The sinks count as if they came just before the
    # window, so the blocks in between are never read.
    window_start = tl.maximum(length - num_tokens + first_pair // GROUP + 1 - window, 0)
    gap = tl.maximum(window_start - SINKS, 0)
    begin = gap
    end = tl.minimum(length - num_tokens + (first_pair + PAIR_TILE - 1) // GROUP + 1, length)
    share = tl.cdiv(end - begin, num_splits * KEY_TILE) * KEY_TILE
    begin += split * share
    end = tl.minimum(begin + share, end)

    # A running softmax in base 2. The peak starts finite, so that a pair which sees no key here gives 0 and not NaN.
    peak = tl.full([PAIR_TILE], -1e30, tl.float32)
    total = tl.full([PAIR_TILE], 0, tl.float32)
    mixed = tl.full([PAIR_TILE, PADDED_DIM], 0, tl.float32)
    if sink_logits is not None:  # the first split starts as if it had seen one key
        peak = tl.where(split == 0, tl.load(sink_logits + kv_head * GROUP + pairs % GROUP) * _LOG2_E, peak)
        total = tl.where(split == 0, total + 1, total)
    for first_key in range(begin, end, KEY_TILE):
        seen = first_key + tl.arange(0, KEY_TILE)
        is_key = seen < end
        if SINKS:
            seen = tl.where(seen < window_start, seen - gap, seen)
        blocks = tl.load(tables + row * width + seen // BLOCK_SIZE, is_key, 0).to(tl.int64)
        vectors = seen % BLOCK_SIZE * KV_HEADS + kv_head
        written = is_key[:, None] & (dims < DIM)
        if BITS:
            slots = blocks * block_stride + vectors * (DIM * BITS // 8)
            key_scales = scales + blocks * (block_stride // 2) + vectors
            key = widen(keys + slots, key_scales, is_key, BITS, FLOATING, DIM, PADDED_DIM).to(query.dtype)
            rotation = tl.load(rope_table + seen[:, None] * DIM + dims, written & (seen < num_positions)[:, None], 0.0)
            scores = tl.dot(center_query, tl.trans(rotation), input_precision="ieee") * _CENTER_SCALE
            scores += tl.where(seen[None, :] == 0, first_extra, 0.0)
            scores = tl.dot(query, tl.trans(key), scores, input_precision="ieee")
        else:
            slots = (blocks * block_stride + vectors * (DIM + TAIL))[:, None]
            key = tl.load(keys + slots + dims, written, 0.0)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            if TAIL:
                key_tail = tl.load(keys + slots + DIM + tail_dims, is_key[:, None] & (tail_dims < TAIL), 0.0)
                scores = tl.dot(query_tail, tl.trans(key_tail), scores, input_precision="ieee")
        distance = positions[:, None] - seen[None, :]
        # A share is whole tiles, so a key past `end` is also past every real pair's position.
        near = distance < window
        if SINKS:
            near |= (seen < SINKS)[None, :]
        scores = tl.where((distance >= 0) & near, scores * SCALE, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        if BITS:
            value_scales = key_scales + BLOCK_SIZE * KV_HEADS
            value = widen(values + slots, value_scales, is_key, BITS, FLOATING, DIM, PADDED_DIM).to(query.dtype)
        elif TAIL:  # a latent is both
            value = key
        else:
            value = tl.load(values + slots + dims, written, 0.0)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee")
        total = total * fade + tl.sum(weights, 1)
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)
    mixed /= total[:, None]
    if BITS:
        mixed = hadamard(mixed.to(query.dtype), HADAMARD)
    if num_splits == 1:
        tl.store(out + heads[:, None] * DIM + dims, mixed, real)
    else:
        part = heads * num_splits + split
        tl.store(parts + part[:, None] * DIM + dims, mixed, real)
        tl.store(log_weights + part, peak + tl.log2(total), is_pair)


@triton.jit(do_not_specialize=["num_splits"])
def _merge(parts, log_weights, num_splits, out, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, MAX_SPLITS: tl.constexpr):
    head = tl.program_id(0).to(tl.int64)
    splits = tl.arange(0, MAX_SPLITS)
    dims = tl.arange(0, PADDED_DIM)
    part = head * num_splits + splits
    is_split = splits < num_splits
    logs = tl.load(log_weights + part, is_split, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    mixed = tl.load(parts + part[:, None] * DIM + dims[None, :], is_split[:, None] & (dims < DIM)[None, :], 0.0)
    tl.store(out + head * DIM + dims, tl.sum(mixed * weights[:, None], 0) / tl.sum(weights, 0), dims < DIM)
