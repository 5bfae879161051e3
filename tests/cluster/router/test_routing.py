"""Where prompts run once their delay to streams is priced, with Llama-3-8B's costs on an H100."""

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
    assert min(num_prompts) >= 5 and max(num_prompts) <= 12


def test_beside_streams_a_cached_prompt_stays_local_and_a_new_one_does_not():
    streams = [Arrival(0.1 * number, 8192 + 8, 400, segments=(0,)) for number in range(4)]
    cached, new = Arrival(1.0, 8192 + 8, 8, segments=(0,)), Arrival(1.5, 2048, 8)
    config = config_of(workers=2, ratio="1:1")
    before, after_cached, after_new = (
        simulate(config, H100, Workload((*streams, *more), segment_tokens=8192)) for more in ((), (cached,), (new,))
    )
    assert after_cached.totals.blocks_moved == before.totals.blocks_moved
    assert after_new.totals.blocks_moved == before.totals.blocks_moved + 2048 // 256
