"""Lays weights out as the native matrix product reads them, which native/linear.h describes."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from ..base import LowRank, Weight
from .weight_memory import WeightMemory

_CHUNK = 32  # kChunk of linear.h: a matrix's inputs are padded to a multiple of it


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    panels: Tensor
    bias: Tensor | None  # float32, in the order of the panels' columns
    num_inputs: int
    num_outputs: int


@dataclass(frozen=True)
class PackedLowRank:
    a: PackedMatrix
    b: PackedMatrix  # its outputs are the columns of the adapted matrix's panels, padding included


class Packer:
    """Packs bfloat16 weights one after another, in the order that a step reads them."""

    def __init__(self, num_lanes: int, memory: WeightMemory) -> None:
        self._num_lanes = num_lanes
        self._memory = memory

    def pack(self, weight: Weight, gated: bool) -> PackedMatrix:
        """Each expert has whole panels, which follow those of the expert before."""
        *_, num_rows, num_inputs = weight.data.shape
        input_pairs = _pad(weight.data, dim=-1, multiple=_CHUNK).view(torch.int32)
        by_pair = self._by_panel(input_pairs, gated).mT  # [..., panels, pairs of inputs, columns]
        panels = self._memory.keep(by_pair)
        bias = None
        if weight.bias is not None:
            bias = self._by_panel(weight.bias.float()[..., None], gated)
        return PackedMatrix(panels, bias, num_inputs, num_outputs=num_rows // 2 if gated else num_rows)

    def pack_low_rank(self, low_rank: LowRank) -> PackedLowRank:
        a = self.pack(low_rank.a, gated=False)
        b = self.pack(low_rank.b, low_rank.gated)
        _, num_panels, _, num_columns = b.panels.shape
        return PackedLowRank(a, replace(b, num_outputs=num_panels * num_columns))

    def _by_panel(self, rows: Tensor, gated: bool) -> Tensor:
        """[..., outputs, n] as [..., panels, 2 * lanes, n]. A gated panel has gates first, then the matching ups."""
        if gated:
            gates, ups = rows.chunk(2, dim=-2)
            return torch.cat([_grouped(gates, self._num_lanes), _grouped(ups, self._num_lanes)], dim=-2)
        return _grouped(rows, 2 * self._num_lanes)


def _grouped(rows: Tensor, group_size: int) -> Tensor:
    return torch.unflatten(_pad(rows, dim=-2, multiple=group_size), -2, (-1, group_size))


def _pad(tensor: Tensor, dim: int, multiple: int) -> Tensor:
    """The tensor with zeros at the end of one dimension, counted from the last, up to a multiple."""
    num_extra = -tensor.shape[dim] % multiple
    if not num_extra:
        return tensor
    num_later_dims = -1 - dim
    return functional.pad(tensor, (0, 0) * num_later_dims + (0, num_extra))
