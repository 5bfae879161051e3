"""MXFP4, as gpt-oss stores its experts. The blocks lie as [outputs, inputs], unlike the 16-bit weights they replace."""

import math

import torch

from ..formats import MX_GROUP_SIZE, Format
from .groups import input_groups
from .matrix import WholeMatrix
from .module import StoredModule

PARTS = ("weight_blocks", "weight_scales")


def read(module: StoredModule) -> WholeMatrix:
    num_groups = math.ceil(module.num_inputs / MX_GROUP_SIZE)
    blocks = module.take("weight_blocks", [torch.uint8], (module.num_outputs, num_groups, MX_GROUP_SIZE // 2))
    scales = module.take_scales("weight_scales", (module.num_outputs, num_groups))
    groups = input_groups(module, "weight_scales", num_groups)
    return WholeMatrix(Format.FP4, blocks.flatten(1), scales, None, groups, paired=True)
