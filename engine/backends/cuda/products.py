"""Every sum of a GPU step whose order a library would choose by the batch's size: products, and sums over ranks.

`FastProducts` leaves the order to cuBLAS and NCCL. `InvariantProducts` fixes it, for `batch_invariant: true`.
"""

from functools import reduce
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from ...placement import RankGroup
from ..base import Weight
from ..coded import Coded, widened
from . import grouped
from .tiles import UNTUNED, Tuner


class Products(Protocol):
    def linear(self, x: Tensor, matrix: Weight, groups: grouped.Groups | None = None) -> Tensor:
        """As `grouped.linear`."""

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Weight) -> Tensor:
        """In place."""

    def by_head(self, x: Tensor, matrices: Weight) -> Tensor: ...

    def weighted_sum(self, results: Tensor, weights: Tensor) -> Tensor:
        """Of [tokens, chosen, width], by [tokens, chosen]."""

    def sum_over(self, group: RankGroup, x: Tensor) -> Tensor:
        """It may overwrite `x`."""


class FastProducts:
    def __init__(self, tuner: Tuner = UNTUNED) -> None:
        self._tuner = tuner

    def linear(self, x: Tensor, matrix: Weight, groups: grouped.Groups | None = None) -> Tensor:
        if groups is not None or isinstance(matrix.data, Coded):
            return grouped.linear(x, matrix, groups, tuner=self._tuner)
        return functional.linear(x, matrix.data, matrix.bias)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Weight) -> Tensor:
        if matrix.bias is not None or isinstance(matrix.data, Coded):
            return residual.add_(self.linear(x, matrix))
        return residual.addmm_(x, matrix.data.T)

    def by_head(self, x: Tensor, matrices: Weight) -> Tensor:
        heads = x.view(len(x), matrices.data.shape[0], -1).transpose(0, 1)
        return torch.bmm(heads, widened(matrices.data, x.dtype).mT).transpose(0, 1).contiguous().flatten(1)

    def weighted_sum(self, results: Tensor, weights: Tensor) -> Tensor:
        return torch.bmm(weights[:, None].to(results.dtype), results)[:, 0]

    def sum_over(self, group: RankGroup, x: Tensor) -> Tensor:
        group.all_reduce(x)
        return x


class InvariantProducts:
    def __init__(self, tuner: Tuner = UNTUNED) -> None:
        self._tuner = tuner

    def linear(self, x: Tensor, matrix: Weight, groups: grouped.Groups | None = None) -> Tensor:
        return grouped.linear(x, matrix, groups, invariant=True, tuner=self._tuner)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Weight) -> Tensor:
        return residual.add_(self.linear(x, matrix))

    def by_head(self, x: Tensor, matrices: Weight) -> Tensor:
        """A head is an expert that every token chooses."""
        num_heads = matrices.data.shape[0]
        heads = torch.arange(len(x) * num_heads, device=x.device) % num_heads
        return self.linear(x.reshape(len(heads), -1), matrices, grouped.group(heads, num_heads)).view(len(x), -1)

    def weighted_sum(self, results: Tensor, weights: Tensor) -> Tensor:
        return reduce(torch.add, (results * weights[..., None]).unbind(1)).to(results.dtype)

    def sum_over(self, group: RankGroup, x: Tensor) -> Tensor:
        if group.size == 2:  # two numbers have the same sum in either order
            group.all_reduce(x)
            return x
        return reduce(torch.add, group.all_gather(x).chunk(group.size, dim=-1))
