"""One prompt over several workers. `drain` checks every token and block, and the fake model every layer."""

import inspect

import pytest
from msgspec.structs import replace

from kvbaton.cluster.router import pipeline
from kvbaton.cluster.router.attempts import Attempts
from kvbaton.engine.request import Finish, Request
from kvbaton.engine.scheduling.sequence import Sequence
from kvbaton.engine.step import Layers
from kvbaton.transfer.fetch.tier import Tier

from .scenario import FIRST_SEED_WITH_PIPELINES, run
from .test_recovery import FAULTS
from .test_scheduling import longest_gap_ms, prompt, tokens_run
from .world import World

INFO = {"num_blocks": 256, "num_layers": 6, "num_residual_blocks": 2}
LONG = prompt(1, 400)


def world_of(workers=3, info=None, **settings):
    return World(workers=workers, info=INFO | (info or {}), **{"ratio": "1:2", "local_prefill": "auto"} | settings)


def answered(world, tokens=LONG, **fields):
    call = world.submit(tokens, **fields)
    world.drain()
    return call


def first_token_ms(call):
    return call.times_ms[0] - call.sent_ms


def half_way(world, max_tokens=4):
    """A long prompt of which each stage has done part, and the stages' hosts."""
    call = world.submit(LONG, max_tokens)
    world.run_until(lambda: all(host.model.num_staged_tokens > 150 for host in world.hosts))
    return call, [world.hosts[worker_id] for worker_id in call.trace.pipeline_workers]


@pytest.mark.parametrize("num_nodes", [1, 9])
@pytest.mark.parametrize("info", [{}, {"depth": 2}, {"chunk_tokens": 7}, {"max_draft_tokens": 4}, {"max_batch": 1}])
def test_three_workers_bring_the_first_token_sooner(info, num_nodes):
    worlds = [world_of(info=info, num_nodes=num_nodes, long_prefill=setting) for setting in ("never", "auto")]
    alone, together = map(answered, worlds)
    assert alone.trace.pipeline_workers == () and sorted(together.trace.pipeline_workers) == [0, 1, 2]
    assert together.trace.pipeline_workers[-1] == together.trace.prefill_worker
    assert first_token_ms(alone) > 2.3 * first_token_ms(together)
    assert [host.model.num_staged_tokens for host in worlds[1].hosts] == [396] * 3


@pytest.mark.parametrize("num_blocks", [160, 400], ids=["the handoff waits for room", "room for both"])
def test_a_decode_worker_helps_with_the_prompt_that_it_is_handed(num_blocks):
    world = world_of(2, {"num_blocks": num_blocks}, ratio="1:1", slo={"gap_ms": 30})
    world.run_for(600)
    trace = answered(world).trace
    assert trace.pipeline_workers == (trace.decode_worker, trace.prefill_worker)
    assert tokens_run(world)[trace.decode_worker] == 3 and world.router.totals.recomputed_handoffs == 0


def test_stages_leave_only_whole_blocks_cached_and_the_costs_as_they_were():
    world = world_of(ratio="colocated", tiers={Tier.HOST: 500})
    cost = world.hosts[0].worker._fit.cost
    *helpers, last = answered(world, max_tokens=1).trace.pipeline_workers
    world.run_for(10)
    indexes = {worker.id: worker.index for worker in world.router.workers.values()}
    assert len(indexes[last].pooled) == len(indexes[last].tiered) == 100
    assert not any(indexes[helper].pooled or indexes[helper].tiered for helper in helpers)
    for host in world.hosts:
        assert host.worker._fit.cost.of_row(200, 16) == pytest.approx(cost.of_row(200, 16), rel=0.1)


@pytest.mark.parametrize("tiers", [{}, {Tier.HOST: 500}], ids=["in a pool", "in a tier"])
def test_every_stage_skips_a_cached_prefix(tiers):
    world = world_of(tiers=tiers)
    answered(world, LONG[:200], background=True)
    for host in world.hosts if tiers else ():
        host.worker._pool.reset()
    world.run_for(600)
    call = answered(world)
    assert call.trace.cached_tokens == 200
    assert [host.model.num_staged_tokens for host in world.hosts] == [196] * 3


@pytest.mark.parametrize(
    ("settings", "fields", "num_stages"),
    [
        ({"local_prefill": "never"}, {}, 0),
        ({"local_prefill": "never", "ratio": "2:1"}, {}, 2),
        ({"info": {"num_layers": 2}}, {}, 2),
        ({"info": {"num_shared_cores": 4}}, {}, 0),
        ({"info": {"num_shared_cores": 4}, "num_nodes": 2}, {}, 2),
        ({"info": {"chunk_tokens": 512, "num_blocks": 1024}}, {}, 0),
        ({"info": {"num_blocks": 120}}, {}, 0),
        ({"info": {"num_residual_blocks": 0}}, {}, 0),
        ({"info": {"window": 64}}, {}, 0),
        ({}, {"score_prompt": True}, 0),
        ({}, {"background": True}, 0),
    ],
)
def test_which_workers_are_stages(settings, fields, num_stages):
    assert len(answered(world_of(**settings), **fields).trace.pipeline_workers) == num_stages


def test_workers_on_one_gpu_are_not_stages_of_one_prompt():
    world = world_of()
    for worker, gpu in zip(world.router.workers.values(), "aab", strict=True):
        worker.endpoint = replace(worker.endpoint, gpu=gpu)
    assert len(answered(world).trace.pipeline_workers) == 2


def test_a_slow_link_prices_a_pipeline_out():
    world = world_of()
    world.router._transfers._price.ms = 20.0
    world.run_for(600)
    assert answered(world).trace.pipeline_workers == ()


def test_no_worker_helps_while_prompts_wait_or_it_has_a_stream():
    world = world_of()
    both = world.submit_all([Request(tuple(prompt(tag, 400)), 4) for tag in (2, 3)])
    world.drain()
    assert [call.trace.pipeline_workers for call in both] == [(), ()]

    stream = world.submit(prompt(4, 8), 300)
    world.run_until(lambda: len(stream.output) > 2)
    stages = answered(world).trace.pipeline_workers
    assert len(stages) == 2 and stream.trace.decode_worker not in stages


@pytest.mark.parametrize("ratio", ["1:2", "2:1", "colocated"])
@pytest.mark.parametrize("depth", [1, 2])
def test_a_later_prompt_waits_only_for_the_steps_under_way(ratio, depth):
    waits_ms = []
    for setting in ("never", "auto"):
        world = world_of(info={"depth": depth}, ratio=ratio, long_prefill=setting)
        long = world.submit(LONG)
        world.run_for(150)
        short = answered(world, prompt(2, 8), max_tokens=30)
        waits_ms.append(first_token_ms(short))
    assert waits_ms[1] < waits_ms[0] + 15 * depth  # a stage's step takes 10 ms or so
    assert longest_gap_ms(short) < world.config.slo.gap_ms
    assert long.trace.pipeline_workers and world.router.totals.replays == 0
    num_staged = world.hosts[long.trace.prefill_worker].model.num_staged_tokens
    assert 100 < num_staged < 300
    assert sum(host.model.num_tokens_run for host in world.hosts) == (400 - num_staged + 3) + (8 + 29)


@pytest.mark.parametrize("after_ms", [10, 100])
def test_a_stream_that_comes_during_a_stage_of_its_decode_worker_keeps_its_gap(after_ms):
    world = world_of(3, {"chunk_tokens": 128, "num_blocks": 512}, ratio="2:1", slo={"gap_ms": 30})
    world.run_for(600)
    long = world.submit(prompt(1, 900), 1)
    assert len(long.state.attempt.route.helpers) == 2
    world.run_for(after_ms)
    world.apply(local_prefill="never")  # so that the next prompt is handed over
    stream = answered(world, prompt(2, 8), max_tokens=10)
    assert stream.trace.link and longest_gap_ms(stream) < 30


def test_a_decode_workers_stage_is_not_slowed_for_the_handoff_of_its_own_prompt():
    times_ms = []
    for gap_ms in (10, 1000):
        world = world_of(2, {"chunk_tokens": 64, "num_blocks": 512}, ratio="1:1", slo={"gap_ms": gap_ms})
        world.run_for(600)
        call = answered(world, prompt(1, 900))
        assert call.trace.pipeline_workers == (call.trace.decode_worker, call.trace.prefill_worker)
        times_ms.append(first_token_ms(call))
    assert times_ms[0] == pytest.approx(times_ms[1], rel=0.02)


@pytest.mark.parametrize("num_nodes", [1, 9])
@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("fault", FAULTS)
def test_every_fault_at_every_stage(fault, place, num_nodes):
    world = world_of(num_nodes=num_nodes)
    call, stages = half_way(world)
    FAULTS[fault](stages[place])
    world.drain()
    assert call.last.finish is Finish.LENGTH
    if fault == "kill" and place < 2:  # the last stage still has what came through
        assert world.router.totals.replays == 1 and call.trace.cached_tokens > 140


def test_after_a_failed_fetch_the_last_stage_goes_on_alone():
    world = world_of()
    call, stages = half_way(world)
    world.loss_rate = 1.0
    world.run_until(lambda: call.state.attempt.pipeline is None)
    world.loss_rate = 0.0
    world.drain()
    assert world.router.totals.replays == 0 and 100 < stages[-1].model.num_tokens_run < 250


def test_a_cancelled_prompt_frees_every_stage_and_what_came_through_stays_cached():
    world = world_of()
    call, _ = half_way(world)
    world.abort(call)
    world.drain()
    assert 140 < answered(world).trace.cached_tokens < 200


@pytest.mark.parametrize("num_left", [1, 2])
def test_stages_drain(num_left):
    world = world_of()
    call, _ = half_way(world)
    world.apply(workers=num_left)
    world.drain()
    assert call.last.finish is Finish.LENGTH and world.router.totals.lost_workers == 0


def test_a_pipelined_prompt_is_preempted_like_any_other():
    world = world_of(2, {"num_blocks": 160}, ratio="1:1")
    call, _ = half_way(world, max_tokens=230)
    world.run_until(lambda: call.output)
    world.apply(local_prefill="never")  # so that the next prompt is handed over
    world.submit(prompt(2, 60), 150, priority=-1)
    world.drain()
    assert world.router.workers[call.trace.decode_worker].stats.num_preemptions


def skipped_layer(monkeypatch):
    split = pipeline.split_layers
    monkeypatch.setattr(pipeline, "split_layers", lambda *args: [Layers(0, 1, 6), *split(*args)[1:]])


def published_early(monkeypatch):
    """A helper caches its blocks under the prompt's own keys."""
    monkeypatch.setattr(Sequence, "is_helper", False)


@pytest.mark.parametrize(
    ("plant", "symptom"), [(skipped_layer, "a layer is missing"), (published_early, "lacks layers")]
)
def test_a_planted_bug_is_caught(plant, symptom, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):
        answered(world_of(tiers={Tier.HOST: 500}))


def test_the_seeds_end_pipelines_in_every_way(monkeypatch):
    ways = set()
    end_pipeline = Attempts._end_pipeline

    def recording(self, attempt):
        if attempt.pipeline is not None:
            ways.add(inspect.currentframe().f_back.f_code.co_name)
        end_pipeline(self, attempt)

    monkeypatch.setattr(Attempts, "_end_pipeline", recording)
    for seed in range(FIRST_SEED_WITH_PIPELINES, FIRST_SEED_WITH_PIPELINES + 40):
        assert run(seed).router.idle
    assert ways >= {"_last_stage_computed", "_make_way", "stage_event", "end"}
