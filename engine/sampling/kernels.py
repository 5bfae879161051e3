"""The Triton kernels that edit logits and pick tokens, as picking.py describes.

Nothing is sorted. What top-k and top-p keep is all that reaches some threshold, which a program finds by bisection, in
one pass over its row for each halving. A row has one program, and sums in a fixed order, so its token does not depend
on the batch. Only the vocabulary's size is fixed, so each kernel is compiled once for a model.
"""

from enum import IntEnum

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from .picking import FAILED


class Setting(IntEnum):
    """The columns of `Settings`."""

    TEMPERATURE = 0  # 0 is greedy
    TOP_K = 1
    TOP_P = 2
    MIN_P = 3
    REPETITION = 4
    PRESENCE = 5
    FREQUENCY = 6
    COUNTS = 7  # which row of the counts is this row's, or NONE
    MASK = 8  # the same, of the masks
    UNIFORM = 9


Settings = NDArray[np.float64]  # [rows, settings]
NONE = -1
# A token's count is IN_OUTPUT for each time that the output has it, and IN_PROMPT more if it was seen before that.
IN_PROMPT, IN_OUTPUT = 1, 2

_EDIT_TILE, _PICK_TILE = 2048, 8192
_PICK_WARPS = 16
_NUM_SETTINGS = tl.constexpr(len(Setting))
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _REPETITION, _PRESENCE, _FREQUENCY, _COUNTS, _MASK, _UNIFORM = (
    tl.constexpr(setting.value) for setting in Setting
)
_FAILED, _IN_OUTPUT = tl.constexpr(FAILED), tl.constexpr(IN_OUTPUT)
_INFINITY = tl.constexpr(float("inf"))
_MAX_INT = tl.constexpr(2**31 - 1)


def edit(logits: Tensor, settings: Tensor, counts: Tensor, masks: Tensor) -> None:
    """Apply the penalties, and rule out the tokens whose bits in `masks` are 0. All tensors are contiguous."""
    num_rows, vocab_size = logits.shape
    _edit[num_rows, triton.cdiv(vocab_size, _EDIT_TILE)](
        logits, settings, counts, masks, VOCAB=vocab_size, TILE=_EDIT_TILE
    )


def pick(logits: Tensor, settings: Tensor, counts: Tensor) -> Tensor:
    """Each row's token, which is also counted. It overwrites the logits."""
    num_rows, vocab_size = logits.shape
    # In a tile smaller than the program, two threads would share a logit, and one could overwrite it too soon.
    tile = min(_PICK_TILE, max(32 * _PICK_WARPS, triton.next_power_of_2(vocab_size)))
    picks = logits.new_empty(num_rows, dtype=torch.int64)
    padded_tiles = max(2, triton.next_power_of_2(triton.cdiv(vocab_size, tile)))
    _pick[(num_rows,)](
        logits, settings, counts, picks, VOCAB=vocab_size, TILE=tile, PADDED_TILES=padded_tiles, num_warps=_PICK_WARPS
    )
    return picks


@triton.jit
def _edit(logits, settings, counts, masks, VOCAB: tl.constexpr, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    settings += row * _NUM_SETTINGS
    seat = tl.load(settings + _COUNTS).to(tl.int64)
    mask = tl.load(settings + _MASK).to(tl.int64)
    if (seat < 0) & (mask < 0):
        return
    tokens = tl.program_id(1) * TILE + tl.arange(0, TILE)
    real = tokens < VOCAB
    values = tl.load(logits + row * VOCAB + tokens, real, 0.0)
    if seat >= 0:
        count = tl.load(counts + seat * VOCAB + tokens, real, 0)
        repetition = tl.load(settings + _REPETITION).to(tl.float32)
        values = tl.where(count > 0, tl.where(values > 0, values / repetition, values * repetition), values)
        times = (count // _IN_OUTPUT).to(tl.float32)
        penalty = tl.load(settings + _PRESENCE).to(tl.float32) + tl.load(settings + _FREQUENCY).to(tl.float32) * times
        values -= tl.where(times > 0, penalty, 0.0)
    if mask >= 0:
        byte = tl.load(masks + mask * ((VOCAB + 7) // 8) + tokens // 8, real, 0).to(tl.int32)
        values -= tl.where((byte >> (tokens % 8)) & 1 == 0, _INFINITY, 0.0)  # which leaves a NaN to be seen
    tl.store(logits + row * VOCAB + tokens, values, real)


@triton.jit
def _pick(logits, settings, counts, picks, VOCAB: tl.constexpr, TILE: tl.constexpr, PADDED_TILES: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    settings += row * _NUM_SETTINGS
    peak, token = _find_peak(logits, VOCAB, TILE)
    if tl.abs(peak) == _INFINITY:
        tl.store(picks + row, _FAILED)
        return

    temperature = tl.load(settings + _TEMPERATURE).to(tl.float32)
    if temperature > 0:
        least_logit = tl.full([], -_INFINITY, tl.float32)
        top_k = tl.load(settings + _TOP_K)
        if top_k < VOCAB:
            least_logit = _threshold(logits, least_logit, peak, top_k, True, VOCAB, TILE)
        total = _overwrite_with_weights(logits, least_logit, peak, temperature, VOCAB, TILE)

        least_weight = tl.load(settings + _MIN_P).to(tl.float32)
        top_p = tl.load(settings + _TOP_P)
        if top_p < 1:
            # All the tokens under this bound together weigh less than 1 - top_p of the total.
            bound = ((1 - top_p) * total / VOCAB).to(tl.float32)
            heaviest = tl.full([], 1, tl.float32)
            nucleus = _threshold(logits, bound, heaviest, top_p * total, False, VOCAB, TILE)
            least_weight = tl.maximum(least_weight, nucleus)
        token = _draw(logits, least_weight, tl.load(settings + _UNIFORM), VOCAB, TILE, PADDED_TILES)

    tl.store(picks + row, token)
    seat = tl.load(settings + _COUNTS).to(tl.int64)
    if seat >= 0:
        tl.atomic_add(counts + seat * VOCAB + token, _IN_OUTPUT, sem="relaxed")


@triton.jit
def _find_peak(logits, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """The largest logit, and the first token that has it. A NaN counts as infinite."""
    peaks = tl.full([TILE], -_INFINITY, tl.float32)
    places = tl.full([TILE], 0, tl.int32)
    for first in range(0, VOCAB, TILE):
        tokens = first + tl.arange(0, TILE)
        values = tl.load(logits + tokens, tokens < VOCAB, -_INFINITY)
        values = tl.where(values == values, values, _INFINITY)
        places = tl.where(values > peaks, tokens, places)
        peaks = tl.maximum(peaks, values)
    peak = tl.max(peaks, 0)
    return peak, tl.min(tl.where(peaks == peak, places, VOCAB), 0)


@triton.jit
def _overwrite_with_weights(logits, least_logit, peak, temperature, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """The peak weighs 1. Returns the total."""
    sums = tl.full([TILE], 0, tl.float32)
    for first in range(0, VOCAB, TILE):
        tokens = first + tl.arange(0, TILE)
        values = tl.load(logits + tokens, tokens < VOCAB, -_INFINITY)
        weights = tl.where(values >= least_logit, tl.exp((values - peak) / temperature), 0.0)
        tl.store(logits + tokens, weights, tokens < VOCAB)
        sums += weights
    tl.debug_barrier()  # a thread may go on to read what another has stored
    return tl.sum(sums.to(tl.float64), 0)


@triton.jit
def _threshold(values, least, most, target, COUNTING: tl.constexpr, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """The largest value at which those that are at least as large reach `target`, by their number or by their sum.

    It lies from `least` to `most`, which is one of the values. Each pass halves the floats between the two, so there
    are at most 32. It also moves the new bound on to the nearest value, so there are usually about ten.
    """
    low = _ordered(least.to(tl.int32, bitcast=True))
    high = _ordered(most.to(tl.int32, bitcast=True))
    while low < high:
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)  # rounded up, with no overflow
        sums = tl.full([TILE], 0, tl.float32)
        above = tl.full([TILE], _MAX_INT, tl.int32)
        below = tl.full([TILE], -_MAX_INT, tl.int32)
        for first in range(0, VOCAB, TILE):
            tokens = first + tl.arange(0, TILE)
            tile = tl.load(values + tokens, tokens < VOCAB, -_INFINITY)
            keys = _ordered(tile.to(tl.int32, bitcast=True))
            reaches = keys >= middle
            sums += tl.where(reaches, 1.0 if COUNTING else tile, 0.0)
            above = tl.where(reaches, tl.minimum(above, keys), above)
            below = tl.where(reaches, below, tl.maximum(below, keys))
        if tl.sum(sums, 0) >= target:
            low = tl.min(above, 0)
        else:
            high = tl.max(below, 0)
    return _ordered(low).to(tl.float32, bitcast=True)


@triton.jit
def _ordered(bits):
    """A float's bits as an integer that sorts as the float does, or the reverse."""
    return bits ^ ((bits >> 31) & _MAX_INT)


@triton.jit
def _draw(weights, least_weight, uniform, VOCAB: tl.constexpr, TILE: tl.constexpr, PADDED_TILES: tl.constexpr):
    """Walk by whole tiles, and then within one."""
    tile_sums = tl.full([PADDED_TILES], 0, tl.float64)
    for first in range(0, VOCAB, TILE):
        tile_sum = tl.sum(_kept(weights, first, least_weight, VOCAB, TILE), 0)
        tile_sums = tl.where(tl.arange(0, PADDED_TILES) == first // TILE, tile_sum.to(tl.float64), tile_sums)
    target = uniform * tl.sum(tile_sums, 0)
    tile = _walk(tile_sums, target, PADDED_TILES)
    target -= tl.sum(tl.where(tl.arange(0, PADDED_TILES) < tile, tile_sums, 0.0), 0)
    return tile * TILE + _walk(_kept(weights, tile * TILE, least_weight, VOCAB, TILE).to(tl.float64), target, TILE)


@triton.jit
def _kept(weights, first, least_weight, VOCAB: tl.constexpr, TILE: tl.constexpr):
    tokens = first + tl.arange(0, TILE)
    tile = tl.load(weights + tokens, tokens < VOCAB, 0.0)
    return tl.where(tile >= least_weight, tile, 0.0)


@triton.jit
def _walk(weights, target, COUNT: tl.constexpr):
    """The first index at which the running sum passes `target`. However the sums round, its weight is not 0."""
    indices = tl.arange(0, COUNT)
    last = tl.max(tl.where(weights > 0, indices, 0), 0)
    return tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) > target), indices, last), 0)
