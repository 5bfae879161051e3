"""Every family gives the same tokens and logprobs, bit for bit, whatever the cluster does."""

import asyncio
import dataclasses

import pytest
from msgspec.structs import replace

from kvbaton.engine.kv.layout import KvLayout
from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.engine.model.shard import Shard
from kvbaton.engine.request import Request, Sampling
from kvbaton.engine.runtime.load import vector_paths
from tests.checkpoints import EOS_ID
from tests.families import FAMILIES

from .conftest import tokens
from .streams import answers, check_through_preemption_and_a_kill
from .threads import running

pytestmark = pytest.mark.skipif(not vector_paths(), reason="the native kernels are not built")

PROMPTS = [tokens(1, 1), tokens(2, 16), tokens(0, 40) + tokens(3, 1), tokens(0, 40) + tokens(4, 24)]
SAMPLED = Sampling(temperature=1, num_logprobs=20)
REQUESTS = [Request(tuple(prompt), 140, replace(SAMPLED, seed=seed)) for seed, prompt in enumerate(PROMPTS)]
REQUESTS += [Request(tuple(tokens(5, 37)), 20, replace(SAMPLED, seed=seed), forks=True) for seed in range(3)]


@pytest.mark.parametrize(
    ("family", "quantization"),
    [*((family, "auto") for family in FAMILIES), ("llama", "int8"), ("granitemoe", "int4"), ("qwen3", "fp8")],
)
def test_batch_chunk_handoff_cache_hit_preemption_fork_and_kill(saved, family, quantization):
    checkpoint, _ = open_checkpoint(str(saved(family)))
    layout = KvLayout(Shard.of(checkpoint.spec), "bfloat16", 16)
    pool_bytes = (14 + 4 * layout.num_groups + 4 * layout.num_state_blocks) * layout.block_bytes

    async def each_alone_and_cold():
        async with running(checkpoint, "a", quantization=quantization) as (driver, _):
            cold = [replace(request, cache_salt=str(index), forks=False) for index, request in enumerate(REQUESTS)]
            return [(await answers(driver, [request]))[0] for request in cold]

    async def check(expected):
        leaders = []
        settings = {"chunk_tokens": 7, "kv": {"block_size": 16, "memory": pool_bytes}}
        async with running(checkpoint, "aa", leaders=leaders, quantization=quantization, **settings) as (driver, _):
            await check_through_preemption_and_a_kill(driver, leaders, REQUESTS, expected)

    asyncio.run(check(asyncio.run(each_alone_and_cold())))


@pytest.mark.parametrize("nodes", ["aa", "ab"], ids=["shared memory", "gloo"])
def test_sliding_layers_hold_and_hand_over_one_window(saved, nodes):
    checkpoint, _ = open_checkpoint(str(saved("gemma3_text")))
    block_bytes = KvLayout(Shard.of(checkpoint.spec), "bfloat16", 16).block_bytes
    request = Request(tuple(tokens(1, 40 * 16)), 5, SAMPLED)

    async def answer(nodes, num_blocks, checkpoint=checkpoint):
        settings = {"chunk_tokens": 32, "kv": {"block_size": 16, "memory": num_blocks * block_bytes}}
        async with running(checkpoint, nodes, **settings) as (driver, _):
            return await answers(driver, [request]), (await driver.status())["totals"]["blocks_moved"]

    in_one_group = dataclasses.replace(checkpoint, spec=dataclasses.replace(checkpoint.spec, groups_layers=False))
    expected, _ = asyncio.run(answer("a", 200, in_one_group))
    assert asyncio.run(answer(nodes, 50)) == (expected, 40 + 2)  # all three groups whole would be 120 blocks


@pytest.mark.parametrize("quantization", ["auto", "int4"])
def test_a_draft_model_with_sliding_layers_changes_nothing(saved, monkeypatch, quantization):
    checkpoint, _ = open_checkpoint(str(saved("gemma3_text")))
    monkeypatch.setattr("kvbaton.decode.speculation.policy._RETRY_STEPS", 1)  # on a tiny model, drafting never pays

    async def answer(checkpoint, **settings):
        async with running(checkpoint, "a", quantization=quantization, **settings) as (driver, _):
            return await answers(driver, REQUESTS[2:4])

    drafting = dataclasses.replace(checkpoint, draft=checkpoint)
    assert asyncio.run(answer(drafting, speculation={"draft": "tiny"})) == asyncio.run(answer(checkpoint))


@pytest.mark.parametrize("nodes", ["aa", "ab"], ids=["shared memory", "gloo"])
def test_a_state_is_found_at_the_end_of_a_system_prompt_and_of_a_turn(saved, nodes):
    checkpoint, _ = open_checkpoint(str(saved("qwen3_5_text")))

    def message(tag, length):
        return (*(token for token in tokens(tag, length) if token not in checkpoint.eos_ids), EOS_ID)

    system, first, opening = message(1, 40), message(2, 60), message(3, 5)[:-1]
    prompts = [system + first + opening, system + message(4, 30) + opening, system + first + message(5, 20) + opening]
    requests = [Request(prompt, 4, SAMPLED) for prompt in prompts]

    async def answer(nodes, requests):
        async with running(checkpoint, nodes, kv={"block_size": 16, "memory": "8MiB"}) as (driver, _):
            found = [await answers(driver, [request]) for request in requests]
            return found, (await driver.status())["totals"]["cached_tokens"]

    cold = [replace(request, cache_salt=str(index)) for index, request in enumerate(requests)]
    expected, _ = asyncio.run(answer("a", cold))
    assert asyncio.run(answer(nodes, requests)) == (expected, 32 + 96)
