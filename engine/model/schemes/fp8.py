"""FP8 weights with a scale for each block, or with one for the whole tensor."""

import torch

from ..formats import Format
from .groups import as_grid, input_groups
from .matrix import WholeMatrix
from .module import StoredModule

PARTS = ("weight_scale_inv", "weight_scale")  # under either name, the scale multiplies


def read(module: StoredModule) -> WholeMatrix:
    weights = module.take("weight", [torch.float8_e4m3fn], (module.num_outputs, module.num_inputs))
    part = next(filter(module.has, PARTS))
    scales = as_grid(module, part, module.take_scales(part))
    groups = input_groups(module, part, scales.shape[1])
    return WholeMatrix(Format.FP8, weights.view(torch.uint8), scales, None, groups)
