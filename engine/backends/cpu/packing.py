"""Lays weights out as the native matrix product reads them, which native/product.h and panels.h describe."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ...model.formats import CHUNK, Format
from ..base import LowRank, Weight
from ..coded import Coded
from .weight_memory import WeightMemory

_WORD = 4  # bytes: a vector has one word of each column
_RUN = 16  # the inputs of an adapter's `b` that are kept or left out together: whole vectors on every path


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    panels: Tensor
    bias: Tensor | None  # float32, in the order of the panels' columns
    num_inputs: int
    num_outputs: int
    depth: int  # the inputs, with padding
    format: Format | None = None  # None is bfloat16. The rest is as in `Coded`
    group_size: int = 0
    input_order: Tensor | None = None


@dataclass(frozen=True)
class PackedLowRank:
    a: PackedMatrix
    panels: Tensor  # of `b`, like those of the adapted matrix, but each with only `depth` of its inputs
    first_inputs: Tensor  # int32 [adapters, panels]
    depth: int


class Packer:
    """Packs weights one after another, in the order that a step reads them."""

    def __init__(self, num_lanes: int, memory: WeightMemory) -> None:
        self._num_lanes = num_lanes
        self._memory = memory

    def pack(self, weight: Weight, gated: bool) -> PackedMatrix:
        """Each expert has whole panels, which follow those of the expert before."""
        data = weight.data
        *_, num_rows, num_inputs = data.shape
        num_outputs = num_rows // 2 if gated else num_rows
        bias = None if weight.bias is None else self._by_panel(weight.bias.float()[..., None], gated)
        if isinstance(data, Coded):
            panels = self._memory.keep(self._coded_panels(data, gated))
            storage = (data.depth, data.format, data.group_size, data.input_order)
            return PackedMatrix(panels, bias, num_inputs, num_outputs, *storage)
        padded = _pad(data, dim=-1, multiple=CHUNK)
        by_pair = self._by_panel(padded.view(torch.int32), gated).mT  # [..., panels, pairs of inputs, columns]
        return PackedMatrix(self._memory.keep(by_pair), bias, num_inputs, num_outputs, depth=padded.shape[-1])

    def pack_low_rank(self, low_rank: LowRank) -> PackedLowRank:
        assert isinstance(low_rank.a.data, Tensor) and isinstance(low_rank.b.data, Tensor)
        a = self.pack(Weight(_pad(low_rank.a.data, dim=-2, multiple=_RUN)), gated=False)
        b = self._by_panel(_pad(low_rank.b.data, dim=-1, multiple=_RUN), low_rank.gated)
        runs = torch.unflatten(b, -1, (-1, _RUN))  # [adapters, panels, columns, runs, inputs]
        first_runs, num_runs = _nonzero_span(runs.ne(0).any(dim=-1).any(dim=-2))
        kept = first_runs[..., None, None, None] + torch.arange(num_runs)[:, None]
        by_pair = runs.take_along_dim(kept, dim=-2).flatten(-2).view(torch.int32).mT
        return PackedLowRank(a, self._memory.keep(by_pair), (first_runs * _RUN).int(), num_runs * _RUN)

    def _coded_panels(self, data: Coded, gated: bool) -> Tensor:
        """[..., panels, words]."""
        codes = _pad(data.unpacked(), dim=-1, multiple=data.group_size).contiguous()
        quads = self._by_panel(codes.view(torch.int32), gated).mT  # [..., panels, four inputs, columns]
        if data.format.bits == 4:
            low, high = quads.chunk(2, dim=-1)
            quads = low | high << 4
        num_padding_words = (codes.shape[-1] - data.depth) // _WORD * quads.shape[-1]
        by_group = torch.unflatten(quads, -2, (-1, data.group_size // _WORD)).flatten(-2)
        panels = torch.cat([self._by_panel(data.groups, gated).mT, by_group], dim=-1).flatten(-2)
        return panels[..., : panels.shape[-1] - num_padding_words]

    def _by_panel(self, rows: Tensor, gated: bool) -> Tensor:
        """[..., outputs, n] as [..., panels, 2 * lanes, n]. A gated panel has gates first, then the matching ups."""
        if gated:
            gates, ups = rows.chunk(2, dim=-2)
            return torch.cat([_grouped(gates, self._num_lanes), _grouped(ups, self._num_lanes)], dim=-2)
        return _grouped(rows, 2 * self._num_lanes)


def _nonzero_span(is_nonzero: Tensor) -> tuple[Tensor, int]:
    """Along the last dimension: a start for each row, and one length, that cover all that is true in it."""
    length = is_nonzero.shape[-1]
    places = torch.arange(length)
    starts = torch.where(is_nonzero, places, length).amin(dim=-1)
    ends = torch.where(is_nonzero, places + 1, 0).amax(dim=-1)
    longest = max(1, int((ends - starts).max()))
    return starts.clamp(max=length - longest), longest


def _grouped(rows: Tensor, group_size: int) -> Tensor:
    return torch.unflatten(_pad(rows, dim=-2, multiple=group_size), -2, (-1, group_size))


def _pad(tensor: Tensor, dim: int, multiple: int) -> Tensor:
    """The tensor with zeros at the end of one dimension, counted from the last, up to a multiple."""
    num_extra = -tensor.shape[dim] % multiple
    if not num_extra:
        return tensor
    num_later_dims = -1 - dim
    return functional.pad(tensor, (0, 0) * num_later_dims + (0, num_extra))
