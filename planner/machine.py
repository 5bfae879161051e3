"""What the simulator needs to know of a worker's hardware: its sizes, and how long things take on it."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..engine.cost import CostFit, StepCost
from ..engine.step import Row, RunnerInfo, SequenceId, StepPlan

Timing = tuple[StepPlan, float]


@dataclass(frozen=True)
class Machine:
    info: RunnerInfo
    cost: StepCost
    block_ms: float  # to move one block to another worker
    max_positions: int = 1 << 30
    crowded_cost: StepCost | None = None  # while all the others are stepping too, if that slows it
    overlap: float = 1.0  # see `step_ms`
    entry_ms: float = 2.0  # what HTTP adds to a first token

    def cost_beside(self, busy_share: float) -> StepCost:
        """While that share of the other workers are stepping."""
        if self.crowded_cost is None:
            return self.cost
        pairs = zip(self.cost, self.crowded_cost, strict=True)
        return StepCost(*(alone + (crowded - alone) * busy_share for alone, crowded in pairs))


def plan_of(num_rows: int, start: int, num_tokens: int) -> StepPlan:
    return StepPlan((Row(SequenceId(0), start, (0,) * num_tokens, ()),) * num_rows)


def step_ms(cost: StepCost, overlap: float, plan: StepPlan) -> float:
    """Kernels multiply while they read the weights, so a few rows cost little more than one.

    The two times are joined by a norm of the order `overlap`: 1 adds them, and a high one takes the longer.
    """
    linear_ms = cost.base_ms + sum(cost.of_row(row.start, len(row.token_ids)) for row in plan.rows)
    return linear_ms - _hidden_ms(cost, overlap, plan) if overlap > 1 else linear_ms


def _hidden_ms(cost: StepCost, overlap: float, plan: StepPlan) -> float:
    products_ms = cost.token_ms * sum(len(row.token_ids) for row in plan.rows)
    return float(cost.base_ms + products_ms - (cost.base_ms**overlap + products_ms**overlap) ** (1 / overlap))


def fit(timings: Sequence[Timing], overlap: float) -> StepCost:
    """The worker's own linear fit, each time with what the last one says that the overlap hid put back."""
    cost = CostFit(timings).cost
    for _ in range(12):
        cost = CostFit((plan, ms + _hidden_ms(cost, overlap, plan)) for plan, ms in timings).cost
    return cost
