"""An adapter's weights as the decoder takes them: for each projection W that it changes, the factors of W + b @ a.

The decoder fuses projections into one matrix, so their factors are fused likewise, and then stacked for all adapters.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.base import LowRank, Weight
from .tensors import Module


class Factors(NamedTuple):
    """One rank's share, on the CPU. The adapter's scale is part of `b`."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]


AdapterWeights = Mapping[Module, Factors]


@dataclass(frozen=True)
class Part:
    """One projection within a matrix."""

    key: str
    num_outputs: int
    order: Tensor | None = None  # of the outputs within each head

    def reordered(self, outputs: Tensor) -> Tensor:
        """Anything whose first axis is the projection's outputs."""
        if self.order is None:
            return outputs
        return torch.unflatten(outputs, 0, (-1, len(self.order)))[:, self.order].flatten(0, 1)


@dataclass(frozen=True)
class Fusion:
    parts: tuple[Part, ...]
    gated: bool = False

    def low_rank(self, layer: int, adapters: Sequence[AdapterWeights], dtype: torch.dtype) -> LowRank | None:
        """What the adapters add to the matrix, or None if none of them changes it."""
        all_factors = {number: self._fuse(layer, adapter) for number, adapter in enumerate(adapters, start=1)}
        found = {number: factors for number, factors in all_factors.items() if factors is not None}
        if not found:
            return None
        widest = max(found.values(), key=lambda factors: len(factors.a))
        a = torch.zeros(1 + len(adapters), *widest.a.shape, dtype=dtype)
        b = torch.zeros(1 + len(adapters), *widest.b.shape, dtype=dtype)
        for number, factors in found.items():  # zeros only follow, so the other adapters change no bit of its sums
            a[number, : len(factors.a)] = factors.a
            b[number, :, : len(factors.a)] = factors.b
        return LowRank(Weight(a), Weight(b), self.gated)

    def _fuse(self, layer: int, adapter: AdapterWeights) -> Factors | None:
        """The parts' `a` follow one another, and their `b` lie along a diagonal."""
        a_parts = []
        b_parts = []
        for part in self.parts:
            factors = adapter.get(Module(layer, part.key))
            if factors is None:
                b_parts.append(torch.zeros(part.num_outputs, 0))
            else:
                a_parts.append(factors.a)
                b_parts.append(part.reordered(factors.b))
        if not a_parts:
            return None
        return Factors(torch.cat(a_parts), torch.block_diag(*b_parts))  # type: ignore[no-untyped-call]
