"""How long a step takes: a model that is linear in its costs, fitted to the steps that a worker has run."""

from collections import Counter
from collections.abc import Iterable
from operator import mul
from typing import NamedTuple

from ..step import StepPlan


class StepCost(NamedTuple):
    base_ms: float  # reading all the weights
    row_ms: float  # the output head and sampling
    token_ms: float  # the matrix products
    key_ms: float  # reading one token of a row's context
    pair_ms: float  # attention from one token to another
    experts_ms: float = 0.0  # the part of `base_ms` that is for experts
    chosen_share: float = 0.0  # of the experts, for one token

    def weights_ms(self, num_tokens: int) -> float:
        """Reading what a step of that many tokens needs: `base_ms`, less the experts that none of them chooses."""
        return self.base_ms - self.experts_ms * unread_share(self.chosen_share, num_tokens)

    def of_row(self, start: int, num_tokens: int) -> float:
        """What a row adds to a step."""
        attention_ms = self.key_ms * (start + num_tokens) + self.pair_ms * num_tokens * (start + num_tokens / 2)
        return self.row_ms + self.token_ms * num_tokens + attention_ms

    def scaled(self, factor: float) -> "StepCost":
        """The cost of steps that run only a share of the layers, or on a share of the cores."""
        return StepCost(*(term * factor for term in self))._replace(chosen_share=self.chosen_share)

    def of_round(self, num_stages: int) -> "StepCost":
        """For a worker with a step in each stage: between a stream's tokens, a stage reads its weights for each."""
        return self._replace(base_ms=self.base_ms * num_stages, experts_ms=self.experts_ms * num_stages)

    @classmethod
    def mean(cls, costs: Iterable["StepCost"]) -> "StepCost":
        return cls(*(sum(column) / len(column) for column in zip(*costs, strict=True)))


def unread_share(chosen_share: float, num_tokens: float) -> float:
    """Of the experts, if tokens choose independently and evenly."""
    return float((1 - chosen_share) ** num_tokens)


class _StepShape(NamedTuple):
    """What the first terms of `StepCost` are multiplied by."""

    one: float
    num_rows: float
    num_tokens: float
    num_keys: float
    num_pairs: float


class _StepKind(NamedTuple):
    size_class: int  # 1 to 3 tokens, 4 to 15, 16 to 63, and so on
    has_long_contexts: bool


def _shape_of(plan: StepPlan) -> _StepShape:
    num_tokens = num_keys = num_pairs = 0.0
    for row in plan.rows:
        count = len(row.token_ids)
        num_tokens += count
        num_keys += row.start + count
        num_pairs += count * (row.start + count / 2)
    return _StepShape(1.0, len(plan.rows), num_tokens, num_keys, num_pairs)


def _kind_of(shape: _StepShape) -> _StepKind:
    size_class = (int(shape.num_tokens).bit_length() + 1) // 2
    return _StepKind(size_class, has_long_contexts=shape.num_pairs >= 512 * shape.num_tokens)


class CostFit:
    """Non-negative least squares on relative error, kept up to date by a little coordinate descent after each step.

    Each kind of step counts the same however often it runs, and fades only as others of its kind do. Small steps hide
    their arithmetic behind the reading of weights, so a worker that learnt from them alone would make chunks too large.
    """

    _NEWEST_SHARE = 0.2

    def __init__(self, probes: Iterable[tuple[StepPlan, float]], chosen_share: float = 0.0) -> None:
        """A model with experts has a `chosen_share`, and its fit a further term."""
        self._chosen_share = chosen_share
        self._terms_ms = [0.0] * (len(_StepShape._fields) + bool(chosen_share))
        # For each kind, its mean normal equations: row after row, each followed by its right-hand side.
        self._kinds: dict[_StepKind, list[float]] = {}
        counts: Counter[_StepKind] = Counter()
        for plan, elapsed_ms in probes:
            shape = _shape_of(plan)
            counts[_kind_of(shape)] += 1
            self._blend(shape, elapsed_ms, share=1 / counts[_kind_of(shape)])
        self.cost = self._descend(num_sweeps=500)

    def observe(self, plan: StepPlan, elapsed_ms: float) -> None:
        self._blend(_shape_of(plan), elapsed_ms / plan.layer_share, self._NEWEST_SHARE)
        self.cost = self._descend(num_sweeps=2)

    def _blend(self, shape: _StepShape, elapsed_ms: float, share: float) -> None:
        """Move the equations of the step's kind that share of the way to the step's own."""
        kind = _kind_of(shape)
        amounts = list(shape)
        if self._chosen_share:
            amounts.append(1 - unread_share(self._chosen_share, shape.num_tokens))
        scaled = [amount / max(elapsed_ms, 1e-3) for amount in amounts]
        newest = [left * right for left in scaled for right in (*scaled, 1.0)]
        before = self._kinds.get(kind, newest)
        self._kinds[kind] = [old + share * (new - old) for old, new in zip(before, newest, strict=True)]

    def _descend(self, num_sweeps: int) -> StepCost:
        weights = self._terms_ms
        cells = list(map(sum, zip(*self._kinds.values(), strict=True)))
        width = len(weights) + 1
        rows = [cells[start : start + width] for start in range(0, len(cells), width)]
        for _ in range(num_sweeps):
            for term, row in enumerate(rows):
                residual = row[-1] - sum(map(mul, row, weights))
                weights[term] = max(1e-9, weights[term] + residual / row[term])  # no work is ever free
        cost = StepCost(*weights)
        if not self._chosen_share:
            return cost
        return cost._replace(base_ms=cost.base_ms + cost.experts_ms, chosen_share=self._chosen_share)
