"""What the simulator needs to know of a worker's hardware: its sizes, and how long things take on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import structs

from ...engine.scheduling.cost import CostFit, StepCost
from ...engine.step import Row, RunnerInfo, SequenceId, StepPlan, WorkerId
from ...transfer.fetch.link import Endpoint

_NUM_REFITS = 12


class StepTiming(NamedTuple):
    plan: StepPlan
    elapsed_ms: float


@dataclass(frozen=True)
class Machine:
    """One worker's hardware and model, profiled or estimated."""

    info: RunnerInfo
    cost: StepCost
    block_ms: float  # to move one block to another worker
    max_positions: int = 1 << 30
    crowding: float = 1.0  # how many times longer a step takes while all the other workers are stepping too
    overlap: float = 1.0  # see `step_ms`
    entry_ms: float = 2.0  # what HTTP adds to a first token
    shares_reads: bool = False  # a prefix that a step's rows have in common is read once
    connect_ms: float = 0.0  # to open a channel. Only NCCL takes any to speak of
    takes_turns: bool = False  # it runs no step during a transfer

    def endpoint(self, worker_id: WorkerId) -> Endpoint:
        """As much of a worker's as the router decides by."""
        gpu = str(worker_id) if self.connect_ms else None
        return Endpoint(str(worker_id), "", gpu, mapping=b"", rendezvous=("", 0), takes_turns=self.takes_turns)

    def time_ms(self, plan: StepPlan) -> float:
        """How long a step takes with the other workers idle."""
        time_ms = step_ms(self.cost, self.overlap, within_window(plan, self.info))
        if self.shares_reads:
            time_ms -= _num_shared_blocks(plan) * self.info.block_size * self.cost.key_ms
        return time_ms * plan.layer_share

    def core_part(self, slowdown: float) -> float:
        """What a worker's `Cores.part` is while the others slow it so."""
        return 1 / slowdown if self.info.shares_cores else 1.0

    def timed_ms(self, time_ms: float, slowdown: float) -> float:
        """What a worker's own clock makes of a step that the others slowed. Core time does not show them."""
        return time_ms if self.info.shares_cores else time_ms * slowdown


def plan_of(num_rows: int, start: int, num_tokens: int) -> StepPlan:
    """A plan of equal rows, which is good only for working out its cost."""
    return StepPlan((Row(SequenceId(0), start, (0,) * num_tokens, ()),) * num_rows)


def within_window(plan: StepPlan, info: RunnerInfo) -> StepPlan:
    """A plan that costs the same without a window as `plan` does with one: each row follows only what it can see."""
    if info.window is None:
        return plan
    max_context = info.sink_tokens + info.window - 1  # a window includes the token's own position
    return StepPlan(tuple(structs.replace(row, start=min(row.start, max_context)) for row in plan.rows))


def step_ms(cost: StepCost, overlap: float, plan: StepPlan) -> float:
    """How long a step takes, given that kernels multiply while they read the weights.

    So a few rows cost little more than one. The two times are joined by a norm of the order `overlap`: 1 adds them,
    and a high one takes the longer.
    """
    time_ms = cost.weights_ms(_num_tokens(plan)) + sum(cost.of_row(row.start, len(row.token_ids)) for row in plan.rows)
    if overlap > 1:
        time_ms -= _hidden_ms(cost, overlap, plan)
    return time_ms


def _hidden_ms(cost: StepCost, overlap: float, plan: StepPlan) -> float:
    """The time saved by reading the weights and multiplying at once."""
    weights_ms = cost.weights_ms(_num_tokens(plan))
    products_ms = cost.token_ms * _num_tokens(plan)
    joined_ms = float((weights_ms**overlap + products_ms**overlap) ** (1 / overlap))
    return weights_ms + products_ms - joined_ms


def _num_tokens(plan: StepPlan) -> int:
    return sum(len(row.token_ids) for row in plan.rows)


def _num_shared_blocks(plan: StepPlan) -> int:
    """How many of the rows' blocks an earlier row has already read."""
    tables = [row.blocks for row in plan.rows]
    return sum(map(len, tables)) - len(set().union(*tables))


def fit(timings: Sequence[tuple[StepPlan, float]], overlap: float, chosen_share: float = 0.0) -> StepCost:
    """The costs for which `step_ms` best matches the timings.

    A worker's own fit is linear. So it is repeated, each time adding back what the last fit says that overlap hid.
    """
    cost = CostFit(timings, chosen_share).cost
    for _ in range(_NUM_REFITS):
        unhidden = [(plan, elapsed_ms + _hidden_ms(cost, overlap, plan)) for plan, elapsed_ms in timings]
        cost = CostFit(unhidden, chosen_share).cost
    return cost
