"""The balancer in the real router, on the virtual clock."""

import random

import pytest

from tests.simulation.world import World

INFO = {"num_blocks": 40, "block_size": 64, "max_batch": 8, "chunk_tokens": 64}
PROMPTS, STREAMS = (200, 2), (4, 40)  # tokens in and out


class Elastic(World):
    """Its supervisor keeps as many workers as the balancer wants."""

    def _wanted(self):
        return self.router.balancer.wanted


def world_of(**settings):
    return Elastic(info=INFO, **{"ratio": "auto", "slo": {"ttft_ms": 1000}} | settings)


def offer(world, shape, rate, seconds):
    draw, end_ms = random.Random(len(world.calls)), world.now_ms + 1000 * seconds
    while world.now_ms < end_ms:
        world.submit([draw.randrange(50) for _ in range(shape[0])], shape[1])
        world.run_for(1000 * draw.expovariate(rate))


def num_prefill(world):
    return sum(worker.role == "prefill" for worker in world.router.workers.values())


def test_roles_follow_a_shift_both_ways_and_never_turn_back_within_one():
    world = world_of(workers=6)
    notes = world.router.balancer.notes
    for shape, rate, expected in ((PROMPTS, 3, [5]), (STREAMS, 20, [1, 2]), (PROMPTS, 3, [5])):
        counts = [num_prefill(world)]
        for _ in range(28):
            offer(world, shape, rate, seconds=0.5)
            counts.append(num_prefill(world))
        assert counts[-1] in expected
        assert counts == sorted(counts, reverse=shape is STREAMS)
    assert notes[0].startswith("ratio 3:3 -> ") and all(", as " in note for note in notes)
    world.drain()


@pytest.mark.parametrize(("ratio", "rate"), [("auto", 0.3), ("3:3", 12)])
def test_light_traffic_or_a_written_ratio_changes_nothing(ratio, rate):
    world = world_of(workers=6, ratio=ratio)
    offer(world, PROMPTS, rate, seconds=5)
    assert (num_prefill(world), world.router.balancer.notes) == (3, [])


def test_calm_traffic_gets_the_split_that_its_next_burst_will_need():
    world = world_of(workers=6)
    offer(world, PROMPTS, 1.5, seconds=8)
    assert world.router.meter.load.utilization(3, 6) < 0.5
    assert num_prefill(world) == 5


@pytest.mark.parametrize(("ratio", "expected"), [("5:1", 5), ("colocated", 3)])
def test_auto_goes_on_from_the_ratio_in_force(ratio, expected):
    world = world_of(workers=6, ratio=ratio)
    world.apply(ratio="auto")
    assert num_prefill(world) == expected


@pytest.mark.parametrize("ratio", ["auto", "colocated"])
def test_the_cluster_grows_on_a_lasting_shortage_and_shrinks_once_workers_have_been_spare(ratio):
    world = world_of(ratio=ratio, workers={"min": 2, "max": 5}, timeouts={"idle_s": 10})
    offer(world, PROMPTS, 10, seconds=0.5)
    world.run_for(6000)
    assert not [note for note in world.router.balancer.notes if note.startswith("workers")]
    offer(world, PROMPTS, 14, seconds=12)
    assert len(world.router.workers) == 5
    world.run_until(lambda: world.router.idle)
    offer(world, STREAMS, 2, seconds=3)
    assert len(world.router.workers) > 2
    offer(world, STREAMS, 2, seconds=25)
    assert len(world.router.workers) == 2
    world.drain()


@pytest.mark.parametrize(
    ("shape", "rate", "busy", "calm"), [(PROMPTS, 9, "prefill", "decode"), (STREAMS, 25, "decode", "prefill")]
)
def test_each_pool_grows_and_shrinks_by_its_own_load(shape, rate, busy, calm):
    pool = {"workers": {"min": 1, "max": 3}}
    world = Elastic(info=INFO, slo={"ttft_ms": 1000}, timeouts={"idle_s": 10}, prefill=pool, decode=pool)
    offer(world, shape, rate, seconds=12)
    assert world.router.balancer.wanted == {busy: 3, calm: 1}
    assert all(worker.role == worker.pool_name for worker in world.router.workers.values())
    assert world.router.balancer.last_change.startswith(f"{busy} workers 2 -> 3, as prompts need")
    world.run_until(lambda: len(world.router.workers) == 2)
    world.drain()
