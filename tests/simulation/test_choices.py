"""A request's many choices, beside another's stream and alone."""

from itertools import pairwise

from kvbaton.engine.request import Request, Sampling

from .world import World

CHOICES = [Request((1, 2, 3), 30, Sampling(temperature=1, seed=seed), forks=True) for seed in range(128)]


def one_worker():
    return World(workers=1, info={"num_blocks": 4000, "max_batch": 200}, slo={"gap_ms": 20})


def gaps_ms(call):
    return [later - earlier for earlier, later in pairwise(call.times_ms)]


def test_they_only_fill_the_time_that_a_stream_leaves():
    alone = one_worker()
    [*_, last] = alone.submit_all(CHOICES)
    alone.drain()
    assert min(gaps_ms(last)[:10]) > 20  # all of them together take longer than the limit

    world = one_worker()
    stream = world.submit((4, 5, 6), 1000)
    world.run_until(lambda: stream.output)
    choices = world.submit_all(CHOICES)
    world.run_until(lambda: all(call.last for call in choices))
    assert stream.last is None and max(gaps_ms(stream)) <= 20
    assert choices[-1].output == last.output
