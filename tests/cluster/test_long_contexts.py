"""Contexts of ten pools, and sparse attention, between real workers."""

import asyncio

import pytest
from msgspec.structs import replace

from kvbaton.engine.errors import StartError
from kvbaton.engine.kv.layout import KvLayout
from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.engine.model.shard import Shard
from kvbaton.engine.request import Request
from kvbaton.engine.runtime.load import vector_paths

from .conftest import tokens
from .streams import answers, check_through_a_kill, check_through_preemption_and_a_kill
from .test_families import REQUESTS, SAMPLED
from .threads import running

pytestmark = pytest.mark.skipif(not vector_paths(), reason="the native kernels are not built")

BLOCK_SIZE = 4
LONG = Request(tuple(tokens(7, 400)), 100, SAMPLED)


def in_tier(tier, tmp_path, size="8MiB"):
    return {"host_memory": size} if tier == "host" else {"disk_path": str(tmp_path / "kv"), "disk_size": size}


def each_alone(checkpoint, requests, kv, **settings):
    async def answer():
        async with running(checkpoint, "a", kv=kv | {"memory": "4MiB"}, **settings) as (driver, _):
            cold = [replace(request, cache_salt=str(index), forks=False) for index, request in enumerate(requests)]
            return [(await answers(driver, [request]))[0] for request in cold]

    return asyncio.run(answer())


@pytest.mark.parametrize(
    ("tier", "nodes", "kv", "settings"),
    [
        ("host", "aa", {}, {}),
        ("disk", "aa", {"dtype": "int4"}, {}),
        ("host", "ab", {"dtype": "int8"}, {"speculation": {"draft": "ngram"}}),
        ("disk", "ab", {"sparse_tokens": 32}, {"speculation": {"draft": "ngram"}}),
        ("disk", "aa", {}, {"prefill": {"pipeline_parallel": 2}, "decode": {}}),
        ("host", "aa", {"sparse_tokens": 32}, {"tensor_parallel": 2}),
    ],
    ids=["host", "disk, quantized", "gloo", "sparse with drafts", "sliced anew", "sparse over ranks"],
)
def test_ten_pools_through_a_handoff_a_cache_hit_and_a_kill(saved, tmp_path, tier, nodes, kv, settings):
    checkpoint, _ = open_checkpoint(str(saved("llama")))
    kv = {"block_size": BLOCK_SIZE} | kv
    num_ranks = settings.get("tensor_parallel", 1)
    expected = each_alone(checkpoint, [LONG], kv, tensor_parallel=num_ranks)
    layout = KvLayout(Shard.of(checkpoint.spec, 0, num_ranks), "bfloat16", BLOCK_SIZE, kv.get("dtype", "auto"))
    kv |= {"memory": 12 * layout.block_bytes} | in_tier(tier, tmp_path)

    async def check():
        leaders = []
        async with running(checkpoint, nodes, leaders=leaders, kv=kv, max_model_len=500, **settings) as (driver, _):
            assert await answers(driver, [LONG]) == expected
            status = await driver.status()
            assert status["max_model_len"] == 500 and status["totals"]["blocks_moved"] == 100
            decoder = next(worker for worker in status["workers"] if worker["role"] == "decode")
            assert decoder["overflow"]["tier"] == tier and decoder["overflow"]["from_token"] == 24

            again = asyncio.ensure_future(answers(driver, [LONG]))
            while (await driver.status())["totals"]["output_tokens"] < 110:
                await asyncio.sleep(0)
            leaders[decoder["id"]].stop()
            assert await again == expected
            totals = (await driver.status())["totals"]
            assert totals["replays"] and totals["cached_tokens"] == 396

    asyncio.run(check())


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_next"])
@pytest.mark.parametrize("sparse_tokens", [None, 64])
def test_batch_fork_preemption_and_kill(saved, tmp_path, family, sparse_tokens):
    checkpoint, _ = open_checkpoint(str(saved(family)))
    kv = {"block_size": 16, "sparse_tokens": sparse_tokens}
    expected = each_alone(checkpoint, REQUESTS, kv)
    layout = KvLayout(Shard.of(checkpoint.spec), "bfloat16", 16)
    num_blocks = 11 + 2 * (layout.num_groups - 1) + 2 * layout.num_state_blocks
    kv |= {"memory": num_blocks * layout.block_bytes} | in_tier("disk", tmp_path)

    async def check():
        leaders = []
        async with running(checkpoint, "aa", leaders=leaders, kv=kv, chunk_tokens=7, max_model_len=208) as (driver, _):
            assert all(leader.info.overflow for leader in leaders)
            if family == "llama":
                await check_through_preemption_and_a_kill(driver, leaders, REQUESTS, expected)
            else:  # their pools have room for too few sequences to be sure of a preemption or a hit
                assert await answers(driver, REQUESTS) == expected
                await check_through_a_kill(driver, leaders, REQUESTS, expected)

    asyncio.run(check())


def test_blocks_of_a_sparse_answer_serve_no_prompt(saved):
    checkpoint, _ = open_checkpoint(str(saved("llama")))
    first = Request(tuple(tokens(7, 100)), 100, SAMPLED)

    async def next_turn():
        async with running(checkpoint, "a", kv={"block_size": BLOCK_SIZE, "sparse_tokens": 32}) as (driver, _):
            (answer,) = await answers(driver, [first])
            turn = Request((*first.prompt, *(update.token_id for update in answer)), 1, SAMPLED)
            return turn, await answers(driver, [turn]), (await driver.status())["totals"]["cached_tokens"]

    turn, found, num_cached = asyncio.run(next_turn())
    assert found == each_alone(checkpoint, [turn], {"block_size": BLOCK_SIZE}) and num_cached == 100


def test_a_tier_that_is_too_small_is_refused_with_the_limit(saved, tmp_path):
    checkpoint, _ = open_checkpoint(str(saved("llama")))
    block_bytes = KvLayout(Shard.of(checkpoint.spec), "bfloat16", 16).block_bytes
    kv = {"block_size": 16, "memory": 4 * block_bytes} | in_tier("host", tmp_path, 6 * block_bytes)

    async def start():
        async with running(checkpoint, "a", kv=kv, max_model_len=161):
            pass

    with pytest.raises(StartError, match="only 64 tokens, and 160 with"):
        asyncio.run(start())
