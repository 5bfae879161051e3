"""The same tokens and logprobs, bit for bit, whatever the cluster does."""

import asyncio
from dataclasses import replace

import pytest

from kvbaton.decode.speculation.policy import DraftPolicy
from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.engine.request import Request, Sampling
from kvbaton.engine.runtime.load import vector_paths
from tests.checkpoints import tiny_checkpoint

from .conftest import tokens
from .streams import answers, until_preempted
from .threads import running

pytestmark = pytest.mark.skipif(not vector_paths(), reason="the native kernels are not built")

# Every position's logprobs for the whole vocabulary: equal exactly when the logits are.
REQUESTS = [
    Request(
        tuple(tokens(0, shared) + tokens(tag, own)),
        max_tokens,
        Sampling(seed=tag, temperature=tag % 2, top_p=0.9, frequency_penalty=0.5 * (tag == 3), num_logprobs=272),
    )
    for tag, (shared, own, max_tokens) in enumerate(
        [(0, 1, 150), (0, 15, 140), (0, 16, 130), (40, 1, 120), (40, 24, 12), (48, 81, 2), (32, 0, 1)], start=1
    )
]


@pytest.fixture(scope="module")
def checkpoint(model):
    return open_checkpoint(str(model), None)[0]


@pytest.fixture(scope="module")
def expected(checkpoint):
    async def each_alone_and_cold():
        results = []
        for request in REQUESTS:
            async with running(checkpoint, "a") as (driver, _):
                results += await answers(driver, [request])
        return results

    return asyncio.run(each_alone_and_cold())


@pytest.mark.parametrize(
    ("nodes", "link", "settings"),
    [
        ("a", None, {}),
        ("a", None, {"chunk_tokens": 1, "num_threads": 2}),
        ("aa", None, {"ratio": "colocated", "chunk_tokens": 17, "num_threads": 3}),
        ("aa", "shared_memory", {"chunk_tokens": 7}),
        ("aaa", "shared_memory", {"cores": "shared", "num_threads": 4, "chunk_tokens": 9}),
        ("aa", "shared_memory", {"cores": "shared", "num_threads": 2, "kv": {"block_size": 16, "memory": "72KiB"}}),
        ("ab", "gloo", {"chunk_tokens": 16}),
        ("abc", "gloo", {"ratio": "2:1", "max_batch": 2}),
        ("a", None, {"speculation": {"draft": "ngram"}}),
        ("a", None, {"kv": {"block_size": 16, "memory": "72KiB"}}),
        ("aa", "shared_memory", {"kv": {"block_size": 16, "memory": "72KiB"}}),
    ],
)
def test_cold_and_cached_in_a_batch(checkpoint, expected, nodes, link, settings):
    async def check():
        async with running(checkpoint, nodes, **settings) as (driver, _):

            async def check_answers():
                assert await answers(driver, REQUESTS) == expected
                assert await answers(driver, REQUESTS[::-1]) == expected[::-1]

            if "kv" in settings:
                return await until_preempted(driver, check_answers)
            await check_answers()
            return await driver.status()

    status = asyncio.run(check())
    assert {pair["link"] for pair in status["links"]} == ({link} if link else set())
    if settings.get("ratio") != "colocated":  # there a worker may or may not find it cheaper to fetch a prefix
        assert (status["totals"]["blocks_moved"] > 0) == bool(link)
    assert status["totals"]["cached_tokens"] > 0 and status["totals"]["failed_transfers"] == 0
    assert any(worker["preemptions"] for worker in status["workers"]) == ("kv" in settings)


@pytest.mark.parametrize("draft_seed", [0, 1], ids=["always right", "mostly wrong"])
def test_a_draft_model_changes_nothing(checkpoint, expected, draft_seed, tmp_path, monkeypatch):
    draft = open_checkpoint(str(tiny_checkpoint(tmp_path, seed=draft_seed, max_position_embeddings=150)), None)[0]
    draft_results, absorb = [], DraftPolicy.absorb
    monkeypatch.setattr(DraftPolicy, "absorb", lambda *args: draft_results.append(args[-1].draft) or absorb(*args))
    monkeypatch.setattr("kvbaton.decode.speculation.policy._RETRY_STEPS", 1)  # on a tiny model, drafting never pays

    async def check():
        settings = {"speculation": {"draft": "tiny"}, "chunk_tokens": 8}
        async with running(replace(checkpoint, draft=draft), "aa", **settings) as (driver, _):
            assert await answers(driver, REQUESTS) == expected

    asyncio.run(check())
    made = sum(draft.num_proposed for draft in draft_results if draft)
    right = sum(len(draft.results) for draft in draft_results if draft)
    assert made > 50 and (right == made if draft_seed == 0 else right < made / 2)


def test_a_connection_without_the_secret_is_closed(checkpoint):
    async def check():
        async with running(checkpoint, "a") as (driver, address):
            reader, writer = await asyncio.open_connection(address.host, address.port)
            writer.write(b"x" * 32)
            assert await reader.read() == b""
            writer.close()
            assert len((await driver.status())["workers"]) == 1

    asyncio.run(check())
