"""`kv.replicate`: where replicas go, what they save, and what they give way to. `drain` checks the tokens."""

import pytest

from .test_scheduling import ROOMY, prompt, tokens_run
from .world import World

REPLICATED = {"ratio": "colocated", "kv": {"replicate": True}}
BLOCK = 4


def streaming(world, tag=1, length=400, max_tokens=600):
    call = world.submit(prompt(tag, length), max_tokens)
    world.run_until(lambda: len(call.output) >= 100)
    return call


def recomputed_after_a_kill(world, call):
    """How many tokens that had been run before are run again."""
    num_left = call.request.max_tokens - len(call.output)
    victim = world.hosts[call.trace.decode_worker]
    victim.kill()
    before = sum(tokens_run(world))
    world.drain()
    return sum(tokens_run(world)) - before - num_left


@pytest.mark.parametrize("info", [{}, {"window": 64}, {"num_groups": 3, "group_window": 64}], ids=str)
def test_a_replay_computes_only_the_tail(info):
    replicated, bare = (World(info=ROOMY | info, ratio="colocated", kv={"replicate": on}) for on in (True, False))
    assert recomputed_after_a_kill(replicated, streaming(replicated)) < 40  # a tick's tokens, and part of a block
    assert recomputed_after_a_kill(bare, streaming(bare)) > 490
    assert replicated.router.totals.blocks_replicated and not bare.router.totals.blocks_replicated


def test_a_recurrent_state_is_covered_up_to_its_last_snapshot():
    world = World(info=ROOMY | {"num_state_blocks": 2}, **REPLICATED)
    call = streaming(world, length=401)
    assert world.router.replica_coverage.num_covered == 400
    assert recomputed_after_a_kill(world, call) <= 101


def test_a_prompt_is_covered_while_it_is_computed():
    world = World(info=ROOMY | {"chunk_tokens": 16}, long_prefill="never", **REPLICATED)
    call = world.submit(prompt(1, 1000))
    world.run_until(lambda: sum(tokens_run(world)) > 800)
    assert not call.output and world.router.replica_coverage.num_covered > 700
    world.drain()


def test_the_holder_is_on_another_node():
    world = World(info=ROOMY, workers=4, num_nodes=2, **REPLICATED)
    call = streaming(world)
    source = world.router.workers[call.trace.decode_worker]
    (holder,) = [worker for worker in world.router.workers.values() if worker.index.pooled and worker is not source]
    assert holder.endpoint.node != source.endpoint.node


def test_after_a_handoff_only_the_output_is_copied():
    world = World(info=ROOMY, workers=3, ratio="1:2", kv={"replicate": True})
    streaming(world)
    assert world.router.replica_coverage.num_covered > 460
    assert world.router.totals.blocks_replicated <= 100 // BLOCK


def test_a_lost_holder_is_replaced_and_costs_the_stream_nothing():
    world = World(info=ROOMY, **REPLICATED)
    call = streaming(world)
    world.hosts[1 - call.trace.decode_worker].kill()
    world.run_until(lambda: world.router.totals.lost_workers)
    assert world.router.replica_coverage.num_covered == 0
    world.run_until(lambda: world.router.replica_coverage.num_covered > 500)
    world.drain()
    assert not world.router.totals.replays


def test_a_failing_link_is_left_alone_and_does_not_stall_a_worker_that_takes_turns():
    world = World(info=ROOMY, connect_ms=1, tensor_parallel=2, **REPLICATED)
    world.run_until(lambda: not world.router.is_connecting)
    world.loss_rate = 1
    call = world.submit(prompt(1, 40), 600)
    world.run_until(lambda: call.last, within_ms=15_000)
    assert world.router.totals.failed_transfers <= 2  # one transfer, at each of its ends

    world.loss_rate = 0
    world.run_for(20_000)
    streaming(world, tag=2)
    assert world.router.replica_coverage.num_covered > 400


def test_a_request_takes_the_whole_of_a_holders_pool_at_once():
    world = World(info={"num_blocks": 400, "chunk_tokens": 256}, long_prefill="never", **REPLICATED)
    streaming(world, max_tokens=300)
    assert world.router.replica_coverage.num_covered
    large = world.submit(prompt(2, 1590), 4)
    world.drain()
    assert large.trace.queue_ms < 5
    assert not any(worker.stats.num_preemptions for worker in world.router.workers.values())


def test_replicas_that_do_not_all_fit_do_not_evict_each_other():
    world = World(info={"num_blocks": 520, "chunk_tokens": 256}, **REPLICATED)
    calls = [world.submit(prompt(tag, 300), 100) for tag in range(6)]
    world.run_until(lambda: all(len(call.output) > 50 for call in calls))
    coverage = world.router.replica_coverage
    assert 0 < coverage.num_covered < coverage.num_tokens / 2
    world.drain()
    assert world.router.totals.blocks_replicated <= 6 * 400 // BLOCK
