"""compressed-tensors. Its tensors lie as [outputs, inputs], and their types tell its formats apart.

Its integers are signed. Packing adds half their range, which makes them the unsigned codes that kvbaton holds.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats import Format
from .groups import as_grid, input_groups
from .matrix import WholeMatrix
from .module import FLOATS, StoredModule, num_words
from .packing import as_bytes, split_rows

PARTS = ("weight_packed", "weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx")
_ZEROS = "weight_zero_point"


class _Codes(NamedTuple):
    format: Format
    values: Tensor
    paired: bool = False


def read(module: StoredModule) -> WholeMatrix:
    _check_shape(module)
    codes = _plain_codes(module) if module.has("weight") else _packed_codes(module)
    scales = as_grid(module, "weight_scale", module.take_scales("weight_scale"))
    num_groups = scales.shape[1]
    groups = input_groups(module, "weight_scale", num_groups, "weight_g_idx")
    zeros = _zeros(module, codes.format, num_groups)
    return WholeMatrix(codes.format, codes.values, scales, zeros, groups, codes.paired)


def _packed_codes(module: StoredModule) -> _Codes:
    dtypes = [torch.int32, torch.uint8] if Format.FP4 in module.scheme.formats else [torch.int32]
    if module.take("weight_packed", dtypes).dtype == torch.uint8:
        pairs = module.take("weight_packed", dtypes, (module.num_outputs, math.ceil(module.num_inputs / 2)))
        return _Codes(Format.FP4, pairs, paired=True)
    format = module.packed_format("weight_packed", inputs_axis=1)
    words = module.take("weight_packed", dtypes, (module.num_outputs, num_words(module.num_inputs, format)))
    return _Codes(format, as_bytes(words), paired=format.bits == 4)


def _check_shape(module: StoredModule) -> None:
    if not module.has("weight_shape"):
        return
    stated = tuple(module.take("weight_shape", [torch.int64, torch.int32], (2,)).tolist())
    implied = (module.num_outputs, module.num_inputs)
    if stated != implied:
        raise module.fault("weight_shape", f"is {stated}, but config.json implies {implied}")


def _plain_codes(module: StoredModule) -> _Codes:
    weights = module.take("weight", [torch.int8, torch.float8_e4m3fn], (module.num_outputs, module.num_inputs))
    if weights.dtype == torch.float8_e4m3fn:
        return _Codes(Format.FP8, weights.view(torch.uint8))
    format = Format.INT8 if Format.INT8 in module.scheme.formats else Format.INT4
    return _Codes(format, _unsigned(module, "weight", weights, format))


def _zeros(module: StoredModule, format: Format, num_groups: int) -> Tensor | None:
    if format.floating:
        _check_no_zeros(module)
        return None
    if not module.has(_ZEROS) and not module.scheme.asymmetric:
        return torch.full((module.num_outputs, num_groups), _half_range(format))
    stored = module.take(_ZEROS, [torch.int32, torch.int8])
    if stored.dtype == torch.int32:
        words = module.take(_ZEROS, [torch.int32], (num_words(module.num_outputs, format), num_groups))
        return split_rows(words, format)
    zeros = as_grid(module, _ZEROS, stored)
    if zeros.shape[1] != num_groups:
        raise module.fault(_ZEROS, f"has {zeros.shape[1]} groups, but there are scales for {num_groups}")
    return _unsigned(module, _ZEROS, zeros, format)


def _check_no_zeros(module: StoredModule) -> None:
    """Early versions of the library stored zero points of 0."""
    if module.has(_ZEROS) and module.take(_ZEROS, [torch.float8_e4m3fn, torch.int8, *FLOATS]).float().any():
        raise module.fault(_ZEROS, "is not 0, but floating weights have no zero points")


def _unsigned(module: StoredModule, part: str, signed: Tensor, format: Format) -> Tensor:
    codes = signed.view(torch.uint8) + _half_range(format)  # the sum wraps around
    if int(codes.max()) >= 2**format.bits:
        raise module.fault(part, f"has values outside {format}, which config.json implies")
    return codes


def _half_range(format: Format) -> int:
    return 1 << format.bits - 1
