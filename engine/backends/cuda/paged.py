"""Paged attention in Triton, for any block size, number format, grouping of heads and window, in prefill and decode.

A program takes one KV head of one row, and a tile of the (token, query head) pairs that read it, so a group of heads
loads its keys once. It loads only slots that one of those pairs may see: the others may hold anything, NaN included.
When that makes too few programs to fill the GPU, or too long a walk for one, each tile's keys are split among several,
and a second kernel folds their results together. The kernel is compiled twice for a model, with a small tile and a
large one, and never for a length.

With `invariant`, a token's bits depend on nothing else in the batch. There is then one size of tile, and keys are
summed in *segments* that begin at fixed positions. Segments are folded in order, by one program or from one each.

A row may also be attended to a `Piece` at a time, with its softmax carried from each launch to the next.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...model.spec import AttentionSpec
from . import device
from .inputs import Rows
from .quantized import Coding, hadamard, widen
from .tiles import UNTUNED, Tile, Tuner

_MAX_SPLITS = 64
_MIN_SPLIT_KEYS = 128
_MAX_SPLIT_KEYS = 4096  # of a decoding row, unless that would make too many splits
_SEGMENT_KEYS = 512
_MAX_KEY_TILE = 64
_MAX_PARTS = 8192  # tokens times splits, which bounds the memory between the two kernels
_PROGRAMS_PER_MULTIPROCESSOR = 2
_NO_WINDOW = 1 << 30
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that a pair which sees no key gives 0 and not NaN
_CENTER_SCALE = tl.constexpr(64.0)
_LOG2_E = tl.constexpr(math.log2(math.e))
_UNQUANTIZED = {"BITS": 0, "FLOATING": False, "HADAMARD": 0}


class _Splits(NamedTuple):
    number: int
    min_keys: int  # in each, so a short row leaves most of them empty


class Softmax(NamedTuple):
    """The running softmax of each (token, head) pair, in float32."""

    mixed: Tensor  # [pairs, dim]
    peaks_and_totals: Tensor  # [pairs, 2]

    @classmethod
    def of_no_keys(cls, num_pairs: int, value_dim: int) -> "Softmax":
        peaks_and_totals = torch.zeros(num_pairs, 2, device=device.DEVICE)
        peaks_and_totals[:, 0] = _NO_PEAK.value
        return cls(peaks_and_totals.new_zeros(num_pairs, value_dim), peaks_and_totals)


class Piece(NamedTuple):
    """Some of one row's positions, whose blocks are all that `keys` and `values` have, in order."""

    start: int  # a multiple of `piece_multiple`, as `end` is unless the row ends there
    end: int
    softmax: Softmax  # which the launch brings up to date. Its result is that of all the pieces so far


def piece_multiple(block_size: int) -> int:
    """Pieces that are cut there keep an invariant attention's bits."""
    return math.lcm(block_size, _SEGMENT_KEYS, _MAX_KEY_TILE)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    rows: Rows,
    spec: AttentionSpec,
    coding: Coding | None = None,
    sink_logits: Tensor | None = None,
    invariant: bool = False,
    tuner: Tuner = UNTUNED,
    piece: Piece | None = None,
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
    key_tile = (
        min(_MAX_KEY_TILE, 8192 // padded_dim) if queries.itemsize == 2 else 16
    )  # float32 has no tensor cores to feed
    if padded_dim > 256 or (rows.most_tokens == 1 and not invariant):
        pair_tile = 16
    elif coding or invariant:  # a pair then has two queries, or two sums
        pair_tile = key_tile
    else:
        pair_tile = 2 * key_tile

    num_keys = table_width * block_size
    if piece is not None:  # the bus is slower than a program for each KV head
        splits = _Splits(1, 0)
    elif invariant:
        splits = _by_segment(num_keys, num_tokens, can_split=rows.most_tokens == 1 and not coding)
    else:
        num_programs = num_kv_heads * max(num_rows, num_tokens * group // pair_tile)
        splits = _by_load(min(num_keys, window + spec.sink_tokens), num_tokens, num_programs, rows.most_tokens == 1)
    num_splits = splits.number

    def launch(tile: Tile) -> Tensor:
        out = queries.new_empty(num_tokens, num_heads, head_dim)
        num_parts = num_tokens * num_heads * num_splits if num_splits > 1 else 1
        parts = piece.softmax.mixed if piece else queries.new_empty(num_parts, head_dim, dtype=torch.float32)
        peaks_and_totals = piece.softmax.peaks_and_totals if piece else parts.new_empty(num_parts, 2)
        _attend[triton.cdiv(rows.most_tokens * group, tile.size) * num_splits, num_kv_heads, num_rows](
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
            peaks_and_totals,
            num_splits,
            splits.min_keys,
            piece.start if piece else 0,
            piece.end if piece else 0,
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
            PAIR_TILE=tile.size,
            KEY_TILE=key_tile,
            SEGMENT=_SEGMENT_KEYS if invariant else 0,
            IN_PIECES=piece is not None,
            enable_fp_fusion=not invariant,  # or the two kernels might round a fold differently
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
        )
        if num_splits > 1:
            _merge[(num_tokens * num_heads,)](
                parts, peaks_and_totals, num_splits, out, DIM=head_dim, PADDED_DIM=padded_dim, enable_fp_fusion=False
            )
        return out

    # The loads from the table take half of the stages, so it takes 5 to have two tiles of keys in flight.
    num_stages = 5 if queries.itemsize == 2 and padded_dim <= 128 and not coding else 3
    default = Tile(pair_tile, 8 if pair_tile >= 64 else 4, num_stages)
    if piece is not None:  # it must be launched only once. It has no table, so half the stages hold as many keys
        return launch(default._replace(num_stages=(num_stages + 1) // 2))
    can_reshape = pair_tile >= 64 and num_splits == 1 and not invariant  # where splits begin follows the pairs' tile
    sizes = (num_heads, spec.head_dim, *keys.shape[1:], spec.window, rows.most_tokens == 1)
    shape = ("attend", queries.dtype, sizes, coding.codec.bits if coding else 0, invariant, can_reshape)
    return tuner.launch(shape, _tiles(default, can_reshape), launch)


def _tiles(default: Tile, can_reshape: bool) -> list[Tile]:
    """The tile of keys is not among the choices, since it orders the sums."""
    reshaped = [Tile(size, 4, default.num_stages) for size in (default.size // 2, default.size) if can_reshape]
    restaged = [default._replace(num_stages=each) for each in (3, 5, 7) if each != default.num_stages]
    return [default, *reshaped, *restaged]


def _by_load(num_keys: int, num_tokens: int, num_programs: int, is_decode: bool) -> _Splits:
    """Enough splits to fill the GPU, and enough that no stream waits while a few programs walk one long context."""
    to_fill = min(
        triton.cdiv(_PROGRAMS_PER_MULTIPROCESSOR * device.num_multiprocessors(), num_programs),
        triton.cdiv(num_keys, _MIN_SPLIT_KEYS),
        _MAX_SPLITS,
    )
    to_shorten = min(triton.cdiv(num_keys, _MAX_SPLIT_KEYS), _MAX_PARTS // num_tokens, _MAX_SPLITS)
    if is_decode and to_shorten > to_fill:
        return _Splits(to_shorten, _MAX_SPLIT_KEYS // to_fill)
    return _Splits(to_fill, 0)


def _by_segment(num_keys: int, num_tokens: int, can_split: bool) -> _Splits:
    """A split for each segment, or else one for all. Both give the same bits."""
    num_segments = triton.cdiv(num_keys, _SEGMENT_KEYS)
    return _Splits(num_segments if can_split and num_tokens * num_segments <= _MAX_PARTS else 1, 0)


@triton.jit(do_not_specialize=["width", "window", "num_splits", "min_share", "piece_start", "piece_end"])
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
    peaks_and_totals,
    num_splits,
    min_share,
    piece_start,
    piece_end,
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
    SEGMENT: tl.constexpr,  # 0 unless it is invariant
    IN_PIECES: tl.constexpr,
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

    # Tiles of keys begin at multiples of their size. The walk leaves out the gap between the sinks and the window:
    #
    #   positions   | sinks |  gap  | window |
    #   the walk    | sinks | window |
    first_position = length - num_tokens + first_pair // GROUP
    end = tl.minimum(length - num_tokens + (first_pair + PAIR_TILE - 1) // GROUP + 1, length)
    window_start = tl.maximum(first_position + 1 - window, 0)
    sinks_end: tl.constexpr = (SINKS + KEY_TILE - 1) // KEY_TILE * KEY_TILE
    gap = tl.maximum(window_start // KEY_TILE * KEY_TILE - sinks_end, 0)
    if IN_PIECES:
        first = _walked(piece_start, sinks_end, gap)
        last = _walked(tl.minimum(piece_end, end), sinks_end, gap)
    elif SEGMENT:
        first = _walked(split * SEGMENT, sinks_end, gap)
        last = _walked(tl.where(num_splits == 1, end, tl.minimum((split + 1) * SEGMENT, end)), sinks_end, gap)
    else:
        share = tl.cdiv(tl.maximum(tl.cdiv(end - gap, num_splits), min_share), KEY_TILE) * KEY_TILE
        first = split * share
        last = tl.minimum(first + share, end - gap)
    part = heads * num_splits + split
    if (split > 0) & (first >= last):
        tl.store(peaks_and_totals + 2 * part + 1, 0.0, is_pair)
        return

    peak, total, mixed = _no_keys(PAIR_TILE, PADDED_DIM)
    if IN_PIECES:
        past_peak = tl.load(peaks_and_totals + 2 * part, is_pair, _NO_PEAK)
        past_total = tl.load(peaks_and_totals + 2 * part + 1, is_pair, 0.0)
        past_mixed = tl.load(parts + part[:, None] * DIM + dims, real, 0.0)
    elif SEGMENT:
        past_peak, past_total, past_mixed = _no_keys(PAIR_TILE, PADDED_DIM)
    if SEGMENT:
        segment = split + piece_start // SEGMENT
    if sink_logits is not None:  # the first split starts as if it had seen one key
        is_first = split + piece_start == 0
        peak = tl.where(is_first, tl.load(sink_logits + kv_head * GROUP + pairs % GROUP) * _LOG2_E, peak)
        total = tl.where(is_first, total + 1, total)
    for place in range(first, last, KEY_TILE):
        first_key = place + tl.where(place < sinks_end, 0, gap)
        if SEGMENT:  # noqa: SIM102  the outer test is the compiler's
            if first_key // SEGMENT != segment:
                segment = first_key // SEGMENT
                past_peak, past_total, past_mixed = _fold(past_peak, past_total, past_mixed, peak, total, mixed)
                peak, total, mixed = _no_keys(PAIR_TILE, PADDED_DIM)
        seen = first_key + tl.arange(0, KEY_TILE)
        is_key = (seen < end) & ((seen >= window_start) | (seen < SINKS))
        if IN_PIECES:
            blocks = ((seen - piece_start) // BLOCK_SIZE).to(tl.int64)
        else:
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
        # The scores stay out of the branch, or the compiler would pass them on through shared memory.
        mask = tl.full([PAIR_TILE, KEY_TILE], 0, tl.float32)
        if (first_key + KEY_TILE - 1 > first_position) | (end - first_key > window):  # or each pair sees every key
            distance = positions[:, None] - seen[None, :]
            is_visible = (distance >= 0) & ((distance < window) | (seen < SINKS)[None, :])
            mask = tl.where(is_visible, 0.0, float("-inf"))
        scores = scores * SCALE + mask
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

    if IN_PIECES or SEGMENT:
        peak, total, mixed = _fold(past_peak, past_total, past_mixed, peak, total, mixed)
    if IN_PIECES:
        tl.debug_barrier()  # every thread has loaded what is about to be overwritten
        _store_part(parts, peaks_and_totals, part, dims, peak, total, mixed, is_pair, DIM)
    if BITS:  # in 16 bits, which could not hold the sums as they are
        mixed = hadamard(_mean(total, mixed).to(query.dtype), HADAMARD) * total[:, None]
    if num_splits == 1:
        tl.store(out + heads[:, None] * DIM + dims, _mean(total, mixed), real)
    else:
        _store_part(parts, peaks_and_totals, part, dims, peak, total, mixed, is_pair, DIM)


@triton.jit
def _store_part(parts, peaks_and_totals, part, dims, peak, total, mixed, is_pair, DIM: tl.constexpr):
    tl.store(parts + part[:, None] * DIM + dims, mixed, is_pair[:, None] & (dims < DIM))
    tl.store(peaks_and_totals + 2 * part, peak, is_pair)
    tl.store(peaks_and_totals + 2 * part + 1, total, is_pair)


@triton.jit(do_not_specialize=["num_splits"])
def _merge(parts, peaks_and_totals, num_splits, out, DIM: tl.constexpr, PADDED_DIM: tl.constexpr):
    head = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    peak, total, mixed = _no_keys(1, PADDED_DIM)
    for split in tl.range(0, num_splits, num_stages=4):
        part = head * num_splits + split
        part_total = tl.load(peaks_and_totals + 2 * part + 1)
        has_keys = part_total != 0
        part_peak = tl.load(peaks_and_totals + 2 * part, has_keys, _NO_PEAK)
        part_mixed = tl.load(parts + part[:, None] * DIM + dims, has_keys[:, None] & (dims < DIM), 0.0)
        peak, total, mixed = _fold(peak, total, mixed, part_peak, part_total, part_mixed)
    tl.store(out + head[:, None] * DIM + dims, _mean(total, mixed), dims < DIM)


@triton.jit
def _walked(position, sinks_end, gap):
    return tl.where(position <= sinks_end, position, tl.maximum(position - gap, sinks_end))


@triton.jit
def _no_keys(PAIRS: tl.constexpr, PADDED_DIM: tl.constexpr):
    """A running softmax in base 2: the peak score, the total of the weights, and the weighted sum of the values."""
    total = tl.full([PAIRS], 0, tl.float32)
    return total + _NO_PEAK, total, tl.full([PAIRS, PADDED_DIM], 0, tl.float32)


@triton.jit
def _fold(peak, total, mixed, later_peak, later_total, later_mixed):
    """Joins two running softmaxes. One that has seen no key changes no bit of the other."""
    new_peak = tl.maximum(peak, later_peak)
    fade = tl.exp2(peak - new_peak)
    later_fade = tl.exp2(later_peak - new_peak)
    return new_peak, total * fade + later_total * later_fade, mixed * fade[:, None] + later_mixed * later_fade[:, None]


@triton.jit
def _mean(total, mixed):
    return mixed / tl.where(total == 0, 1.0, total)[:, None]
