"""Which experts each token chooses, in plain torch. It never reads a value, so a graph can capture it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.spec import ExpertsSpec
from .base import Experts, Weight
from .coded import widened


class Choices(NamedTuple):
    experts: Tensor  # [tokens, chosen]
    weights: Tensor  # the same shape, in float32


def route(x: Tensor, experts: Experts[Weight], linear: Callable[[Tensor, Weight], Tensor]) -> Choices:
    """`linear` is the backend's product, which is taken in float32."""
    spec = experts.spec
    bias = experts.router.bias
    logits = linear(
        x.float(), Weight(widened(experts.router.data, torch.float32), None if bias is None else bias.float())
    )
    scores = logits.sigmoid() if spec.sigmoid else logits.softmax(dim=-1)
    merits = scores if experts.choice_bias is None else scores + experts.choice_bias
    if spec.num_chosen_groups < spec.num_groups:
        merits = _within_best_groups(merits, spec)
    chosen = merits.topk(spec.num_chosen).indices
    weights = scores.gather(1, chosen)
    if spec.normalizes:
        weights = weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)
    if experts.scales is not None:
        weights = weights * experts.scales[chosen]
    return Choices(chosen, weights * spec.scale)


def _within_best_groups(merits: Tensor, spec: ExpertsSpec) -> Tensor:
    groups = merits.view(len(merits), spec.num_groups, -1)
    group_merits = groups.topk(2).values.sum(dim=-1)
    worst = group_merits.topk(spec.num_groups - spec.num_chosen_groups, largest=False).indices
    penalties = torch.zeros_like(group_merits).scatter_(1, worst, -torch.inf)
    return (groups + penalties[..., None]).flatten(1)
