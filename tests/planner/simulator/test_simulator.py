from dataclasses import replace

import pytest
from msgspec import structs

from kvbaton.engine.config import Config
from kvbaton.engine.scheduling.cost import StepCost
from kvbaton.engine.step import RunnerInfo
from kvbaton.planner.bench.timings import summarize
from kvbaton.planner.simulator.machine import Machine, fit, plan_of, step_ms
from kvbaton.planner.simulator.simulator import simulate
from kvbaton.planner.sizing.gpus import GPUS, estimate
from kvbaton.planner.sizing.presets import PRESETS
from kvbaton.planner.workloads.workload import Arrival, Workload, synthetic

COST = StepCost(base_ms=10, row_ms=0.1, token_ms=0.2, key_ms=1e-4, pair_ms=1e-5)
MACHINE = Machine(RunnerInfo("none", b"", 2000, 32, max_batch=32, chunk_tokens=256), COST, 0.01, max_positions=4096)


def config_of(**settings):
    return Config.parse({"model": "none", "workers": 2} | settings)


def test_a_lone_request_takes_what_its_steps_cost():
    run = simulate(config_of(workers=1), MACHINE, Workload((Arrival(0, 100, 50),)))
    first_ms, *gaps_ms = run.timings[0].waits_ms
    assert first_ms == pytest.approx(MACHINE.entry_ms + COST.base_ms + COST.of_row(0, 100), abs=1)
    assert gaps_ms == pytest.approx([COST.base_ms + COST.of_row(start, 1) for start in range(100, 149)])


@pytest.mark.parametrize("ratio", ["1:1", "colocated"])
def test_repeating_steps_gives_what_planning_each_does(ratio):
    config, workload = config_of(ratio=ratio), synthetic("mixed", 60).at_rate(5)
    runs = [simulate(config, MACHINE, workload, every_step=every_step) for every_step in (False, True)]
    quick, exact = (summarize(workload, run.timings, config.slo) for run in runs)
    assert runs[0].totals.output_tokens == sum(arrival.num_output_tokens for arrival in workload.arrivals)
    assert quick.output_tokens_per_s == pytest.approx(exact.output_tokens_per_s, rel=0.02)
    assert quick.gap_ms["p50"] == pytest.approx(exact.gap_ms["p50"], rel=0.05)
    assert quick.ttft_ms["p50"] == pytest.approx(exact.ttft_ms["p50"], rel=0.2)


def test_a_shared_prefix_is_computed_once_and_a_slow_link_shows():
    config, workload = config_of(local_prefill="never"), synthetic("prefix")
    run = simulate(config, MACHINE, workload)
    assert [usage.prefill_tokens for usage in run.usage] == [2048 + 32 * 64, 0]
    slow = simulate(config, replace(MACHINE, block_ms=50), workload)
    assert slow.timings[0].waits_ms[1] > run.timings[0].waits_ms[1] + 1000


def worst_gap_ms(run):
    return max(max(timing.waits_ms[1:]) for timing in run.timings)


def test_the_time_that_gpus_take_to_connect_reaches_no_stream_and_no_route():
    config, workload = config_of(workers=8, ratio="1:3"), synthetic("8192:128", 40).at_rate(8)
    machine = estimate(PRESETS["llama-3-8b"], config, GPUS["h100"])
    slow, instant = (simulate(config, replace(machine, connect_ms=ms), workload) for ms in (1000, 0))
    assert worst_gap_ms(slow) <= config.slo.gap_ms
    assert slow.totals.blocks_moved > 0.9 * instant.totals.blocks_moved > 0


def test_a_decode_worker_that_takes_turns_does_not_wait_out_the_prefill_workers_steps():
    config, workload = config_of(tensor_parallel=4, local_prefill="never"), synthetic("4096:64", 20).at_rate(2)
    machine = estimate(PRESETS["llama-3-70b"], config, GPUS["h100"])
    assert machine.takes_turns and machine.time_ms(plan_of(1, 0, machine.info.chunk_tokens)) > config.slo.gap_ms
    assert worst_gap_ms(simulate(config, machine, workload)) <= config.slo.gap_ms


def test_a_slow_decode_worker_that_helps_with_prompts_keeps_a_handoffs_first_gap():
    slow = replace(MACHINE, cost=StepCost(base_ms=17, row_ms=0.6, token_ms=2.7, key_ms=2.5e-3, pair_ms=9e-4))
    run = simulate(config_of(), slow, synthetic("mixed", 80).scaled(0.25).at_rate(1))
    assert run.totals.blocks_moved and run.usage[1].prefill_tokens
    assert max(timing.waits_ms[1] for timing in run.timings) <= 100


def test_a_decode_worker_takes_full_steps_until_a_handoff_is_near():
    slow = replace(MACHINE, cost=StepCost(base_ms=25, row_ms=0.3, token_ms=1.5, key_ms=1e-3, pair_ms=4e-4))
    long, short = simulate(config_of(), slow, Workload((Arrival(0, 2048, 8), Arrival(0.5, 116, 8)))).timings
    assert short.waits_ms[0] < 5 * 70  # four steps of 29 tokens
    assert max(long.waits_ms[1:]) <= 100


def test_workers_that_step_at_once_slow_each_other():
    config, crowded = config_of(ratio="colocated"), replace(MACHINE, crowding=1.5)
    alone, together = (
        simulate(config, crowded, Workload((Arrival(0, 100, 200),) * n), every_step=True) for n in (1, 2)
    )
    assert together.timings[0].waits_ms[100] == pytest.approx(1.5 * alone.timings[0].waits_ms[100])


def test_a_prefix_that_rows_share_is_read_once():
    machine, plan = replace(MACHINE, shares_reads=True), plan_of(1, 70, 1)
    rows = [structs.replace(plan.rows[0], blocks=blocks) for blocks in ((0, 1, 2), (0, 1, 3), (0, 4, 5), (6, 7, 8))]
    plan = structs.replace(plan, rows=tuple(rows))
    assert MACHINE.time_ms(plan) - machine.time_ms(plan) == pytest.approx(3 * 32 * COST.key_ms)


def test_a_step_costs_no_more_once_the_window_is_full():
    machine = replace(MACHINE, info=structs.replace(MACHINE.info, window=64, sink_tokens=4))
    assert machine.time_ms(plan_of(8, 30, 1)) == MACHINE.time_ms(plan_of(8, 30, 1))
    assert machine.time_ms(plan_of(8, 4000, 1)) == MACHINE.time_ms(plan_of(8, 67, 1))  # 68 keys, with its own


def test_a_request_that_cannot_fit_fails_alone():
    run = simulate(config_of(), MACHINE, Workload((Arrival(0, 5000, 4), Arrival(0, 50, 4))))
    assert "exceed the limit of 4096" in run.timings[0].error
    assert (run.timings[1].error, run.timings[1].num_tokens) == (None, 4)


@pytest.mark.parametrize("overlap", [1, 2])
def test_the_fit_predicts_a_step_that_it_has_not_seen(overlap):
    shapes = [(1, 0, 1), (1, 0, 64), (1, 0, 256), (8, 0, 1), (32, 0, 1), (8, 512, 1), (1, 1024, 256)]
    cost = fit([(plan_of(*shape), step_ms(COST, overlap, plan_of(*shape))) for shape in shapes], overlap)
    unseen = plan_of(3, 700, 20)
    assert step_ms(cost, overlap, unseen) == pytest.approx(step_ms(COST, overlap, unseen), rel=0.03)
