"""Where a recurrent state is cached, and who finds it. `drain` checks the tokens, and the fake model every state."""

import pytest

from kvbaton.engine.request import Request, Sampling
from kvbaton.transfer.fetch.tier import Tier

from .test_memory import serve
from .test_scheduling import tokens_run
from .world import World

END = 999
STATEFUL = {"num_blocks": 400, "num_state_blocks": 3, "turn_end_ids": frozenset({END})}
every_split = pytest.mark.parametrize("settings", [{"workers": 1}, {"local_prefill": "never"}], ids=["one", "split"])


def text(tag, length):
    return [100 + tag] * length


def message(tag, length):
    return [*text(tag, length - 1), END]


@every_split
def test_the_end_of_a_system_prompt_hits(settings):
    world = World(info=STATEFUL, **settings)
    calls = [serve(world, message(0, 42) + message(tag, 20) + text(9, 3)) for tag in (1, 2)]
    assert [call.trace.cached_tokens for call in calls] == [0, 40]


@every_split
def test_the_end_of_a_turn_hits_though_the_answer_is_rewritten(settings):
    world = World(info=STATEFUL, **settings)
    history = message(0, 10) + message(1, 51)
    serve(world, history + text(9, 7), 30)
    assert serve(world, history + message(2, 12) + message(3, 9) + text(9, 7)).trace.cached_tokens == 60


def test_a_burst_computes_its_system_prompt_once():
    world = World(info=STATEFUL, workers=1)
    for tag in range(1, 5):
        world.submit(message(0, 100) + message(tag, 10), 1)
    world.drain()
    assert tokens_run(world) == [100 + 4 * 10]


def test_where_two_texts_part_is_cached_for_the_third():
    world = World(info=STATEFUL, workers=1)
    calls = [serve(world, text(0, 81) + text(tag, 20)) for tag in (1, 2, 3)]
    assert [call.trace.cached_tokens for call in calls] == [0, 0, 80]


def test_snapshots_are_sparse():
    world = World(info=STATEFUL, workers=1)
    serve(world, [token for tag in range(10) for token in message(tag, 20)] + text(9, 4), 1)
    assert world.router.workers[0].stats.num_cached_blocks == 51 + 2 * 3


def test_a_handoff_moves_the_state_with_the_blocks():
    assert serve(World(info=STATEFUL), text(0, 41)).trace.blocks_moved == 11 + 3


def test_each_further_choice_runs_one_token_of_the_prompt():
    world = World(info=STATEFUL, workers=1)
    world.submit_all([Request(tuple(text(0, 43)), 1, Sampling(seed=seed), forks=True) for seed in range(4)])
    world.drain()
    assert tokens_run(world) == [43 + 3]


@pytest.mark.parametrize("tier", Tier)
def test_a_snapshot_comes_back_from_a_tier(tier):
    world = World(info=STATEFUL | {"num_blocks": 40}, workers=1, tiers={tier: 1000})
    for _ in range(2):
        calls = [serve(world, text(tag, 101), 1) for tag in range(5)]
    assert [call.trace.cached_tokens for call in calls] == [100] * 5


def test_a_replay_starts_from_the_last_snapshot():
    world = World(info=STATEFUL)
    call = world.submit(message(0, 100) + text(9, 3), 40)
    world.run_until(lambda: len(call.output) == 10)
    world.hosts[call.state.trace.decode_worker].kill()
    world.drain()
    assert sum(tokens_run(world)) < 2 * 100
