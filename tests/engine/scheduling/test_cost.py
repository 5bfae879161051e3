import pytest

from kvbaton.engine.config import Slo
from kvbaton.engine.scheduling.budget import Budget
from kvbaton.engine.scheduling.cost import CostFit, StepCost
from kvbaton.planner.simulator.machine import plan_of, step_ms

PROBES = [(1, 0, 1), (1, 0, 64), (8, 0, 1), (1, 1024, 16), (1, 1024, 1)]


def real_ms(num_rows, start, num_tokens):
    """Whichever is slower: reading the weights, or the arithmetic."""
    return max(24, 1.8 * num_rows * num_tokens) + 4e-4 * num_rows * num_tokens * start


def probed():
    return CostFit((plan_of(*shape), real_ms(*shape)) for shape in PROBES)


def predicted_ms(fit, num_rows, start, num_tokens):
    return fit.cost.base_ms + num_rows * fit.cost.of_row(start, num_tokens)


def test_many_small_steps_do_not_make_a_chunk_look_cheap():
    fit = probed()
    for shape in [(1, 50, 1), (3, 50, 1), (1, 0, 8), (1, 8, 12)] * 100:
        fit.observe(plan_of(*shape), real_ms(*shape))
    assert predicted_ms(fit, 1, 0, 48) > 0.8 * real_ms(1, 0, 48)


def test_the_fit_follows_a_machine_that_slows_down():
    fit = probed()
    for shape in PROBES * 30:
        fit.observe(plan_of(*shape), 2 * real_ms(*shape))
    for shape in PROBES:
        assert predicted_ms(fit, *shape) == pytest.approx(2 * predicted_ms(probed(), *shape), rel=0.05)


WITH_EXPERTS = StepCost(100, 0.1, 0.2, 1e-4, 1e-5, experts_ms=96, chosen_share=1 / 32)


def test_the_fit_learns_that_few_tokens_read_few_experts():
    fit = CostFit(((plan_of(*shape), step_ms(WITH_EXPERTS, 1, plan_of(*shape))) for shape in PROBES), 1 / 32)
    for shape in [*PROBES, (1, 0, 256)] * 30:
        fit.observe(plan_of(*shape), step_ms(WITH_EXPERTS, 1, plan_of(*shape)))
    for plan in plan_of(1, 9, 1), plan_of(4, 9, 1), plan_of(32, 9, 1), plan_of(1, 0, 200):
        assert step_ms(fit.cost, 1, plan) == pytest.approx(step_ms(WITH_EXPERTS, 1, plan), rel=0.1)


def test_a_chunk_pays_for_the_experts_that_it_adds_to_a_step():
    budget = Budget(WITH_EXPERTS, Slo(gap_ms=100), 256, core_part=1, has_streams=True, handoff_imminent=False)
    budget.take_token(0)
    size = budget.chunk_size(0, 256)
    assert step_ms(WITH_EXPERTS, 1, plan_of(1, 0, 1 + size)) == pytest.approx(70, abs=2)
