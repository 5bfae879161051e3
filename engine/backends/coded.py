"""A quantized matrix, and what its numbers mean, in plain torch. The native and Triton kernels compute the same.

    weight = scale * (level(code) - zero point)

An integer's level is its unsigned code. Each output has a scale and a zero point for each *group* of inputs, together
in one word: the scale as a float32, with the zero point in place of its last eight bits. Four-bit zero points count in
sixteenths. Floats have none.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from ..model.formats import CHUNK, Format


@dataclass(frozen=True, eq=False)
class Coded:
    """Experts lie along a further, first axis of each tensor."""

    format: Format
    codes: Tensor  # uint8 [outputs, bytes]. Two codes of four bits share a byte, the first in its low half
    groups: Tensor  # int32 [outputs, groups]. The last group may be short
    group_size: int
    num_inputs: int
    # int32 [depth]: the input that each code meets, or `num_inputs` for none. Without it they are in order.
    input_order: Tensor | None = None

    @classmethod
    def of(cls, format: Format, codes: Tensor, scales: Tensor, zeros: Tensor | None, input_groups: Tensor) -> "Coded":
        """From a code in each byte of [outputs, inputs], and `scales` and `zeros` of [outputs, groups].

        `input_groups` has each input's group, in any arrangement. If groups are not runs of whole chunks, the inputs
        are sorted and padded until they are.
        """
        num_inputs = codes.shape[1]
        input_order = None
        if _run_length(input_groups) % CHUNK:
            input_order, input_groups = _into_whole_chunks(input_groups)
            codes = functional.pad(codes, (0, 1))[:, input_order]
        codes = functional.pad(codes, (0, -codes.shape[1] % CHUNK))
        if format.bits == 4:
            codes = codes[:, 0::2] | codes[:, 1::2] << 4
        group_size = _run_length(input_groups)
        groups = pack_groups(format, scales, zeros)[:, input_groups[::group_size]]
        return cls(format, codes.contiguous(), groups.contiguous(), group_size, num_inputs, input_order)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.num_inputs)

    @property
    def depth(self) -> int:
        """How many codes an output has, padding included."""
        return self.codes.shape[-1] * 8 // self.format.bits

    def __getitem__(self, expert: int) -> "Coded":
        return self._map(lambda tensor: tensor[expert])

    def to(self, device: str) -> "Coded":
        return self._map(lambda tensor: tensor.to(device))

    def with_outputs(self, select: Callable[[Tensor], Tensor]) -> "Coded":
        """`select` picks or reorders along the first axis."""
        return replace(self, codes=select(self.codes), groups=select(self.groups))

    def unpacked(self) -> Tensor:
        """[..., depth], with a code in each byte."""
        if self.format.bits == 8:
            return self.codes
        return torch.stack([self.codes & 15, self.codes >> 4], dim=-1).flatten(-2)

    def widened(self, dtype: torch.dtype) -> Tensor:
        """The weights as numbers. It reads no value on the host, so a graph can capture it."""
        scales, zeros = (part.repeat_interleave(self.group_size, dim=-1)[..., : self.depth] for part in self._factors())
        weights = ((_levels(self.format, self.unpacked()) - zeros) * scales).to(dtype)
        if self.input_order is None:
            return weights[..., : self.num_inputs]
        inputs = self.input_order.long().unsqueeze(-2).expand_as(weights)
        return weights.new_zeros(*self.shape[:-1], self.num_inputs + 1).scatter_(-1, inputs, weights)[..., :-1]

    def _factors(self) -> tuple[Tensor, Tensor]:
        return unpack_groups(self.format, self.groups)

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Coded":
        input_order = None if self.input_order is None else change(self.input_order)
        return replace(self, codes=change(self.codes), groups=change(self.groups), input_order=input_order)


Data = Tensor | Coded


def widened(data: Data, dtype: torch.dtype) -> Tensor:
    return data.widened(dtype) if isinstance(data, Coded) else data.to(dtype)


def concatenated(parts: Sequence[Data], dtype: torch.dtype) -> Data:
    """The outputs of one matrix after another's. Parts that are not quantized alike are widened to `dtype`."""
    coded = _all_alike(parts)
    if coded is None or not all(_have_one_order(part, coded[0]) for part in coded):
        return torch.cat([widened(part, dtype) for part in parts], dim=-2)
    codes = torch.cat([part.codes for part in coded], dim=-2)
    return replace(coded[0], codes=codes, groups=torch.cat([part.groups for part in coded], dim=-2))


def stacked(experts: Sequence[Data], dtype: torch.dtype) -> Data:
    """Along a new first axis. Experts that are not quantized alike are widened to `dtype`."""
    coded = _all_alike(experts)
    if coded is None:
        return torch.stack([widened(expert, dtype) for expert in experts])
    orders = [expert.input_order for expert in coded if expert.input_order is not None]
    return replace(
        coded[0],
        codes=torch.stack([expert.codes for expert in coded]),
        groups=torch.stack([expert.groups for expert in coded]),
        input_order=torch.stack(orders) if orders else None,
    )


def zero_point_step(format: Format) -> float:
    return 1 / 16 if format is Format.INT4 else 1.0


def pack_groups(format: Format, scales: Tensor, zeros: Tensor | None) -> Tensor:
    words = (scales.float().contiguous().view(torch.int32) + 0x80) & ~0xFF
    if zeros is None:
        return words
    return words | (zeros.float() / zero_point_step(format)).round().clamp(0, 255).int()


def unpack_groups(format: Format, groups: Tensor) -> tuple[Tensor, Tensor]:
    """The scales and the zero points, in float32."""
    return (groups & ~0xFF).view(torch.float32), (groups & 0xFF) * zero_point_step(format)


def _levels(format: Format, codes: Tensor) -> Tensor:
    if format is Format.FP8:
        return codes.view(torch.float8_e4m3fn).float()
    if format is Format.FP4:  # an FP8 with the same sign, exponent and mantissa is 64 times smaller
        return _levels(Format.FP8, (codes & 8) << 4 | (codes & 7) << 2) * 64
    return codes.float()


def _run_length(input_groups: Tensor) -> int:
    """The most inputs at a time, counted from the first, that always lie in one group."""
    starts = (input_groups.diff().nonzero().flatten() + 1).tolist()
    return math.gcd(*starts) or len(input_groups) + -len(input_groups) % CHUNK


def _into_whole_chunks(input_groups: Tensor) -> tuple[Tensor, Tensor]:
    """An `input_order`, and the group at each of its places."""
    groups, counts = torch.unique(input_groups, return_counts=True)
    members = torch.split(input_groups.argsort(stable=True), counts.tolist())
    padded = [functional.pad(each, (0, -len(each) % CHUNK), value=len(input_groups)) for each in members]
    return torch.cat(padded).int(), groups.repeat_interleave(counts + -counts % CHUNK)


def _all_alike(parts: Sequence[Data]) -> list[Coded] | None:
    coded = [part for part in parts if isinstance(part, Coded)]
    kinds = {(part.format, part.group_size, part.depth, part.input_order is None) for part in coded}
    return coded if len(coded) == len(parts) and len(kinds) == 1 else None


def _have_one_order(one: Coded, other: Coded) -> bool:
    return one.input_order is None or other.input_order is None or torch.equal(one.input_order, other.input_order)
