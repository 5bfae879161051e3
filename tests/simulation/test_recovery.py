"""Faults at chosen moments. `drain` checks that every token is right and that every block is free."""

import pytest

from kvbaton.cluster.router.request_state import Phase
from kvbaton.engine.request import Finish

from .test_scheduling import ROOMY, prompt, tokens_run
from .world import World


def at_phase(world, call, phase):
    world.run_until(lambda: call.state.attempt and call.state.attempt.phase is phase)
    return world.hosts[call.trace.prefill_worker], world.hosts[call.trace.decode_worker]


FAULTS = {
    "kill": lambda host: host.kill(),
    "freeze": lambda host: setattr(host, "frozen", True),
    "hang": lambda host: setattr(host, "stuck", True),
    "lose reports": lambda host: setattr(host.up, "cut", True),
    "lose commands": lambda host: setattr(host.down, "cut", True),
    "kill the router": lambda host: host.world.restart_router(),
}


@pytest.mark.parametrize("num_nodes", [1, 9])
@pytest.mark.parametrize("victim", [0, 1], ids=["prefill", "decode"])
@pytest.mark.parametrize("phase", Phase)
@pytest.mark.parametrize("fault", FAULTS)
def test_every_fault_at_every_phase(fault, phase, victim, num_nodes):
    world = World(num_nodes=num_nodes)
    call = world.submit(prompt(1, 41), 12)
    FAULTS[fault](at_phase(world, call, phase)[victim])
    world.run_until(lambda: call.last)
    after = world.submit(prompt(1, 43), 5)
    world.drain()
    assert call.last.finish is after.last.finish is Finish.LENGTH


@pytest.mark.parametrize("phase", Phase)
def test_an_abort_at_any_phase_frees_both_sides(phase):
    world = World(info={"num_blocks": 8, "chunk_tokens": 4}, max_delay_ms=20)
    for tag in range(10):
        call = world.submit(prompt(tag, 12), 10)
        at_phase(world, call, phase)
        world.abort(call)
    last = world.submit(prompt(9, 12), 20)
    world.drain()
    assert len(last.output) == 20


def test_blocks_that_a_copy_may_still_write_are_not_reused():
    world = World(info={"num_blocks": 4})
    aborted = world.submit(prompt(1, 12), 4)
    _, decode_host = at_phase(world, aborted, Phase.PREFILL)
    held, copy = [], decode_host.links._copy
    decode_host.links._copy = lambda *args: held.append(args)
    world.run_until(lambda: held)
    world.abort(aborted)
    call = world.submit(prompt(2, 12), 4)
    world.run_for(500)
    assert (call.output, decode_host.worker._pool.num_used) == ([], 3)
    decode_host.links._copy = copy
    copy(*held[0])
    world.drain()


def test_a_failed_transfer_is_recomputed_and_counted():
    world = World(num_nodes=2, loss_rate=1)
    world.submit(prompt(1, 12))
    world.drain()
    assert (world.router.totals.recomputed_handoffs, world.router.totals.lost_workers) == (1, 0)
    world.loss_rate = 0
    call = world.submit(prompt(2, 12))
    world.drain()
    assert call.trace.blocks_moved == 3  # on a new communicator


def test_a_worker_stuck_in_a_transfer_is_replaced():
    world = World()
    call = world.submit(prompt(1, 12))
    _, decode_host = at_phase(world, call, Phase.PREFILL)
    decode_host.links._copy = lambda *args: None
    world.drain()
    assert "transfer" in world.router.removed[decode_host.id]


@pytest.mark.parametrize("victim", [0, 1], ids=["prefill", "decode"])
def test_a_replay_reuses_the_kv_that_the_survivor_has(victim):
    world = World(info=ROOMY)
    call = world.submit(prompt(1, 800), 10)
    at_phase(world, call, Phase.HANDOFF)[victim].kill()
    world.drain()
    assert sum(tokens_run(world)) < 800 + 256 + 10


def test_a_request_that_kills_workers_fails_alone():
    world = World(workers=3, ratio="colocated", info=ROOMY)
    world.poison = 666
    others = [world.submit(prompt(tag, 30), 300) for tag in range(1, 7)]
    world.run_for(200)
    killer = world.submit([1, 2, 666], 5)
    others += [world.submit(prompt(tag, 30), 5) for tag in range(7, 13)]
    world.drain()
    assert "3 workers died" in killer.last.error and world.router.totals.lost_workers == 3
    assert all(call.last.finish is Finish.LENGTH for call in others)


def test_a_request_that_advances_survives_any_number_of_deaths():
    world = World(info=ROOMY)
    call = world.submit(prompt(1, 10), 200)
    for _ in range(6):
        goal = len(call.output) + 5
        world.run_until(lambda goal=goal: len(call.output) >= goal)
        world.hosts[call.trace.decode_worker].kill()
    world.drain()
    assert call.last.finish is Finish.LENGTH


def test_a_draining_worker_stays_if_the_last_other_one_dies():
    world = World(info=ROOMY)
    call = world.submit(prompt(1, 10), 200)
    world.run_until(lambda: len(call.output) > 5)
    world.hosts[0].kill()
    world.apply(workers=1)
    world.drain()
    assert call.last.finish is Finish.LENGTH and list(world.router.workers) == [1]


def test_replays_are_paced():
    world = World(info=ROOMY | {"max_batch": 64})
    calls = [world.submit(prompt(tag, 8), 400) for tag in range(40)]
    world.run_until(lambda: all(len(call.output) > 1 for call in calls))
    world.hosts[calls[0].trace.decode_worker].kill()
    world.run_until(lambda: world.router.totals.replays)
    assert (len(world.router._queue), world.router.num_queued) == (32, 40)  # 8 are on their way to a worker


def test_a_new_router_learns_the_caches():
    world = World(workers=3, ratio="2:1", info=ROOMY)
    world.submit(prompt(1, 100))
    world.drain()
    world.restart_router()
    world.run_until(lambda: len(world.router.workers) == 3)
    call = world.submit(prompt(1, 104))
    world.drain()
    assert call.trace.cached_tokens == 100


def test_a_worker_that_dies_with_the_router_is_unmapped_by_its_peers():
    world = World()
    call = world.submit(prompt(1, 12))
    world.drain()
    source, receiver = world.hosts[call.trace.prefill_worker], world.hosts[call.trace.decode_worker]
    assert receiver.links.peers == {source.endpoint.name}
    world.restart_router()
    source.kill()
    world.run_for(3000)
    assert receiver.links.peers == set()


def test_a_peer_that_is_slow_to_find_the_new_router_stays_mapped():
    world = World()
    call = world.submit(prompt(1, 12))
    world.drain()
    source, receiver = world.hosts[call.trace.prefill_worker], world.hosts[call.trace.decode_worker]
    source.connect = lambda: source.after(2000, type(source).connect, source)
    world.restart_router()
    world.run_until(lambda: len(world.router.workers) == 2)
    world.run_for(500)
    assert receiver.links.peers == {source.endpoint.name}
