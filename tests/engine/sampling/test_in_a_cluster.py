"""Token filters and grammars give the same tokens on real workers, however a request gets through the cluster."""

import asyncio

import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.engine.request import Request, Sampling
from kvbaton.engine.runtime.load import vector_paths
from tests.checkpoints import tiny_checkpoint
from tests.cluster.streams import answers, until_preempted
from tests.cluster.threads import running

A, B, C = 67, 68, 69  # the letters' ids
LENGTH = 150
SAMPLINGS = [
    Sampling(1, temperature=1, allowed_ids=(A, B)),
    Sampling(allowed_ids=(A, B)),
    Sampling(2, temperature=9, allowed_ids=(A, B, C), bad_words=((C,), (A, B, A))),
    Sampling(3, temperature=9, grammar=LLMatcher.grammar_from_regex("cc(a[ab]){99}"), grammar_start=(C, C, A)),
]
REQUESTS = [
    Request((A, B, B, A, 5 + index) * 4, LENGTH, sampling, priority=-index) for index, sampling in enumerate(SAMPLINGS)
]


async def tokens(driver, requests):
    return [tuple(update.token_id for update in updates) for updates in await answers(driver, requests)]


@pytest.mark.skipif(not vector_paths(), reason="the native kernels are not built")
def test_handoff_cache_replay_preemption_and_speculation_change_no_token(tmp_path):
    checkpoint, _ = open_checkpoint(str(tiny_checkpoint(tmp_path)))

    async def check():
        async with running(checkpoint, "a", ratio="colocated") as (driver, _):
            expected = [(await tokens(driver, [request]))[0] for request in REQUESTS]
        assert all(set(output) <= {A, B} and len(output) == LENGTH for output in expected)
        assert bytes((A, B, A)) in bytes(expected[0]) and bytes((A, B, A)) not in bytes(expected[2])
        assert set(expected[3][1::2]) == {A} and set(expected[3][::2]) == {A, B}

        async with running(checkpoint, "aa", kv={"block_size": 16, "memory": "96KiB"}) as (driver, _):

            async def check_answers():
                assert await tokens(driver, REQUESTS) == expected

            assert (await until_preempted(driver, check_answers))["totals"]["blocks_moved"]
            for cut in 1, 2, 77:
                replays = [replace(each, output=output[:cut]) for each, output in zip(REQUESTS, expected, strict=True)]
                assert await tokens(driver, replays) == [output[cut:] for output in expected]

        async with running(checkpoint, "aa", speculation={"draft": "ngram"}) as (driver, _):
            assert await tokens(driver, REQUESTS) == expected

    asyncio.run(check())
