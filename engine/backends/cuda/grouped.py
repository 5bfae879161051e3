"""The products of experts in Triton. A *choice* is one token with one of its experts, and has a row of the result.

Choices are sorted by expert on the device, and a program takes a tile of one expert's. The host never learns how many
each expert has: it launches enough programs for any outcome, and those left over return at once.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..base import Weight

_FEW_ROWS, _MANY_ROWS = 16, 64  # in a tile: where memory is the limit, and where arithmetic is


class Groups(NamedTuple):
    choices: Tensor  # sorted by expert
    starts: Tensor  # [experts + 1]: where each expert's are among them


def group(chosen_experts: Tensor, num_experts: int) -> Groups:
    experts, choices = chosen_experts.flatten().sort()
    every_expert = torch.arange(num_experts + 1, device=experts.device)
    return Groups(choices, torch.searchsorted(experts, every_expert, out_int32=True))


def linear(x: Tensor, matrix: Weight, groups: Groups) -> Tensor:
    """[choices, outputs], in the order of the tokens. `x` has a row for each token, or for each choice."""
    num_experts, num_outputs, num_inputs = matrix.data.shape
    num_choices = len(groups.choices)
    row_tile = _FEW_ROWS if num_choices <= _FEW_ROWS * num_experts else _MANY_ROWS
    output_tile = 64 if row_tile == _FEW_ROWS else 128
    most_tiles = num_choices // row_tile + min(num_experts, num_choices)
    out = x.new_empty(num_choices, num_outputs)
    _multiply[most_tiles, triton.cdiv(num_outputs, output_tile)](
        x.contiguous(),
        matrix.data,
        matrix.bias,
        groups.choices,
        groups.starts,
        out,
        CHOICES_PER_ROW=num_choices // len(x),
        EXPERTS=num_experts,
        PADDED_EXPERTS=triton.next_power_of_2(num_experts),
        OUTPUTS=num_outputs,
        INPUTS=num_inputs,
        ROW_TILE=row_tile,
        OUTPUT_TILE=output_tile,
        INPUT_TILE=128 // x.itemsize,
    )
    return out


@triton.jit
def _multiply(
    x,
    weights,
    biases,
    sorted_choices,
    starts,
    out,
    CHOICES_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROW_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
):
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
    for first_input in range(0, INPUTS, INPUT_TILE):
        inputs = first_input + tl.arange(0, INPUT_TILE)[None, :]
        is_input = inputs < INPUTS
        left = tl.load(x + (choices // CHOICES_PER_ROW)[:, None] * INPUTS + inputs, is_choice[:, None] & is_input, 0.0)
        right = tl.load(weights + weight_rows[:, None] * INPUTS + inputs, is_output[:, None] & is_input, 0.0)
        sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")
    if biases is not None:
        sums += tl.load(biases + weight_rows, is_output, 0.0).to(tl.float32)[None, :]
    tl.store(out + choices[:, None] * OUTPUTS + outputs[None, :], sums, is_choice[:, None] & is_output[None, :])
