"""When pairs connect, and what the router learns of a block's price. `drain` checks the tokens."""

from itertools import combinations

import pytest

from .fakes import FakeLinks
from .test_scheduling import ROOMY, prompt
from .world import World

CONNECT_MS = 400


@pytest.fixture
def openings(monkeypatch):
    """For each transfer that opens a channel: the pair, and the number of blocks."""
    found, start = {}, FakeLinks.start

    def noting(links, transfer):
        if transfer.channel == transfer.number:
            pair = tuple(sorted((links.host.id, int(transfer.peer.name))))
            found[transfer.number] = (pair, len(transfer.source_blocks))
            assert sum(not each.source_blocks for each in links.line) <= 1, "a worker has a line of connections"
        start(links, transfer)

    monkeypatch.setattr(FakeLinks, "start", noting)
    return found.values()


def hand_off(world, tag, length=41):
    world.submit(prompt(tag, length))
    world.drain()


def price(world):
    return world.router._transfers.block_ms


def test_workers_on_gpus_connect_as_they_join_and_so_does_a_replacement(openings):
    world = World(workers=5, connect_ms=CONNECT_MS)
    world.drain()
    assert sorted(openings) == [(pair, 0) for pair in combinations(range(5), 2)]
    world.hosts[0].kill()
    world.run_until(lambda: 5 in world.router.workers)
    world.drain()
    for tag in range(10):
        hand_off(world, tag)
    assert world.router.totals.blocks_moved
    assert sorted(openings) == [(pair, 0) for pair in combinations(range(6), 2) if pair != (0, 5)]


def test_a_pair_that_fails_to_connect_says_so_and_tries_again_only_for_a_handoff(openings):
    world = World(connect_ms=CONNECT_MS, loss_rate=1.0)
    world.run_for(10_000)
    assert list(openings) == [((0, 1), 0)] and "a transfer failed" in world.router.events[0].message
    world.loss_rate = 0
    hand_off(world, 1)
    assert world.router.totals.blocks_moved == 11 and price(world) < 2


def test_a_transfer_that_waits_behind_another_pairs_connection_is_not_timed():
    world = World(connect_ms=CONNECT_MS, info=ROOMY)
    world.drain()
    world.apply(workers=3, ratio="2:1")
    world.run_until(lambda: 2 in world.router.workers)
    for tag in range(4):
        world.submit(prompt(tag, 9))
    world.drain()
    assert world.router.totals.blocks_moved and price(world) < 2


def test_one_slow_transfer_does_not_end_handoffs_for_good():
    world = World(info=ROOMY, num_nodes=2)
    hand_off(world, 1)
    world.router._transfers._price.observe(elapsed_ms=500, num_blocks=10)
    world.apply(local_prefill="auto")
    world.run_for(60_000)
    assert price(world) > 20  # an idle cluster has nothing to gain by forgetting

    def is_handed_off(tag):
        stream = world.submit(prompt(tag, 3), 60)
        world.run_until(lambda: stream.output)
        call = world.submit(prompt(tag + 1, 101))
        world.drain()
        return call.trace.blocks_moved > 0

    assert not is_handed_off(2)
    assert any(is_handed_off(tag) for tag in range(4, 200, 2))
    assert price(world) < 2
