"""What the load meter reads, and what the balancer makes of it, with a CPU's costs and with a GPU's."""

from statistics import mean

import pytest

from kvbaton.cluster.router.router import Router
from kvbaton.planner.simulator.simulator import simulate
from kvbaton.planner.workloads.workload import Arrival, Workload, synthetic

from .machines import CPU, H100, config_of


def loads_of(machine, workload, **settings):
    """The load at each tick."""
    loads = []

    class Watched(Router):
        def tick(self, now_ms):
            super().tick(now_ms)
            loads.append(self.meter.load)

    simulate(config_of(**settings), machine, workload, Watched)
    return loads


def changes(run):
    return [note.partition(", as ")[0] for _, note in run.notes]


@pytest.mark.parametrize("ratio", ["1:1", "colocated"])
@pytest.mark.parametrize("machine", [CPU, H100], ids=["cpu", "gpu"])
def test_one_stream_needs_its_share_of_a_steps_spare_time(machine, ratio):
    loads = loads_of(machine, Workload((Arrival(0, 2, 400 if machine is CPU else 3000),)), workers=2, ratio=ratio)
    cost = machine.cost
    row_ms = cost.of_row(2, 1)
    share = max(row_ms / (100 - cost.base_ms), 1 / machine.info.max_batch)
    as_if_full = (row_ms + share * cost.base_ms) / (cost.base_ms + row_ms)  # its tokens' cost, at the speed it has
    assert loads[-2].decode == pytest.approx(max(share, as_if_full), rel=0.35)


@pytest.mark.parametrize("gap_ms", [30, 60, 72, 96, 200])
@pytest.mark.parametrize("arrival", [Arrival(0, 2, 400), Arrival(0, 2000, 1)], ids=["stream", "prompt"])
def test_one_request_never_asks_for_a_second_worker(arrival, gap_ms):
    loads = loads_of(CPU, Workload((arrival,)), workers=1, slo={"gap_ms": gap_ms})
    assert 0.1 < max(load.utilization(0, 1) for load in loads) < 0.8


def test_prompts_need_the_time_that_their_workers_are_busy():
    config = {"workers": 8, "ratio": "1:1", "local_prefill": "never"}
    loads = loads_of(H100, synthetic("2048:2", 600).at_rate(30), **config)
    busy = 30 * (H100.cost.base_ms + H100.cost.of_row(0, 2048)) / 1000
    assert mean(load.prefill for load in loads[40:]) == pytest.approx(busy, rel=0.15)


def test_two_workers_go_colocated_for_streams_and_split_again_for_prompts_beside_a_tight_gap():
    streams = [Arrival(0, 2000, 200)] * 100
    prompts = [Arrival(30 + number / 8, 2048, 48) for number in range(240)]
    config = config_of(workers=2, ratio="auto", slo={"gap_ms": 13})
    run = simulate(config, H100, Workload((*streams, *prompts)))
    assert changes(run) == ["ratio 1:1 -> colocated", "ratio colocated -> 1:1"]


def test_a_colocated_cluster_splits_again_once_a_split_has_long_had_room():
    burst, lull = [Arrival(0, 2048, 2)] * 100, [Arrival(second, 64, 8) for second in range(5, 30)]
    run = simulate(config_of(workers=2, ratio="auto", timeouts={"idle_s": 10}), H100, Workload((*burst, *lull)))
    assert changes(run) == ["ratio 1:1 -> colocated", "ratio colocated -> 1:1"]
    assert run.notes[1][0] > 10 + max(timing.ended_s for timing in run.timings[:100])


def test_steady_traffic_that_fills_both_roles_unevenly_goes_colocated_once():
    workload = synthetic("2048:16", 600).at_rate(24)
    auto, split = (simulate(config_of(workers=2, ratio=ratio), H100, workload) for ratio in ("auto", "1:1"))
    assert changes(auto) == ["ratio 1:1 -> colocated"] and "colocated" in auto.notes[0][1].partition(", as ")[2]
    assert mean(timing.ttft_ms for timing in auto.timings) < mean(timing.ttft_ms for timing in split.timings)
