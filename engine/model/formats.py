"""The formats that quantized weights take in memory, and how a model comes to have them. It loads no torch."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

CHUNK = 32  # the inputs that kernels take at a time. A group is whole chunks
GROUP_BYTES = 4  # of a group's scale and zero point
MX_GROUP_SIZE = 32  # the inputs that share an exponent in MXFP4


class Format(StrEnum):
    INT8 = "int8"
    INT4 = "int4"
    FP8 = "fp8"  # E4M3, with no infinities
    FP4 = "fp4"  # E2M1

    @property
    def bits(self) -> int:
        return 8 if self in (Format.INT8, Format.FP8) else 4

    @property
    def floating(self) -> bool:
        return self in (Format.FP8, Format.FP4)


AT_LOAD = "at load"  # the method of 16-bit weights that kvbaton quantizes itself
_GROUP_SIZES_AT_LOAD = {Format.INT8: 64, Format.INT4: 32, Format.FP8: 128}


@dataclass(frozen=True)
class Scheme:
    """How a model's weights are quantized. In a checkpoint, each module's own tensors say whether it is."""

    method: str  # AT_LOAD, or a checkpoint's: awq, gptq, gptq_v2, compressed-tensors, fp8 or mxfp4
    format: Format  # of most matrices
    group_sizes: tuple[int, ...] = ()  # those that the config names, along either axis. The first is the usual one
    other_formats: tuple[Format, ...] = ()  # that the config gives to some matrices
    activation_order: bool = False  # every quantized module must list its inputs' groups
    asymmetric: bool = False  # every quantized module must have zero points, which its layout would let it omit

    @classmethod
    def of(cls, method: str, formats: Iterable[Format], group_sizes: Iterable[int | None]) -> "Scheme":
        """From all that a config names, the usual first. There a group size of -1 or none means a whole row."""
        usual, *others = dict.fromkeys(formats)
        sizes = dict.fromkeys(size for size in group_sizes if size is not None and size > 0)
        return cls(method, usual, tuple(sizes), tuple(others))

    @classmethod
    def at_load(cls, format: Format) -> "Scheme":
        return cls(AT_LOAD, format, (_GROUP_SIZES_AT_LOAD[format],))

    @property
    def formats(self) -> tuple[Format, ...]:
        return (self.format, *self.other_formats)

    @property
    def of_embeddings(self) -> "Scheme | None":
        """And of the output head, which four bits harm most. A checkpoint's are as it stores them."""
        if self.method != AT_LOAD:
            return None
        return Scheme.at_load(Format.INT8) if self.format is Format.INT4 else self

    @property
    def bytes_per_weight(self) -> float:
        return self.format.bits / 8 + (GROUP_BYTES / self.group_sizes[0] if self.group_sizes else 0)

    def __str__(self) -> str:
        return f"{self.format} ({self.method})"
