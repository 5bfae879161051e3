"""Routes and steps on shared cores, with SmolLM2-135M's costs on two of them."""

from dataclasses import replace

import pytest
from msgspec import structs

from kvbaton.cluster.router.neighbours import crowding
from kvbaton.engine.scheduling.cost import StepCost
from kvbaton.engine.step import RunnerInfo
from kvbaton.planner.simulator.machine import Machine
from kvbaton.planner.simulator.simulator import simulate
from kvbaton.planner.workloads.workload import Arrival, Workload, synthetic

from .machines import config_of

INFO = RunnerInfo("none", b"", 2000, 32, max_batch=64, chunk_tokens=256, num_shared_cores=2)
SHARED = Machine(INFO, StepCost(10, 0.2, 0.7, 1e-3, 3e-4), block_ms=0.2, crowding=2)
DIVIDED = replace(SHARED, info=structs.replace(INFO, num_shared_cores=0), cost=SHARED.cost.scaled(2), crowding=1)
STREAMS = [Arrival(0, 32, 400)] * 8


@pytest.mark.parametrize(
    ("num_shared_cores", "num_workers", "expected"),
    [(0, 4, 1), (2, 1, 1), (2, 2, 2), (3, 2, 3), (16, 3, 3.2), (2, 4, 4), (1, 1, 1)],
)
def test_a_worker_counts_only_on_the_cores_that_it_is_sure_of(num_shared_cores, num_workers, expected):
    assert crowding(num_shared_cores, num_workers) == pytest.approx(expected)


def run_of(machine, workload, **settings):
    return simulate(config_of(**{"workers": 2} | settings), machine, workload, every_step=True)


def prompt_tokens(run):
    """Of the prefill worker, and of the decode worker."""
    return [usage.prefill_tokens for usage in run.usage]


def end_s(run):
    return max(timing.ended_s for timing in run.timings)


def test_a_burst_stays_on_the_decode_worker_and_takes_no_longer_than_on_one_worker_with_all_cores():
    burst = synthetic("256:64", 16)
    run = run_of(SHARED, burst)
    assert prompt_tokens(run) == [0, 16 * 256]
    assert end_s(run) == pytest.approx(end_s(run_of(replace(SHARED, crowding=1), burst, workers=1)), rel=0.01)
    assert max(gap_ms for timing in run.timings for gap_ms in timing.gaps_ms) < 100


def test_a_burst_with_one_prefix_computes_it_once():
    burst = Workload((Arrival(0, 2048 + 64, 8, segments=(0,)),) * 16, segment_tokens=2048)
    assert sum(prompt_tokens(run_of(SHARED, burst))) == 2048 + 16 * 64


@pytest.mark.parametrize(("machine", "settings"), [(DIVIDED, {}), (SHARED, {"local_prefill": "never"})])
def test_otherwise_the_prefill_worker_takes_most_of_a_burst(machine, settings):
    on_prefill_worker, on_decode_worker = prompt_tokens(run_of(machine, synthetic("256:64", 16), **settings))
    assert on_prefill_worker > on_decode_worker


def test_running_streams_are_spared_and_keep_the_pace_of_their_own_cores():
    run = run_of(SHARED, Workload((*STREAMS, Arrival(1, 4096, 2), Arrival(2, 4096, 2))))
    assert prompt_tokens(run)[0] == 2 * 4096
    alone = run_of(DIVIDED, Workload(tuple(STREAMS)))
    most_ms, most_alone_ms = (max(max(timing.gaps_ms[8:]) for timing in each.timings[:8]) for each in (run, alone))
    assert most_ms < 1.3 * most_alone_ms


def test_with_no_stream_a_decode_worker_takes_steps_that_the_gap_does_not_limit():
    prompt = Workload((Arrival(0, 2048, 2),))
    default, loose = (run_of(SHARED, prompt, slo={"gap_ms": gap_ms}) for gap_ms in (100, 2000))
    assert prompt_tokens(default) == [0, 2048]
    assert default.timings[0].ttft_ms == pytest.approx(loose.timings[0].ttft_ms)
