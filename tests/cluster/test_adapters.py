"""Requests with adapters get the same tokens and logprobs, bit for bit, whatever they share and the cluster does."""

import asyncio
import dataclasses
import os
import shutil
import signal
import threading

import pytest
from msgspec.structs import replace

from kvbaton.cluster.worker import rank
from kvbaton.decode.speculation import runner as speculation
from kvbaton.engine.errors import ConfigError, NotFoundError, StartError
from kvbaton.engine.kv.layout import KvLayout
from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.engine.model.shard import Shard
from kvbaton.engine.request import Request, Sampling
from kvbaton.engine.runtime.load import vector_paths
from kvbaton.server.api import Api
from tests.adapters import peft_adapter, random_adapter

from .conftest import EXACT, at_rest, eventually, tokens
from .streams import answers, check_through_preemption_and_a_kill
from .threads import running

pytestmark = pytest.mark.skipif(not vector_paths(), reason="the native kernels are not built")

PROMPT = tuple(tokens(1, 41))
SAMPLED = Sampling(seed=1, temperature=1, num_logprobs=20)


@pytest.fixture(scope="module")
def opened(model):
    return open_checkpoint(str(model))


@pytest.fixture(scope="module")
def checkpoint(opened):
    return opened[0]


@pytest.fixture(scope="module")
def sources(checkpoint, tmp_path_factory):
    shapes = {"all": {}, "wide": {"rank": 19, "seed": 1}, "values": {"rank": 1, "only": "v_proj"}}
    table = checkpoint.spec.tensors
    return {name: random_adapter(tmp_path_factory.mktemp(name), table, **shape) for name, shape in shapes.items()}


def one_for_each(driver, prompt=PROMPT, max_tokens=20, **fields):
    """The same request for the model itself and for each adapter."""
    digests = (None, *driver.info.adapters.values())
    return [Request(tuple(prompt), max_tokens, SAMPLED, adapter=digest, **fields) for digest in digests]


async def each_alone_and_cold(driver, requests):
    cold = [replace(request, cache_salt=f"cold {index}", forks=False) for index, request in enumerate(requests)]
    return [(await answers(driver, [request]))[0] for request in cold]


async def totals(driver):
    return (await driver.status())["totals"]


def test_batch_chunk_handoff_cache_hit_preemption_fork_and_kill(checkpoint, sources):
    pool_bytes = 18 * KvLayout(Shard.of(checkpoint.spec), "bfloat16", 16).block_bytes

    async def check():
        async with running(checkpoint, "a", adapters=sources) as (driver, _):
            requests = one_for_each(driver, max_tokens=140) + 2 * one_for_each(driver, tokens(5, 37), forks=True)
            expected = await each_alone_and_cold(driver, requests)
            assert len(set(map(tuple, expected))) == 8
        async with running(checkpoint, "a") as (driver, _):
            assert await answers(driver, requests[:1]) == expected[:1]

        leaders = []
        settings = {"adapters": sources, "chunk_tokens": 7, "kv": {"block_size": 16, "memory": pool_bytes}}
        async with running(checkpoint, "aa", leaders=leaders, **settings) as (driver, _):
            await check_through_preemption_and_a_kill(driver, leaders, requests, expected)

    asyncio.run(check())


def test_the_cache_is_shared_only_by_adapters_with_the_same_content(checkpoint, sources, tmp_path):
    adapters = sources | {"copy": shutil.copytree(sources["all"], tmp_path / "copy")}

    async def check():
        async with running(checkpoint, "a", adapters=adapters) as (driver, _):
            counts = []
            for request in one_for_each(driver, max_tokens=1):
                await answers(driver, [request])
                counts.append((await totals(driver))["cached_tokens"])
            assert counts == [0, 0, 0, 0, 32]

    asyncio.run(check())


def test_draft_tokens_are_verified_with_the_adapter(checkpoint, sources, monkeypatch):
    monkeypatch.setattr("kvbaton.decode.speculation.policy._RETRY_STEPS", 1)  # on a tiny model, drafting never pays
    drafted = set()
    with_drafts = speculation.with_drafts

    def note_drafts(plan, drafts):
        drafted.update(row.adapter for row, draft in zip(plan.rows, drafts, strict=True) if draft)
        return with_drafts(plan, drafts)

    monkeypatch.setattr(speculation, "with_drafts", note_drafts)

    async def answer(checkpoint, **settings):
        async with running(checkpoint, "a", adapters=sources, **settings) as (driver, _):
            return await each_alone_and_cold(driver, one_for_each(driver, max_tokens=60))

    drafting = dataclasses.replace(checkpoint, draft=checkpoint)
    assert asyncio.run(answer(drafting, speculation={"draft": "tiny"})) == asyncio.run(answer(checkpoint))
    assert len(drafted) == 4


def test_a_pipeline_runs_every_stage_with_the_adapter(checkpoint, sources, monkeypatch):
    monkeypatch.setattr(
        "kvbaton.cluster.router.helpers._prefill_ms", lambda route, state, helpers, costs: -len(helpers)
    )

    async def check():
        settings = {"adapters": sources, "chunk_tokens": 32, "ratio": "colocated"}
        async with running(checkpoint, "a", **settings) as (driver, _):
            request = one_for_each(driver, tokens(2, 300))[1]
            [expected] = await answers(driver, [request])
        async with running(checkpoint, "ab", **settings) as (driver, _):
            [stream] = await driver.open([request])
            updates = [update async for updates in stream for update in updates]
        assert len(updates[0].trace.pipeline_workers) == 2
        assert [replace(update, trace=None) for update in updates] == expected

    asyncio.run(check())


def test_two_ranks_take_an_adapter_under_a_stream_and_score_as_peft_does(model, opened, tmp_path):
    logprobs = peft_adapter(tmp_path, model, PROMPT).log_softmax(-1)
    expected = [logprobs[position, token_id].item() for position, token_id in enumerate(PROMPT[1:])]
    long = Request(PROMPT, 100, SAMPLED)

    async def check():
        async with running(opened[0], "a", tensor_parallel=2, dtype="float32") as (driver, _):
            streaming = asyncio.ensure_future(answers(driver, [long]))
            await driver.apply({"adapters": {"mine": str(tmp_path)}})
            assert len((await streaming)[0]) == 100

            api = Api(driver, *opened)
            body = {"model": "mine", "prompt": PROMPT, "echo": True, "logprobs": 0, "max_tokens": 0}
            [choice] = (await api.run(await api.prepare("/v1/completions", body)))["choices"]
            assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)

    asyncio.run(check())


def test_overlapping_steps_leave_a_gap_for_a_change(checkpoint, sources, monkeypatch):
    """As on a GPU. The runner refuses new adapters while a step is in flight."""
    load_runner = rank.load_runner

    def load_overlapping(*arguments):
        runner = load_runner(*arguments)
        runner.info = replace(runner.info, depth=2)
        make_batch = runner._batch

        def with_carried_tokens(rows):  # which only the GPU's backend fills in
            batch = make_batch(rows)
            if batch.carried is not None:
                batch.token_ids[batch.carried.targets] = batch.carried.sampled[batch.carried.sources].tolist()
            return batch

        runner._batch = with_carried_tokens
        return runner

    monkeypatch.setattr(rank, "load_runner", load_overlapping)

    async def check():
        async with running(checkpoint, "a", adapters={"all": sources["all"]}) as (driver, _):
            requests = one_for_each(driver, max_tokens=300)
            expected = await answers(driver, requests)
            streaming = asyncio.ensure_future(answers(driver, requests))
            await driver.apply({"adapters": {name: str(sources[name]) for name in ("wide", "all")}})
            assert await streaming == expected

    asyncio.run(check())


def test_requests_and_beams_finish_on_the_adapter_that_they_began_with(opened, sources):
    beams = {"model": "mine", "prompt": PROMPT, "use_beam_search": True, "n": 3, "max_tokens": 12, "ignore_eos": True}

    async def check():
        async with running(opened[0], "aa", adapters={"mine": sources["all"]}, max_batch=1) as (driver, _):
            api = Api(driver, *opened)
            search = await api.prepare("/v1/completions", beams)
            request = one_for_each(driver, max_tokens=100)[1]
            [expected] = await answers(driver, [request])
            best = (await api.run(search))["choices"]

            queued = asyncio.ensure_future(answers(driver, [request] * 8))
            await driver.apply({"adapters": {"mine": str(sources["wide"])}})
            assert (await api.run(search))["choices"] == best
            assert (await api.run(await api.prepare("/v1/completions", beams)))["choices"] != best
            await driver.apply({"adapters": {}})
            assert await queued == [expected] * 8
            with pytest.raises(NotFoundError):
                await api.prepare("/v1/completions", beams)

    asyncio.run(check())


def test_streams_go_on_while_a_rank_reads_and_its_failure_changes_nothing(checkpoint, sources, monkeypatch):
    reading, may_fail = threading.Event(), threading.Event()
    read_adapter = rank.read_adapter

    def read_or_fail(adapter, table, rank, num_ranks):
        if rank == 1 and adapter.folder == str(sources["wide"]):
            reading.set()
            may_fail.wait(60)
            raise StartError("the disk is on fire")
        return read_adapter(adapter, table, rank, num_ranks)

    monkeypatch.setattr(rank, "read_adapter", read_or_fail)

    async def check():
        async with running(checkpoint, "a", tensor_parallel=2, adapters={"mine": sources["all"]}) as (driver, _):
            before = driver.info
            requests = one_for_each(driver)
            expected = await answers(driver, requests)
            changes = {"ratio": "auto", "adapters": {name: str(sources[name]) for name in ("values", "wide")}}
            applying = asyncio.ensure_future(driver.apply(changes))
            assert await asyncio.to_thread(reading.wait, 60)
            assert await answers(driver, requests) == expected
            may_fail.set()
            with pytest.raises(ConfigError, match="worker 0 cannot load the adapter 'wide': the disk is on fire"):
                await applying
            assert driver.info == before
            assert await answers(driver, requests) == expected

    asyncio.run(check())


def test_a_stream_on_an_applied_adapter_outlives_a_worker_whose_replacement_gets_it(client, model, sources):
    def generate(name, max_tokens):
        return client.generate(list(PROMPT), model=name, max_tokens=max_tokens, **EXACT).token_ids

    client.apply({"workers": 2, "ratio": "1:1", "adapters": {"mine": str(sources["all"])}})
    with pytest.raises(ConfigError, match=r"'bad' .* has no adapter_config\.json"):
        client.apply({"adapters": {"bad": str(model)}, "workers": 4})
    before = at_rest(client, 2)
    assert before["wanted_workers"] == 2
    expected = generate("mine", 1000)
    assert expected[:16] != generate(None, 16)

    stream = client.stream(list(PROMPT), model="mine", max_tokens=1000, **EXACT)
    pieces = [next(stream), next(stream)]
    [victim] = [worker for worker in before["workers"] if worker["role"] == "decode"]
    os.kill(victim["pid"], signal.SIGKILL)
    assert [token for piece in [*pieces, *stream] for token in piece.token_ids] == expected
    eventually(lambda: len(set(client.status()["adapters"][0]["workers"]) - {victim["id"]}) == 2)
    assert generate("mine", 16) == expected[:16]

    assert client.apply({"adapters": {}})["adapters"] == []
    with pytest.raises(NotFoundError):
        generate("mine", 1)
