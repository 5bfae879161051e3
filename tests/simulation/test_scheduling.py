"""What the schedulers and the router promise, each on the smallest cluster that shows it. `drain` checks the tokens."""

from collections import Counter
from itertools import pairwise

import pytest

from kvbaton.engine.errors import ContextLengthError, OverloadedError, RequestError
from kvbaton.engine.request import Finish, Request, Sampling

from .fakes import reference
from .world import World

ROOMY = {"num_blocks": 4096, "chunk_tokens": 256}


def prompt(tag, length):
    return [tag * 10_000 + position for position in range(length)]


def tokens_run(world):
    return [host.model.num_tokens_run for host in world.hosts]


def longest_gap_ms(call):
    return max(b - a for a, b in pairwise(call.times_ms))


def test_a_short_prompt_overtakes_a_long_one():
    world = World(info=ROOMY | {"chunk_tokens": 32})
    long = world.submit(prompt(1, 600))
    world.run_for(300)
    short = world.submit(prompt(2, 10))
    world.drain()
    assert short.times_ms[0] - short.sent_ms < 200 < long.times_ms[0] - short.times_ms[0]


def test_a_long_prompt_does_not_starve_behind_short_ones():
    world = World(info=ROOMY | {"chunk_tokens": 16})
    long = world.submit(prompt(0, 100), 1)
    for tag in range(1, 150):  # faster than they can be served
        world.submit(prompt(tag, 16), 1)
        world.run_for(15)
    assert long.last is not None
    world.drain()


@pytest.mark.parametrize("ratio", ["1:1", "colocated"])
def test_a_lower_priority_goes_first_and_job_items_still_go_last(ratio):
    world = World(workers=2 if ratio == "1:1" else 1, ratio=ratio, info=ROOMY | {"chunk_tokens": 32})
    item = world.submit(prompt(1, 100), background=True, priority=-9)
    late = world.submit(prompt(2, 100), priority=1)
    usual = world.submit(prompt(3, 200))
    urgent = world.submit(prompt(4, 400), priority=-1)
    world.drain()
    assert sorted(world.calls, key=lambda call: call.times_ms[0]) == [urgent, usual, late, item]


@pytest.mark.parametrize("priorities", [(0, -1), (0, 1)])
def test_a_full_pool_preempts_the_highest_priority_number(priorities):
    world = World(workers=1, ratio="colocated", info={"num_blocks": 60})
    calls = [world.submit(prompt(tag, 8), 200, priority=priority) for tag, priority in enumerate(priorities)]
    world.drain()
    kept, preempted = sorted(calls, key=lambda call: call.request.priority)
    assert 10 * longest_gap_ms(kept) < longest_gap_ms(preempted)


def test_the_router_too_knows_an_over_long_prompt():
    world = World(limits={"queue_tokens": 50})
    for length in 51, 10_000:
        with pytest.raises(ContextLengthError):
            world.router.submit([Request(tuple(prompt(1, length)), 1)], 0)


def test_a_prefix_that_arrives_together_is_computed_and_moved_once():
    world = World(info=ROOMY)
    calls = [world.submit(prompt(0, 200) + prompt(tag, 4), 3) for tag in range(1, 17)]
    world.drain()
    assert sorted(tokens_run(world)) == [16 * 2, 200 + 16 * 4]
    assert world.router.totals.blocks_moved == 50 + 16
    assert [call.trace.cached_tokens for call in calls] == [0] + [200] * 15


def test_blocks_move_while_the_next_chunk_is_computed():
    world = World(info=ROOMY | {"chunk_tokens": 32})
    call = world.submit(prompt(1, 322))
    world.run_until(lambda: call.output)
    assert call.trace.blocks_moved >= 72
    world.drain()
    assert call.trace.blocks_moved == 81


def test_requests_land_where_their_prefix_is():
    world = World(workers=3, ratio="2:1", info=ROOMY)
    first = [world.submit(prompt(tag, 100)) for tag in (1, 2)]
    world.drain()
    assert first[0].trace.prefill_worker != first[1].trace.prefill_worker
    for tag in (2, 2, 1, 2, 1, 1):
        call = world.submit(prompt(tag, 100) + prompt(len(world.calls), 5))
        world.drain()
        assert (call.trace.prefill_worker, call.trace.cached_tokens) == (first[tag - 1].trace.prefill_worker, 100)


@pytest.mark.parametrize("num_shared", [4, 100])
def test_a_hot_prefix_leaves_no_worker_idle(num_shared):
    world = World(workers=4, ratio="3:1", info=ROOMY)
    world.submit(prompt(0, num_shared + 1))
    world.drain()
    calls = [world.submit(prompt(0, num_shared) + prompt(tag, 40)) for tag in range(1, 31)]
    world.drain()
    counts = Counter(call.trace.prefill_worker for call in calls)
    assert len(counts) == 3 and max(counts.values()) - min(counts.values()) <= 3


def test_a_ring_of_three_drains():
    world = World(workers=3, ratio="2:1", num_nodes=3, max_delay_ms=30, info=ROOMY | {"chunk_tokens": 8})
    ring = list(world.router.workers.values())
    roles = type(ring[0].role)
    for turn in range(9):
        for place, worker in enumerate(ring):
            worker.role = roles.PREFILL if place == turn % 3 else roles.DECODE
            worker.draining = place == (turn + 2) % 3  # hides it from this one decision
        world.router._drain = lambda worker, now_ms: None
        world.submit(prompt(turn, 60))
    for worker in ring:
        worker.draining = False
    world.drain()
    pairs = {(call.trace.prefill_worker, call.trace.decode_worker) for call in world.calls}
    assert pairs == {(a.id, b.id) for a, b in pairwise([*ring, ring[0]])}
    assert (world.router.totals.blocks_moved, world.router.totals.failed_transfers) == (9 * 15, 0)


def test_one_token_needs_no_handoff():
    world = World()
    one, two = world.submit(prompt(1, 9), 1), world.submit(prompt(2, 9), 2)
    world.drain()
    assert (one.trace.link, one.trace.blocks_moved, two.trace.blocks_moved) == (None, 0, 3)
    assert one.last.finish is two.last.finish is Finish.LENGTH


def test_a_first_token_that_stops_is_never_decoded():
    world = World()
    stop_ids = frozenset(reference(Request(tuple(prompt(1, 9)), 1)))
    call = world.submit(prompt(1, 9), 10, sampling=Sampling(stop_ids=stop_ids))
    world.drain()
    assert (call.last.finish, sorted(tokens_run(world))) == (Finish.STOP, [0, 9])


def test_admission_counts_growth():
    world = World(info={"num_blocks": 7})
    calls = [world.submit(prompt(1, 16), 4), world.submit(prompt(2, 12), 4)]
    world.drain()
    earlier, later = sorted(calls, key=lambda call: call.times_ms[-1])
    assert earlier.times_ms[-1] < later.times_ms[1]
    assert not any(worker.stats.num_preemptions for worker in world.router.workers.values())


@pytest.mark.parametrize("ratio", ["1:1", "colocated"])
def test_a_full_pool_preempts_and_finishes(ratio):
    world = World(workers=2 if ratio == "1:1" else 1, ratio=ratio, info={"num_blocks": 60})
    for tag in range(3):
        world.submit(prompt(tag, 8), 200)
    world.drain()
    assert sum(worker.stats.num_preemptions for worker in world.router.workers.values()) > 0


def test_what_can_never_fit_is_refused_with_the_limit(monkeypatch):
    world = World(info={"num_blocks": 4})
    with pytest.raises(RequestError, match=r"limit of 16 tokens.*kv\.memory"):
        world.submit(prompt(1, 12), 20)
    monkeypatch.setattr("kvbaton.cluster.router.router.check_length", lambda *args, **kwargs: None)
    call = world.submit(prompt(1, 12), 20)
    world.drain()
    assert "does not fit" in call.last.error


@pytest.mark.parametrize("limits", [{"queue_requests": 3}, {"queue_tokens": 30}])
def test_a_full_queue_refuses_until_there_is_room(limits):
    world = World(limits=limits)
    for tag in range(3):
        world.submit(prompt(tag, 10))
    with pytest.raises(OverloadedError, match=next(iter(limits))):
        world.submit(prompt(4, 10))
    world.submit(prompt(5, 10), background=True)
    world.drain()
    world.submit(prompt(4, 10))
    world.drain()


def test_unfetched_handoffs_are_not_evicted_by_later_prompts():
    world = World(info={"num_blocks": 16, "max_batch": 1})
    for tag in range(12):
        world.submit(prompt(tag, 20), 40)
    world.drain()
    assert world.router.totals.recomputed_handoffs == 0


def test_colocated_chunks_keep_the_gap():
    world = World(workers=1, info=ROOMY, slo={"gap_ms": 100})
    chat = world.submit(prompt(1, 8), 60)
    world.run_until(lambda: chat.output)
    world.submit(prompt(2, 400))
    world.drain()
    assert 50 < longest_gap_ms(chat) < 100


@pytest.mark.parametrize("ratio", ["1:1", "colocated"])
def test_chat_keeps_its_slo_beside_a_job_that_still_advances(ratio):
    world = World(ratio=ratio, info={"num_blocks": 600, "chunk_tokens": 256, "max_batch": 64})
    items = [world.submit(prompt(tag, 40), 60, background=True) for tag in range(250)]
    world.run_for(2000)
    num_before = sum(len(item.output) for item in items)
    for tag in range(300, 304):
        chat = world.submit(prompt(tag, 60), 20)
        world.run_until(lambda chat=chat: chat.last)
        assert chat.times_ms[0] - chat.sent_ms < 3000 and longest_gap_ms(chat) < 150
    assert num_before + 1000 < sum(len(item.output) for item in items) < 250 * 60


def test_a_handoff_keeps_its_gap_while_the_long_step_of_a_cancelled_prompt_runs_out():
    world = World(ratio="1:1", local_prefill="auto", num_nodes=1, info=ROOMY | {"num_shared_cores": 2})
    cancelled = world.submit(prompt(1, 2000))
    assert not cancelled.state.attempt.route.hands_off
    world.run_for(20)
    world.abort(cancelled)
    world.apply(local_prefill="never")
    stream = world.submit(prompt(2, 8), 10)
    world.drain()
    assert stream.trace.link and longest_gap_ms(stream) < world.config.slo.gap_ms


def test_a_ratio_change_is_immediate_and_keeps_the_cache():
    world = World(workers=4, ratio="1:3", info=ROOMY)
    streams = [world.submit(prompt(tag, 100), 100) for tag in range(6)]
    world.run_until(lambda: all(len(call.output) > 2 for call in streams))
    world.apply(ratio="3:1")
    assert Counter(worker.role for worker in world.router.workers.values()) == {"prefill": 3, "decode": 1}
    again = world.submit([*prompt(3, 100), 1])
    world.drain()
    assert (again.trace.cached_tokens, world.router.totals.replays) == (100, 0)


def test_a_draining_worker_hands_on_its_kv():
    world = World(workers=3, ratio="1:2", info=ROOMY)
    streams = [world.submit(prompt(tag, 200), 100) for tag in range(4)]
    world.run_until(lambda: all(len(call.output) > 2 for call in streams))
    world.apply(workers=1)
    world.drain()
    assert world.router.totals.replays > 0
    assert sum(tokens_run(world)) < 4 * 300 + 4 * 10  # no prompt was computed twice


def test_a_short_or_cached_prompt_stays_on_its_decode_worker_and_a_long_one_does_not():
    world = World(info=ROOMY, local_prefill="auto")
    calls = []
    for tokens in (prompt(1, 400), prompt(2, 10), prompt(1, 410)):
        calls.append(world.submit(tokens))
        world.drain()
    assert [call.trace.link for call in calls] == ["shared_memory", None, None]
    assert len({call.trace.decode_worker for call in calls}) == 1 and calls[2].trace.cached_tokens == 400


def test_a_decode_worker_helps_with_a_backlog_and_keeps_the_gap():
    def first_tokens_ms(local_prefill):
        world = World(info=ROOMY, local_prefill=local_prefill)
        calls = [world.submit(prompt(tag, 200), 10) for tag in range(10)]
        world.drain()
        assert max(map(longest_gap_ms, calls)) < 100
        return max(call.times_ms[0] - call.sent_ms for call in calls)

    assert first_tokens_ms("auto") < 0.75 * first_tokens_ms("never")


@pytest.mark.parametrize(("num_misdrafted", "most_steps", "most_tokens"), [(0, 70, 310), (50, 301, 345)])
def test_speculation_saves_steps_or_backs_off(num_misdrafted, most_steps, most_tokens):
    world = World(workers=1, info=ROOMY | {"max_draft_tokens": 4})
    world.hosts[0].model.num_misdrafted = num_misdrafted
    world.submit(prompt(1, 10), 300)
    world.drain()
    assert world.hosts[0].worker._num_steps <= most_steps and tokens_run(world)[0] <= most_tokens


def test_job_items_are_not_preempted_for_a_prompt_whose_turn_has_passed_to_another():
    world = World(workers=1, info={"num_blocks": 200, "chunk_tokens": 4})
    items = [world.submit(prompt(tag, 8), 60, background=True) for tag in range(10)]
    world.run_until(lambda: all(item.output for item in items))
    world.submit(prompt(20, 260), 1)
    num_steps = world.hosts[0].worker._num_steps
    world.run_until(lambda: world.hosts[0].worker._num_steps > num_steps)
    world.submit(prompt(21, 200), 1)
    world.drain()
    assert world.router.workers[0].stats.num_preemptions == 2
