"""AWQ, version gemm. Its tensors lie as [inputs, outputs], and eight outputs share a word."""

import torch

from ..formats import Format
from .groups import input_groups
from .matrix import WholeMatrix
from .module import StoredModule, num_words
from .packing import split_rows

PARTS = ("qweight", "qzeros", "scales")
_OUTPUTS_IN_A_WORD = (0, 2, 4, 6, 1, 3, 5, 7)


def read(module: StoredModule) -> WholeMatrix:
    width = num_words(module.num_outputs, Format.INT4)
    words = module.take("qweight", [torch.int32], (module.num_inputs, width))
    scales = module.take_scales_by_group("scales")
    zero_words = module.take("qzeros", [torch.int32], (len(scales), width))
    return WholeMatrix(
        Format.INT4,
        codes=split_rows(words.T, Format.INT4, _OUTPUTS_IN_A_WORD),
        scales=scales.T,
        zeros=split_rows(zero_words.T, Format.INT4, _OUTPUTS_IN_A_WORD),
        input_groups=input_groups(module, "scales", len(scales)),
    )
