"""Finds which weights share a scale, from the shape of the scales and the group sizes that the config names."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from .module import StoredModule


def input_groups(module: StoredModule, scales_part: str, num_groups: int, order_part: str | None = None) -> Tensor:
    """Each input's group. `order_part` lists them, in a layout that allows activation order."""
    is_reordered = module.scheme.activation_order and num_groups > 1
    if order_part is not None and (is_reordered or module.has(order_part)):
        return _listed_groups(module, order_part, num_groups)
    return _runs(module, scales_part, module.num_inputs, num_groups, "inputs")


def as_grid(module: StoredModule, part: str, factors: Tensor) -> Tensor:
    """Scales or zero points of a tensor, of outputs, of groups or of blocks, as [outputs, groups]."""
    if factors.ndim > 2:
        raise module.fault(part, f"has the shape {tuple(factors.shape)}, but should have at most two axes")
    if factors.ndim < 2:
        factors = factors.reshape(-1, 1)
    if len(factors) == module.num_outputs:
        return factors
    return factors[_runs(module, part, module.num_outputs, len(factors), "outputs")]


def _listed_groups(module: StoredModule, part: str, num_groups: int) -> Tensor:
    groups = module.take(part, [torch.int32, torch.int64], (module.num_inputs,)).long()
    strays = groups[(groups < 0) | (groups >= num_groups)]
    if len(strays):
        raise module.fault(part, f"names the group {int(strays[0])}, but there are scales for {num_groups} groups")
    return groups


def _runs(module: StoredModule, part: str, length: int, num_runs: int, axis: str) -> Tensor:
    """The run that each place lies in. The last run may be short, so their number does not give their size."""
    named = module.scheme.group_sizes
    sizes = [length] if num_runs == 1 else [size for size in named if math.ceil(length / size) == num_runs]
    if len(sizes) != 1:
        raise module.fault(part, f"has {num_runs} groups for {length} {axis}, but config.json {_describe(named)}")
    return torch.arange(length) // sizes[0]


def _describe(group_sizes: Iterable[int]) -> str:
    listed = " or ".join(map(str, group_sizes))
    return f"gives groups of {listed}" if listed else "gives no group size"
