"""The layout of each method's tensors, by `Scheme.method`."""

from collections.abc import Callable
from dataclasses import dataclass

from . import awq, compressed, fp8, gptq, mxfp4
from .matrix import WholeMatrix
from .module import StoredModule


@dataclass(frozen=True)
class Layout:
    parts: tuple[str, ...]  # those that only a quantized module has
    read: Callable[[StoredModule], WholeMatrix]
    replaces_transposed: bool = False  # it may stand for a weight that is otherwise stored as [inputs, outputs]


LAYOUTS = {
    "awq": Layout(awq.PARTS, awq.read),
    "compressed-tensors": Layout(compressed.PARTS, compressed.read),
    "fp8": Layout(fp8.PARTS, fp8.read),
    "gptq": Layout(gptq.PARTS, gptq.read),
    "gptq_v2": Layout(gptq.PARTS, gptq.read),
    "mxfp4": Layout(mxfp4.PARTS, mxfp4.read, replaces_transposed=True),
}
