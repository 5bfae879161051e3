"""What the router and the schedulers do with a pool for each role, and with stages."""

import pytest

from kvbaton.cluster.router.routing import route_costs

from .world import World


def roles(world):
    return sorted((worker.pool_name, worker.role) for worker in world.router.workers.values())


def test_a_ratio_adds_and_removes_workers_and_says_so():
    world = World(prefill={"workers": 1}, decode={"workers": 2, "tensor_parallel": 2})
    calls = [world.submit([tag] * 20, 60) for tag in range(4)]
    world.run_for(300)
    world.apply(ratio="2:1")
    assert world.router.balancer.notes == [
        "prefill workers 1 -> 2, as the config asks",
        "decode workers 2 -> 1, as the config asks",
    ]
    world.drain()
    assert roles(world) == [("decode", "decode"), ("prefill", "prefill"), ("prefill", "prefill")]
    assert all(len(call.output) == 60 for call in calls)


@pytest.mark.parametrize(("lost", "survivor"), [("prefill", "decode"), ("decode", "prefill")])
def test_a_pool_serves_alone_while_the_other_is_empty(lost, survivor):
    world = World(prefill={"pipeline_parallel": 2}, decode={"tensor_parallel": 2})
    world._wanted = lambda: {survivor: 1}
    call = world.submit([1] * 20, 40)
    world.run_until(lambda: len(call.output) > 3)
    next(host for host in world.hosts if host.pool_name == lost).kill()
    world.run_until(lambda: call.last)
    assert roles(world) == [(survivor, "colocated")] and len(call.output) == 40
    del world._wanted
    world.drain()
    assert roles(world) == [("decode", "decode"), ("prefill", "prefill")]


def test_each_pool_is_priced_by_its_own_workers():
    world = World(prefill={"workers": 2}, decode={"pipeline_parallel": 3})
    workers = world.router.workers.values()
    cost = next(iter(workers)).cost
    for worker in workers:
        worker.cost = cost.scaled(0.25) if worker.pool_name == "prefill" else cost
    costs = route_costs(workers, world.config.slo, block_ms=0)
    assert costs.step_in("prefill") == pytest.approx(cost.scaled(0.25))
    assert costs.step == costs.step_in("decode") == pytest.approx(cost._replace(base_ms=3 * cost.base_ms))


@pytest.mark.parametrize("num_stages", [2, 3, 4])
def test_streams_are_dealt_among_as_many_steps_as_there_are_stages(num_stages):
    world = World(workers=1, pipeline_parallel=num_stages, info={"num_blocks": 400})
    calls = [world.submit([tag] * 3, 60) for tag in range(12)]
    world.run_until(lambda: all(len(call.output) > 10 for call in calls))
    assert [len(plan.rows) for plan in world.hosts[0]._launched] == [12 // num_stages] * num_stages
    world.drain()


def test_a_prompts_chunks_follow_each_other_through_the_stages():
    world = World(workers=1, pipeline_parallel=3)
    world.submit([1] * 100, 1)
    world.run_until(lambda: world.hosts[0]._launched)
    assert [plan.rows[0].start for plan in world.hosts[0]._launched] == [0, 16, 32]
    world.drain()
