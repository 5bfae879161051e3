"""Every family gives the same tokens and logprobs, bit for bit, whatever the cluster does."""

import asyncio

import pytest
from msgspec.structs import replace

from kvbaton.engine.kv.layout import KvLayout
from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.engine.model.shard import Shard
from kvbaton.engine.request import Request, Sampling
from kvbaton.engine.runtime.load import vector_paths
from tests.families import FAMILIES

from .conftest import tokens
from .streams import answers
from .threads import running

pytestmark = pytest.mark.skipif(not vector_paths(), reason="the native kernels are not built")

PROMPTS = [tokens(1, 1), tokens(2, 16), tokens(0, 40) + tokens(3, 1), tokens(0, 40) + tokens(4, 24)]
SAMPLED = Sampling(temperature=1, num_logprobs=20)
REQUESTS = [Request(tuple(prompt), 140, replace(SAMPLED, seed=seed)) for seed, prompt in enumerate(PROMPTS)]
REQUESTS += [Request(tuple(tokens(5, 37)), 20, replace(SAMPLED, seed=seed), forks=True) for seed in range(3)]


@pytest.mark.parametrize("family", FAMILIES)
def test_batch_chunk_handoff_cache_hit_preemption_fork_and_kill(saved, family):
    checkpoint, _ = open_checkpoint(str(saved(family)))
    pool_bytes = 18 * KvLayout(Shard.of(checkpoint.spec), "bfloat16", 16).block_bytes

    async def each_alone_and_cold():
        async with running(checkpoint, "a") as (driver, _):
            cold = [replace(request, cache_salt=str(index), forks=False) for index, request in enumerate(REQUESTS)]
            return [(await answers(driver, [request]))[0] for request in cold]

    async def check(expected):
        leaders = []
        settings = {"chunk_tokens": 7, "kv": {"block_size": 16, "memory": pool_bytes}}
        async with running(checkpoint, "aa", leaders=leaders, **settings) as (driver, _):
            assert await answers(driver, REQUESTS) == expected
            status = await driver.status()
            assert status["totals"]["blocks_moved"] and status["totals"]["cached_tokens"]
            can_outgrow_pool = checkpoint.spec.window is None
            assert any(worker["preemptions"] for worker in status["workers"]) or not can_outgrow_pool

            again = asyncio.ensure_future(answers(driver, REQUESTS))
            while (await driver.status())["totals"]["output_tokens"] < status["totals"]["output_tokens"] + 20:
                await asyncio.sleep(0)
            leaders[next(worker["id"] for worker in status["workers"] if worker["role"] == "decode")].stop()
            assert await again == expected
            assert (await driver.status())["totals"]["replays"]

    asyncio.run(check(asyncio.run(each_alone_and_cold())))
