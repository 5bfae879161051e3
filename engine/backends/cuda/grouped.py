"""The products that cuBLAS cannot do, in Triton: those of experts, and those of quantized weights.

A *choice* is one token with one of its experts, and has a row of the result. Choices are sorted by expert on the
device, and a program takes a tile of one expert's. The host never learns how many each expert has: it launches enough
programs for any outcome, and those left over return at once.

Quantized weights are widened in registers, and multiplied in the activations' type. But where arithmetic is the limit
and the card can, FP8 weights are multiplied as they are, by activations rounded to FP8 a part of a row at a time.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...model.formats import CHUNK, Format
from ..base import Weight
from ..codec import FP8_MAX
from ..coded import Coded, zero_point_step
from . import device
from .tiles import UNTUNED, Tile, Tuner

_FEW_ROWS, _MANY_ROWS = 16, 64  # in a tile: where memory is the limit, and where arithmetic is
# Of outputs, each of which is summed on its own.
_TILES_FOR_FEW_ROWS = (Tile(64, 4, 3), Tile(32, 4, 4), Tile(64, 4, 5), Tile(128, 4, 4))
_TILES_FOR_MANY_ROWS = (Tile(128, 4, 3), Tile(256, 8, 3), Tile(128, 4, 4), Tile(128, 8, 3))
_FP8_MAX = tl.constexpr(FP8_MAX)


class Groups(NamedTuple):
    choices: Tensor  # sorted by expert
    starts: Tensor  # [experts + 1]: where each expert's are among them


def group(chosen_experts: Tensor, num_experts: int) -> Groups:
    experts, choices = chosen_experts.flatten().sort()
    every_expert = torch.arange(num_experts + 1, device=experts.device)
    return Groups(choices, torch.searchsorted(experts, every_expert, out_int32=True))


def linear(x: Tensor, matrix: Weight, groups: Groups | None, invariant: bool = False, tuner: Tuner = UNTUNED) -> Tensor:
    """[choices, outputs], in the order of the tokens. `x` has a row for each token, or for each choice.

    Without `groups` there is one matrix, which each token chooses. If `invariant`, a row's bits depend on no other.
    """
    *_, num_outputs, num_inputs = matrix.data.shape
    num_experts = 1 if groups is None else matrix.data.shape[0]
    num_choices = len(x) if groups is None else len(groups.choices)
    has_few_rows = num_choices <= _FEW_ROWS * num_experts
    row_tile = _FEW_ROWS if has_few_rows and not invariant else _MANY_ROWS  # it picks the instructions that add
    most_tiles = num_choices // row_tile + min(num_experts, num_choices)
    is_fp8 = isinstance(matrix.data, Coded) and matrix.data.format is Format.FP8

    def launch(tile: Tile) -> Tensor:
        out = x.new_empty(num_choices, num_outputs)
        _multiply[most_tiles, triton.cdiv(num_outputs, tile.size)](
            x=x.contiguous(),
            biases=matrix.bias,
            sorted_choices=None if groups is None else groups.choices,
            starts=None if groups is None else groups.starts,
            num_choices=num_choices,
            out=out,
            CHOICES_PER_ROW=num_choices // len(x),
            EXPERTS=num_experts,
            PADDED_EXPERTS=triton.next_power_of_2(num_experts),
            OUTPUTS=num_outputs,
            INPUTS=num_inputs,
            FP8_PRODUCTS=is_fp8 and row_tile == _MANY_ROWS and x.itemsize == 2 and device.multiplies_fp8(),
            ROW_TILE=row_tile,
            OUTPUT_TILE=tile.size,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            **_weight_arguments(matrix, input_tile=128 // x.itemsize),
        )
        return out

    coding = (matrix.data.format.value, matrix.data.group_size) if isinstance(matrix.data, Coded) else None
    shape = ("multiply", x.dtype, matrix.data.shape, coding, row_tile, has_few_rows)
    return tuner.launch(shape, _TILES_FOR_FEW_ROWS if has_few_rows else _TILES_FOR_MANY_ROWS, launch)


def _weight_arguments(matrix: Weight, input_tile: int) -> dict[str, object]:
    data = matrix.data
    if not isinstance(data, Coded):
        unquantized = {"words": None, "input_order": None, "BITS": 0, "FLOATING": False, "ZERO_STEP": 0.0, "GROUP": 0}
        return {"weights": data, "DEPTH": data.shape[-1], "INPUT_TILE": input_tile, **unquantized}
    return {
        "weights": data.codes,
        "words": data.groups,
        "input_order": data.input_order,
        "BITS": data.format.bits,
        "FLOATING": data.format.floating,
        "ZERO_STEP": zero_point_step(data.format),
        "GROUP": data.group_size,
        "DEPTH": data.depth,
        "INPUT_TILE": CHUNK if data.group_size % input_tile else input_tile,  # so that it lies in one group
    }


@triton.jit(do_not_specialize=["num_choices"])
def _multiply(
    x,
    weights,
    words,
    input_order,
    biases,
    sorted_choices,
    starts,
    num_choices,
    out,
    CHOICES_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,  # 0 unless the weights are quantized
    FLOATING: tl.constexpr,
    ZERO_STEP: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    FP8_PRODUCTS: tl.constexpr,
    ROW_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
):
    if starts is None:
        if tl.program_id(0) * ROW_TILE >= num_choices:
            return
        expert = tl.full([], 0, tl.int32)
        choices = tl.program_id(0).to(tl.int64) * ROW_TILE + tl.arange(0, ROW_TILE)
        is_choice = choices < num_choices
    else:
        experts = tl.arange(0, PADDED_EXPERTS)
        counts = tl.load(starts + experts + 1, experts < EXPERTS, 0) - tl.load(starts + experts, experts < EXPERTS, 0)
        num_tiles = (counts + ROW_TILE - 1) // ROW_TILE
        is_earlier = tl.cumsum(num_tiles, 0) <= tl.program_id(0)
        expert = tl.sum(is_earlier.to(tl.int32), 0)
        if expert >= EXPERTS:
            return
        tile = tl.program_id(0) - tl.sum(tl.where(is_earlier, num_tiles, 0), 0)
        places = tl.load(starts + expert) + tile * ROW_TILE + tl.arange(0, ROW_TILE)
        is_choice = places < tl.load(starts + expert + 1)
        choices = tl.load(sorted_choices + places, is_choice, 0)
    outputs = tl.program_id(1) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    is_output = outputs < OUTPUTS
    weight_rows = expert.to(tl.int64) * OUTPUTS + outputs

    sums = tl.full([ROW_TILE, OUTPUT_TILE], 0, tl.float32)
    for first in range(0, DEPTH, INPUT_TILE):
        columns = first + tl.arange(0, INPUT_TILE)[None, :]
        inputs = columns
        if input_order is not None:
            inputs = tl.load(input_order + expert * DEPTH + columns, columns < DEPTH, INPUTS)
        is_left = is_choice[:, None] & (inputs < INPUTS)
        left = tl.load(x + (choices // CHOICES_PER_ROW)[:, None] * INPUTS + inputs, is_left, 0.0)
        is_right = is_output[:, None] & (columns < DEPTH)
        if BITS:
            packed = tl.load(weights + weight_rows[:, None] * (DEPTH * BITS // 8) + columns // (8 // BITS), is_right, 0)
            word = tl.load(words + weight_rows * ((DEPTH + GROUP - 1) // GROUP) + first // GROUP, is_output, 0)
        if FP8_PRODUCTS:
            sums += _fp8_product(left, packed, word)
        elif BITS:
            codes = (packed.to(tl.int32) >> (columns % (8 // BITS) * BITS)) & ((1 << BITS) - 1)
            right = _widen(codes, word[:, None], BITS, FLOATING, ZERO_STEP).to(left.dtype)
            sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")
        else:
            right = tl.load(weights + weight_rows[:, None] * DEPTH + columns, is_right, 0.0)
            sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")
    if biases is not None:
        sums += tl.load(biases + weight_rows, is_output, 0.0).to(tl.float32)[None, :]
    tl.store(out + choices[:, None] * OUTPUTS + outputs[None, :], sums, is_choice[:, None] & is_output[None, :])


@triton.jit
def _widen(codes, word, BITS: tl.constexpr, FLOATING: tl.constexpr, ZERO_STEP: tl.constexpr):
    """As backends/coded.py says. Floats go by way of float16's bits, which every card has."""
    scale = (word & -256).to(tl.float32, bitcast=True)
    if not FLOATING:
        levels = codes.to(tl.float32) - (word & 255).to(tl.float32) * ZERO_STEP
    elif BITS == 8:
        levels = ((codes & 128) << 8 | (codes & 127) << 7).to(tl.int16).to(tl.float16, bitcast=True).to(
            tl.float32
        ) * 256
    else:
        levels = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 16384
    return levels * scale


@triton.jit
def _fp8_product(left, codes, word):
    wide = left.to(tl.float32)
    left_scales = tl.maximum(tl.max(tl.abs(wide), 1), 1e-30)[:, None] / _FP8_MAX
    product = tl.dot((wide / left_scales).to(tl.float8e4nv), tl.trans(codes.to(tl.float8e4nv, bitcast=True)))
    return product * left_scales * word.to(tl.float32, bitcast=True)[None, :]
