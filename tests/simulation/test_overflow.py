"""Contexts that are longer than the pool, among others."""

import pytest

from kvbaton.engine.errors import ContextLengthError, StartError
from kvbaton.engine.kv.overflow import plan_overflow
from kvbaton.engine.step import OverflowPlan, RunnerInfo

from .world import World

POOL = RunnerInfo("", b"", num_blocks=20, block_size=4, max_batch=8, chunk_tokens=16)


def world_with_overflow(**settings):
    return World(info={"num_blocks": 20}, max_model_len=800, kv={"host_memory": 1000}, **settings)


@pytest.mark.parametrize(
    ("max_model_len", "host", "disk", "plan"),
    [
        (80, 1000, 1000, None),
        (None, 1000, 0, None),
        (800, 1000, 1000, OverflowPlan("host", 10, 190)),
        (797, 183, 1000, OverflowPlan("host", 17, 183)),
        (800, 180, 0, OverflowPlan("host", 20, 180)),
        (800, 179, 1000, OverflowPlan("disk", 10, 190)),
    ],
)
def test_the_fastest_tier_with_room_holds_the_rest(max_model_len, host, disk, plan):
    assert plan_overflow(POOL, max_model_len, {"host": host, "disk": disk}) == plan


@pytest.mark.parametrize(("host", "message"), [(0, "holds only 80 tokens: raise it, or set"), (179, "and 796 with")])
def test_a_limit_that_no_tier_holds_is_refused(host, message):
    with pytest.raises(StartError, match=message):
        plan_overflow(POOL, 800, {"host": host, "disk": 0})


def test_a_request_past_the_limit_is_refused_at_once():
    with pytest.raises(ContextLengthError, match="limit of 800 tokens"):
        world_with_overflow().submit([1] * 800, 1)


@pytest.mark.parametrize("settings", [{"workers": 1}, {"ratio": "1:1"}])
def test_short_requests_pass_one_that_waits_for_the_overflow(settings):
    world = world_with_overflow(**settings)
    first, second = (world.submit([token] * 500, 200) for token in (1, 2))
    world.run_until(lambda: len(first.output) > 5)
    short = world.submit([3] * 10, 5, priority=1)
    world.run_until(lambda: short.last)
    assert not first.last and not second.output
    world.drain()


def test_a_full_overflow_preempts_nobody_who_has_none_of_it():
    world = World(info={"num_blocks": 200}, max_model_len=1200, kv={"host_memory": 1000}, workers=1)
    long = [world.submit([1] * 400 + [token] * 300, 400) for token in (1, 2)]
    world.run_until(lambda: all(call.output for call in long))
    short = world.submit([3] * 10, 350)
    preempted = set()
    worker = world.hosts[0].worker
    world.run_until(
        lambda: (
            preempted.update(
                len(each.request.prompt)
                for each in worker._queues.waiting
                if len(each.tokens) > len(each.request.prompt)
            )
            or short.last
        )
    )
    assert preempted == {700}
    world.drain()


def test_a_next_turn_finds_the_overflow_cached():
    world = world_with_overflow(workers=1)
    world.submit([1] * 600, 2)
    world.drain()
    again = world.submit([1] * 600 + [2] * 100, 2)
    world.drain()
    assert again.trace.cached_tokens == 600
