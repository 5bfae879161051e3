"""The tensors that stand for one quantized matrix. Each is checked as it is taken, and an error names it.

A *part* is the end of such a tensor's name in an ordinary module, such as `qweight` or `weight_scale`.
"""

import math
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import StartError
from ..formats import Format, Scheme

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)  # a byte e stands for 2 ** (e - 127)
_WORD_BITS = 32


def part_name(weight_name: str, part: str) -> str:
    """Stacked experts have no `.weight`, so beside `down_proj` the part `weight_scale` is `down_proj_scale`."""
    if part.startswith("weight"):
        return weight_name + part.removeprefix("weight")
    return f"{weight_name.removesuffix('.weight')}.{part}"


def num_words(num_codes: int, format: Format) -> int:
    return math.ceil(num_codes * format.bits / _WORD_BITS)


@dataclass(frozen=True)
class StoredModule:
    """The whole matrix, with every projection that is fused in it. Of stacked experts, it is that of one."""

    weight_name: str
    num_outputs: int
    num_inputs: int
    scheme: Scheme
    names: Container[str]  # of the checkpoint's tensors
    fetch: Callable[[str], Tensor]

    def has(self, part: str) -> bool:
        return part_name(self.weight_name, part) in self.names

    def take(self, part: str, dtypes: Collection[torch.dtype], shape: tuple[int, ...] | None = None) -> Tensor:
        tensor = self.fetch(part_name(self.weight_name, part))
        if tensor.dtype not in dtypes:
            raise self.fault(part, f"is {tensor.dtype}, but config.json implies {' or '.join(map(str, dtypes))}")
        if shape is not None and tensor.shape != shape:
            raise self.fault(part, f"has the shape {tuple(tensor.shape)}, but config.json implies {shape}")
        return tensor

    def take_scales(self, part: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """In float32. Beside floating codes, they may be stored as exponents alone."""
        has_floats = any(format.floating for format in self.scheme.formats)
        scales = self.take(part, FLOATS + _EXPONENTS if has_floats else FLOATS, shape)
        if scales.dtype == torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu)
        return scales.float()

    def take_scales_by_group(self, part: str) -> Tensor:
        """Those of a layout that stores them as [groups, outputs]."""
        scales = self.take_scales(part)
        if scales.shape[1:] != (self.num_outputs,):
            shape = tuple(scales.shape)
            raise self.fault(part, f"has the shape {shape}, but config.json implies (groups, {self.num_outputs})")
        return scales

    def packed_format(self, part: str, inputs_axis: int) -> Format:
        """Of integers packed into words along the inputs. Where a config mixes widths, only the shape tells which."""
        shape = self.take(part, [torch.int32]).shape
        integers = [format for format in self.scheme.formats if not format.floating]
        if not integers:
            raise self.fault(part, "holds packed integers, but config.json names none")
        for format in integers:
            if len(shape) == 2 and shape[inputs_axis] == num_words(self.num_inputs, format):
                return format
        return integers[0]

    def fault(self, part: str, problem: str) -> StartError:
        return StartError(f"{part_name(self.weight_name, part)} {problem}")
