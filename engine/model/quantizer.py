"""Quantizes 16-bit weights as they load, from nothing but the weights themselves.

Every worker must come to the same codes. So each step is one that IEEE 754 defines, and each sum is of whole numbers
small enough to be exact in float32, in whatever order a machine adds them.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..backends.codec import FP8_MAX
from ..backends.coded import Coded, Data, pack_groups, stacked, unpack_groups
from .formats import Format, Scheme

_TINY = 1e-30
_PIECE = {"cpu": 1 << 17, "cuda": 1 << 26}  # weights at a time: what fits a cache, or what keeps a GPU busy
_FINE = 1024  # the parts into which a step between two codes is divided, to measure weights in whole numbers
# The ranges that are tried for four bits, as the steps that each cuts off the bottom and the top of a group's own.
_CUTS = ((0.0, 0.0), (0.6, 0.0), (0.0, 0.6), (0.45, 0.45))


class _Fit(NamedTuple):
    scales: Tensor
    zeros: Tensor | None


def quantize(weights: Tensor, scheme: Scheme) -> Data:
    """[outputs, inputs], perhaps for each of several experts. The work is done on their device."""
    if weights.dim() == 3:
        return stacked([quantize(expert, scheme) for expert in weights], weights.dtype)
    (group_size,) = scheme.group_sizes
    num_outputs, num_inputs = weights.shape
    groups = functional.pad(weights, (0, -num_inputs % group_size)).reshape(-1, group_size)
    codes = torch.empty_like(groups, dtype=torch.uint8)
    words = torch.empty(len(groups), dtype=torch.int32, device=groups.device)
    num_groups = _PIECE[weights.device.type] // group_size
    for first in range(0, len(groups), num_groups):
        piece = slice(first, first + num_groups)
        columns = groups[piece].T.float().contiguous()  # a group in each, so that sums run across vectors
        words[piece] = pack_groups(scheme.format, *_fit(scheme.format, columns))
        codes[piece] = _encode(scheme.format, columns, words[piece]).T
    scales, zeros = unpack_groups(scheme.format, words.view(num_outputs, -1).cpu())
    codes = codes.view(num_outputs, -1)[:, :num_inputs].cpu()
    return Coded.of(scheme.format, codes, scales, zeros, torch.arange(num_inputs) // group_size)


def _encode(format: Format, columns: Tensor, words: Tensor) -> Tensor:
    scales, zeros = unpack_groups(format, words)
    levels = columns / scales
    if format is Format.FP8:
        return levels.clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    return levels.add_(zeros).round_().clamp_(0, 2**format.bits - 1).to(torch.uint8)


def _fit(format: Format, columns: Tensor) -> _Fit:
    low, high = columns.amin(0).clamp(max=0), columns.amax(0).clamp(min=0)
    if format is Format.FP8:
        return _Fit((torch.maximum(high, -low) / FP8_MAX).clamp(min=_TINY), None)
    steps = ((high - low) / (2**format.bits - 1)).clamp(min=_TINY)
    if format is Format.INT8:
        return _Fit(steps, -low / steps)
    scales, zeros = _search(columns, low, steps)
    is_storable = (zeros >= 0) & (zeros <= 15.9)  # which no NaN is
    return _Fit(torch.where(is_storable, scales, steps), torch.where(is_storable, zeros, -low / steps))


def _search(columns: Tensor, low: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """Round to each range in turn, fit a line from those codes to the weights, and keep the closest line."""
    size = len(columns)
    unit = steps / _FINE
    heights = (columns - low).div_(unit).round_()
    mean_height = heights.sum(0) / size
    best_merit, best_slope, best_mean = torch.zeros(3, len(low), device=low.device)
    for bottom, top in _CUTS:
        codes = (heights - bottom * _FINE).mul_(15 / (15 - bottom - top) / _FINE).round_().clamp_(0, 15)
        total = codes.sum(0)
        covariance = (codes * heights).sum(0) - total * mean_height
        slope = covariance / (codes.square_().sum(0) - total * total / size)
        merit = covariance * slope  # what the line takes off the squared error
        is_better = merit > best_merit
        best_merit = torch.where(is_better, merit, best_merit)
        best_slope = torch.where(is_better, slope, best_slope)
        best_mean = torch.where(is_better, total / size, best_mean)
    scales = unit * best_slope
    return scales, best_mean - (low + unit * mean_height) / scales
