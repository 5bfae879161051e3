"""How long a step takes: a linear model, fitted to the steps that a worker has run."""

from collections.abc import Iterable
from operator import mul
from typing import NamedTuple

from .step import StepPlan


class StepCost(NamedTuple):
    base_ms: float  # reading the weights
    row_ms: float  # the output head and sampling
    token_ms: float  # the matrix products
    key_ms: float  # reading one token of a row's context
    pair_ms: float  # attention from one token to another

    def of_row(self, start: int, num_tokens: int) -> float:
        """What a row adds to a step."""
        attention_ms = self.key_ms * (start + num_tokens) + self.pair_ms * num_tokens * (start + num_tokens / 2)
        return self.row_ms + self.token_ms * num_tokens + attention_ms

    @classmethod
    def mean(cls, costs: Iterable["StepCost"]) -> "StepCost":
        return cls(*(sum(column) / len(column) for column in zip(*costs, strict=True)))


def _features(plan: StepPlan) -> list[float]:
    num_tokens = num_keys = num_pairs = 0.0
    for row in plan.rows:
        count = len(row.token_ids)
        num_tokens += count
        num_keys += row.start + count
        num_pairs += count * (row.start + count / 2)
    return [1.0, len(plan.rows), num_tokens, num_keys, num_pairs]


class CostFit:
    """Non-negative least squares on relative error, kept up to date by a little coordinate descent after each step.

    Old steps fade, but the probes from start-up do not: a worker that has only decoded still knows what prefill costs.
    """

    _MEMORY = 0.98
    _PROBE_WEIGHT = 0.2

    def __init__(self, probes: Iterable[tuple[StepPlan, float]]) -> None:
        size = len(StepCost._fields)
        # The normal equations, each row followed by its right-hand side.
        self._probed = [[0.0] * (size + 1) for _ in range(size)]
        for plan, elapsed_ms in probes:
            self._probed = self._blend(self._probed, 1.0, plan, elapsed_ms, self._PROBE_WEIGHT)
        self._recent = [[0.0] * (size + 1) for _ in range(size)]
        self.cost = StepCost(*[0.0] * size)
        self._descend(num_sweeps=500)

    def observe(self, plan: StepPlan, elapsed_ms: float) -> None:
        self._recent = self._blend(self._recent, self._MEMORY, plan, elapsed_ms, 1.0)
        self._descend(num_sweeps=2)

    @staticmethod
    def _blend(old: list[list[float]], keep: float, plan: StepPlan, ms: float, weight: float) -> list[list[float]]:
        scaled = [feature / max(ms, 1e-3) for feature in _features(plan)]
        return [
            [keep * cell + weight * x * y for cell, y in zip(row, (*scaled, 1.0), strict=True)]
            for row, x in zip(old, scaled, strict=True)
        ]

    def _descend(self, num_sweeps: int) -> None:
        weights = list(self.cost)
        for _ in range(num_sweeps):
            for i, (probed, recent) in enumerate(zip(self._probed, self._recent, strict=True)):
                residual = probed[-1] + recent[-1] - sum(map(mul, probed, weights)) - sum(map(mul, recent, weights))
                weights[i] = max(1e-9, weights[i] + residual / (probed[i] + recent[i]))  # no work is ever free
        self.cost = StepCost(*weights)
