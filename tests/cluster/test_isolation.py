"""One client beside another, on real workers. `benchmarks/isolation.py` has the times."""

import asyncio
import threading
from collections import Counter

import pytest

from kvbaton.engine.errors import OverloadedError
from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.engine.request import Request, Sampling
from kvbaton.engine.runtime.load import vector_paths
from kvbaton.engine.runtime.runner import ModelRunner
from kvbaton.engine.sampling.grammar import Grammars

from .conftest import tokens
from .streams import answers, check_through_preemption_and_a_kill
from .threads import running

pytestmark = pytest.mark.skipif(not vector_paths(), reason="the native kernels are not built")

GRAMMAR = "start: /[a-z]{300}/" + " " * 2000


@pytest.fixture
def checkpoint(saved):
    return open_checkpoint(str(saved("llama")))[0]


def choices(count, max_tokens, grammar=GRAMMAR):
    samplings = [Sampling(temperature=1, seed=seed, grammar=grammar) for seed in range(count)]
    prompt = tuple(tokens(1, 40))
    return [Request(prompt, max_tokens, sampling, forks=True) for sampling in samplings]


def test_each_worker_compiles_once_through_handoffs_preemption_and_a_kill(checkpoint, monkeypatch):
    requests, compilations, compile_ = choices(8, 100), Counter(), Grammars._compile

    def counted(grammars, grammar):
        compilations[id(grammars)] += 1
        return compile_(grammars, grammar)

    async def check():
        async with running(checkpoint, "a") as (driver, _):
            expected = await answers(driver, requests)
        monkeypatch.setattr(Grammars, "_compile", counted)
        leaders = []
        async with running(checkpoint, "aa", leaders=leaders, kv={"block_size": 16, "memory": "128KiB"}) as (driver, _):
            await check_through_preemption_and_a_kill(driver, leaders, requests, expected)

    asyncio.run(check())
    assert list(compilations.values()) == [1, 1]


def test_others_are_served_while_a_grammar_compiles(checkpoint, monkeypatch):
    may_compile, prepare = threading.Event(), Grammars.prepare
    monkeypatch.setattr(Grammars, "prepare", lambda *arguments: may_compile.wait(60) and prepare(*arguments))

    async def check():
        async with running(checkpoint, "aa") as (driver, _):
            waiting = asyncio.ensure_future(answers(driver, choices(2, 5)))
            await asyncio.sleep(0)
            [other] = await answers(driver, [Request(tuple(tokens(2, 40)), 50, Sampling())])
            assert len(other) == 50 and not waiting.done()
            may_compile.set()
            assert list(map(len, await waiting)) == [5, 5]

    asyncio.run(check())


def test_streams_that_wait_for_room_are_counted_and_close_the_door(checkpoint, monkeypatch):
    launch = ModelRunner.launch

    def slow_launch(runner, plan):
        threading.Event().wait(0.02)
        launch(runner, plan)

    async def check():
        settings = {"max_batch": 2, "limits": {"waiting_streams": 3}, "slo": {"ttft_ms": 500}}
        async with running(checkpoint, "aa", **settings) as (driver, _):
            monkeypatch.setattr(ModelRunner, "launch", slow_launch)
            streams = await driver.open([Request(tuple(tokens(tag, 8)), 400, Sampling()) for tag in range(8)])
            while (status := await driver.status())["waiting_streams"]["count"] < 6:
                await asyncio.sleep(0.05)
            assert status["queued"] == 6 and status["waiting_streams"]["longest_s"] >= 1
            assert status["waiting_streams"]["total_s"] > 0
            assert max(status[name]["p99"] for name in ("ttft_ms", "gap_ms")) >= 1000
            with pytest.raises(OverloadedError, match=r"limits\.waiting_streams is 3"):
                await driver.open([Request((5,), 1, Sampling())])

            for stream in streams:
                stream.close()
            while (status := await driver.status())["waiting_streams"]["count"]:
                await asyncio.sleep(0.05)
            assert status["goodput"]["late"] >= 6
            assert await answers(driver, [Request((5,), 1, Sampling())])

    asyncio.run(check())
