"""Gives a layer's experts one depth and group size, so that they stack without being widened.

Under activation order each expert sorts its inputs its own way, and a rank's part of each is padded differently.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.nn import functional

from ...backends.coded import Coded, Data


def made_alike(experts: Sequence[Data]) -> Sequence[Data]:
    coded = [expert for expert in experts if isinstance(expert, Coded)]
    kinds = {(expert.group_size, expert.depth, expert.input_order is None) for expert in coded}
    if len(coded) < len(experts) or len(kinds) == 1:
        return experts
    group_size = math.gcd(*(expert.group_size for expert in coded))
    depth = max(expert.depth for expert in coded)
    regrouped = [_regrouped(expert, group_size) for expert in coded]
    if all(expert.input_order is None for expert in coded):
        return regrouped
    return [_padded(expert, depth) for expert in regrouped]


def _regrouped(expert: Coded, group_size: int) -> Coded:
    groups = expert.groups.repeat_interleave(expert.group_size // group_size, dim=1)
    return replace(expert, groups=groups[:, : math.ceil(expert.depth / group_size)], group_size=group_size)


def _padded(expert: Coded, depth: int) -> Coded:
    """The further codes meet no input."""
    order = torch.arange(expert.num_inputs, dtype=torch.int32) if expert.input_order is None else expert.input_order
    num_groups = math.ceil(depth / expert.group_size)
    return replace(
        expert,
        codes=functional.pad(expert.codes, (0, (depth - expert.depth) * expert.format.bits // 8)),
        groups=functional.pad(expert.groups, (0, num_groups - expert.groups.shape[1])),
        input_order=functional.pad(order, (0, depth - len(order)), value=expert.num_inputs),
    )
