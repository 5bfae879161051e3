"""What every link promises."""

import random

import numpy as np
import pytest

from kvbaton.engine.kv.slices import BlockSlice, Region, Span
from kvbaton.transfer.fetch.link import Transfer, link_between

from .conftest import MAPPED, PAIRED, over
from .workers import Worker, begin, failure, move


@over(MAPPED + PAIRED)
def test_blocks_arrive_both_ways_between_pools_of_different_sizes(worker, link):
    a, b = worker(num_blocks=40), worker(num_blocks=16)
    assert link_between(a.endpoint(), b.endpoint()) == link.split()[0]
    move(0, a, b, [39], [0])
    move(1, b, a, [3, 4, 5, 9, 10, 2, 2], [20, 21, 22, 23, 25, 0, 39])
    a.fill(77)  # a mapping made earlier must show what is there now
    move(2, a, b, range(24, 40), range(16))  # several times the staging buffers
    move(3, a, b, [], [])


@over(MAPPED + PAIRED)
def test_only_the_layers_and_heads_that_two_pools_have_in_common_are_copied(worker):
    regions = (Region(3, 8), Region(3, 2))
    slices = BlockSlice(Span(0, 3), Span(0, 4), regions), BlockSlice(Span(1, 5), Span(2, 4), regions)
    a, b = (worker(block_bytes=each.num_bytes, block_slice=each) for each in slices)
    source, expected = a.read(), b.read()
    begin(0, a, b, range(12), range(15, 3, -1))
    assert a.next_end() == b.next_end() == (0, None)
    for sent, got in zip(np.split(source, [288], axis=1), np.split(expected, [192], axis=1), strict=True):
        got.reshape(16, 4, 3, 2, -1)[15:3:-1, :2] = sent.reshape(16, 3, 3, 4, -1)[:12, 1:, :, 2:]
    assert np.array_equal(b.read(), expected)


def test_a_link_that_changes_bytes_is_given_no_kv(spawn):
    a, b = (spawn(None, Worker, "cpu", f"node {index}", index) for index in range(2))
    b.garble_what_arrives()
    before = b.read()
    begin(0, a, b, [1], [2])
    assert "known bytes arrived changed" in b.next_end()[1]
    assert a.next_end()[1] is not None and np.array_equal(b.read(), before)


@over(PAIRED)
def test_two_pieces_are_under_way_at_each_end(worker):
    a, b = worker(), worker()
    move(0, a, b, [], [])
    a.count_pieces(), b.count_pieces()
    move(1, a, b, range(14), range(15, 1, -1))
    assert a.piece_counts() == b.piece_counts() == [1, 2, 2, 2, 2]


@over(MAPPED + PAIRED)
def test_a_ring_of_three_with_many_transfers_under_way(worker):
    ring = [worker(num_blocks=80) for _ in range(3)]
    endpoints, expected = [w.endpoint() for w in ring], [w.read() for w in ring]
    rng = random.Random(0)
    free = [rng.sample(range(16, 80), 64) for _ in ring]
    transfers_of = [[] for _ in ring]
    for number in range(24):
        sender = number % 3
        receiver = (sender + (1 if number < 12 else 2)) % 3
        source = tuple(rng.sample(range(16), rng.randint(1, 8)))
        target = tuple(free[receiver].pop() for _ in source)
        expected[receiver][list(target)] = expected[sender][list(source)]
        transfers_of[sender].append(Transfer(number, sender + receiver, endpoints[receiver], source, None))
        transfers_of[receiver].append(Transfer(number, sender + receiver, endpoints[sender], source, target))
    for each, transfers in zip(
        ring, transfers_of, strict=True
    ):  # so each hears of all its own before the next hears of any
        for transfer in transfers:
            each.start(transfer)
    for each, transfers, pool in zip(ring, transfers_of, expected, strict=True):
        assert sorted(each.next_end() for _ in transfers) == [(t.number, None) for t in transfers]
        assert np.array_equal(each.read(), pool)


@over(MAPPED + PAIRED)
@pytest.mark.parametrize(
    ("source", "target", "block_bytes"),
    [([16], [0], 1000), ([0], [-1], 1000), ([0], [16], 1000), ([0, 1], [0], 1000), ([0], [0], 999)],
)
def test_a_transfer_that_does_not_fit_fails_and_writes_nothing(worker, source, target, block_bytes):
    a, b = worker(), worker(block_bytes=block_bytes)
    before = b.read()
    begin(0, a, b, source, target)
    failure(b, 0)
    assert a.next_end()[0] == 0
    assert np.array_equal(b.read(), before)


@over(MAPPED + PAIRED)
def test_transfers_fail_after_remove_peer_and_after_close(worker):
    a, b = worker(), worker()
    move(0, a, b, [1], [2])
    b.remove_peer(a.endpoint())
    b.start(Transfer(1, 0, a.endpoint(), (1,), (3,)))
    assert "gone" in failure(b, 1)
    a.close()
    a.start(Transfer(2, 0, b.endpoint(), (1,), None))
    assert "closed" in failure(a, 2)


@over(MAPPED)
def test_the_sender_of_a_mapped_pool_ends_without_the_receiver(worker):
    a, b = worker(), worker()
    a.start(Transfer(0, 0, b.endpoint(), (1,), None))
    assert a.next_end() == (0, None)


@over(PAIRED)
@pytest.mark.parametrize("theirs", [(2, (5,)), (1, None)], ids=["another number", "both send"])
def test_ends_out_of_step_poison_the_channel_and_a_new_one_works(worker, theirs):
    a, b = worker(), worker()
    move(0, a, b, [0], [0])
    before = b.read()
    a.start(Transfer(1, 0, b.endpoint(), (1,), None))
    b.start(Transfer(theirs[0], 0, a.endpoint(), (2,), theirs[1]))
    assert "out of step" in failure(a, 1) + failure(b, theirs[0])
    begin(3, a, b, [3], [3])
    assert "failed earlier" in failure(a, 3)
    assert "failed earlier" in failure(b, 3)
    assert np.array_equal(b.read(), before)
    move(4, a, b, range(8), range(8), channel=4)


@over(PAIRED)
def test_an_end_that_comes_too_late_gets_nothing(worker, link):
    a, b = worker(timeout_s=15.0 if link == "nccl" else 1.0), worker()
    move(0, a, b, [0], [0])
    before = b.read()
    a.start(Transfer(1, 0, b.endpoint(), (1,), None))
    assert "timed out" in a.next_end(30)[1]
    b.start(Transfer(1, 0, a.endpoint(), (1,), (1,)))
    failure(b, 1)
    assert np.array_equal(b.read(), before)


@over(PAIRED)
@pytest.mark.parametrize("ending", ["remove_peer", "close"])
def test_a_wait_for_a_silent_peer_can_be_called_off(worker, ending):
    a, b = worker(), worker()
    a.start(Transfer(0, 0, b.endpoint(), (1,), (1,)))
    a.start(Transfer(1, 0, b.endpoint(), (1,), None))
    assert a.next_end(0.05) is None
    a.remove_peer(b.endpoint()) if ending == "remove_peer" else a.close()
    assert {a.next_end()[0], a.next_end()[0]} == {0, 1}
