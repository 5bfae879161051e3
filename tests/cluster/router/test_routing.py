"""Where prompts run once their delay to streams is priced, with Llama-3-8B's costs on an H100."""

import pytest

from kvbaton.planner.bench.timings import summarize
from kvbaton.planner.simulator.simulator import simulate
from kvbaton.planner.workloads.workload import Arrival, Workload, synthetic

from .machines import H100, config_of


def prompt_tokens_by_role(run):
    """What the prefill workers computed, and what the decode workers did. Only the latter sample more than once."""
    on_decode_workers = sum(usage.prefill_tokens for usage in run.usage if usage.output_tokens > len(run.timings))
    return sum(usage.prefill_tokens for usage in run.usage) - on_decode_workers, on_decode_workers


def test_steady_prompts_go_to_prefill_workers_and_leave_the_streams_alone():
    config, workload = config_of(workers=8, ratio="1:3"), synthetic("2048:128", 300).at_rate(15)
    run = simulate(config, H100, workload)
    on_prefill_workers, _ = prompt_tokens_by_role(run)
    assert on_prefill_workers > 240 * 2048
    assert summarize(workload, run.timings, config.slo).gap_ms["p99"] < 8


def test_a_burst_on_an_idle_cluster_spreads_over_decode_workers_too():
    run = simulate(config_of(workers=8, ratio="1:3"), H100, synthetic("2048:16", 64))
    num_prompts = [usage.prefill_tokens // 2048 for usage in run.usage]
    assert min(num_prompts) >= 5  # an even share is 8


def test_beside_streams_a_cached_prompt_stays_local_and_a_new_one_does_not():
    streams = [Arrival(0.1 * number, 8192 + 8, 400, segments=(0,)) for number in range(4)]
    cached, new = Arrival(1.0, 8192 + 8, 8, segments=(0,)), Arrival(1.5, 2048, 8)
    config = config_of(workers=2, ratio="1:1")
    before, after_cached, after_new = (
        simulate(config, H100, Workload((*streams, *more), segment_tokens=8192)) for more in ((), (cached,), (new,))
    )
    assert after_cached.totals.blocks_moved == before.totals.blocks_moved
    assert after_new.totals.blocks_moved == before.totals.blocks_moved + 2048 // 256


def test_a_first_token_waits_for_the_second_only_where_two_steps_would_break_the_gap():
    workload = synthetic("2048:64", 60).at_rate(15)
    tight, loose = (
        simulate(config_of(workers=2, local_prefill="never", slo={"gap_ms": gap_ms}), H100, workload).timings
        for gap_ms in (13, 100)
    )
    assert max(max(timing.gaps_ms) for timing in tight) < 13 < max(timing.gaps_ms[0] for timing in loose)
    for held, sent in zip(tight, loose, strict=True):
        assert held.ttft_ms == pytest.approx(sent.ttft_ms + sent.gaps_ms[0], abs=8)


def test_streams_are_not_spared_at_the_price_of_the_first_token_limit():
    streams = [Arrival(0, 16, 400)] * 100
    prompts = [Arrival(0.5, 2048, 2)] * 24  # 1.4 s on the one prefill worker
    config = config_of(workers=2, slo={"ttft_ms": 1000})
    run = simulate(config, H100, Workload((*streams, *prompts)))
    assert all(timing.meets(config.slo) for timing in run.timings)
