"""Which ranks of two workers copy to which, for every pair of degrees."""

from collections import Counter
from itertools import product

import pytest
from msgspec.structs import replace

from kvbaton.engine.kv.layout import KvLayout
from kvbaton.engine.kv.slices import slice_of
from kvbaton.engine.model.shard import Shard
from kvbaton.planner.sizing.presets import PRESETS
from kvbaton.transfer.fetch.link import Endpoint, rank_pairs

DEGREES = [(1, 1), (2, 1), (8, 1), (16, 1), (32, 1), (1, 2), (4, 3), (16, 2)]  # of a model with 8 KV heads


def worker(group_size, num_stages):
    ranks = []
    for stage, rank in product(range(num_stages), range(group_size)):
        layout = KvLayout(Shard.of(PRESETS["llama-3-8b"], rank, group_size, stage, num_stages), "bfloat16", 16)
        block_slice = slice_of(layout, heads_first=False)
        assert block_slice.num_bytes == layout.block_bytes
        ranks.append(Endpoint("", "", None, b"", ("", 0), slice=block_slice))
    return replace(ranks[0], followers=tuple(ranks[1:]))


def cells(block_slice):
    return list(product(range(*block_slice.layers), range(*block_slice.heads)))


@pytest.mark.parametrize("sending", DEGREES, ids=str)
def test_every_rank_gets_each_of_its_heads_once(sending):
    sender = worker(*sending)
    for receiver in (worker(*degrees) for degrees in DEGREES):
        got = [Counter() for _ in receiver.ranks]
        for pair in rank_pairs(sender, receiver):
            got[pair.receiver].update(
                cells(sender.ranks[pair.sender].slice.overlap(receiver.ranks[pair.receiver].slice))
            )
        assert got == [Counter(cells(rank.slice)) for rank in receiver.ranks]


def test_readers_are_spread_over_the_copies_of_a_head():
    assert set(Counter(pair.sender for pair in rank_pairs(worker(16, 1), worker(32, 1))).values()) == {2}
