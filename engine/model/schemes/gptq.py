"""GPTQ. Its tensors lie as [inputs, outputs]. Codes are packed along the inputs, and zero points along the outputs."""

import torch

from ..formats import Format
from .groups import input_groups
from .matrix import WholeMatrix
from .module import StoredModule, num_words
from .packing import as_bytes, split_rows

PARTS = ("qweight", "qzeros", "scales", "g_idx")
_ONE_IN_EACH_FIELD = {Format.INT4: 0x11111111, Format.INT8: 0x01010101}


def read(module: StoredModule) -> WholeMatrix:
    format = module.packed_format("qweight", inputs_axis=0)
    words = module.take("qweight", [torch.int32], (num_words(module.num_inputs, format), module.num_outputs))
    scales = module.take_scales_by_group("scales")
    zero_words = module.take("qzeros", [torch.int32], (len(scales), num_words(module.num_outputs, format)))
    if module.scheme.method == "gptq":
        # Version 1 stores each zero point less one. GPTQModel subtracts from whole words, so a zero point of 0 borrows
        # from its neighbour, and only a sum of whole words gives that back.
        zero_words = zero_words + _ONE_IN_EACH_FIELD[format]
    return WholeMatrix(
        format,
        codes=as_bytes(words.T),
        scales=scales.T,
        zeros=split_rows(zero_words.T, format),
        input_groups=input_groups(module, "scales", len(scales), "g_idx"),
        paired=format.bits == 4,
    )
