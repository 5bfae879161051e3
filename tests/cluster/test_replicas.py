"""Replicas between real workers: a replay finds them, and the answer keeps its bits."""

import asyncio
import threading
import time

import pytest

from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.engine.request import Request
from kvbaton.engine.runtime.load import vector_paths
from kvbaton.engine.runtime.runner import ModelRunner
from kvbaton.monitor.metrics import ClusterCollector

from .conftest import tokens
from .streams import answers
from .test_families import SAMPLED
from .threads import running

pytestmark = pytest.mark.skipif(not vector_paths(), reason="the native kernels are not built")

REQUEST = Request(tuple(tokens(3, 100)), 60, SAMPLED)


class SlowSteps(threading.Event):
    """While it is set, a stream lasts long enough for the router's ticks to copy it."""

    def __init__(self):
        super().__init__()
        self.starts = []  # of each row that has run


@pytest.fixture
def slow_steps(monkeypatch):
    slow, launch = SlowSteps(), ModelRunner.launch

    def slow_launch(runner, plan):
        slow.starts += [row.start for row in plan.rows]
        time.sleep(0.05 * slow.is_set())
        launch(runner, plan)

    monkeypatch.setattr(ModelRunner, "launch", slow_launch)
    return slow


@pytest.mark.parametrize(
    ("family", "nodes", "kv", "settings"),
    [
        ("llama", "ab", {}, {"ratio": "colocated"}),
        ("llama", "aa", {"dtype": "int8"}, {"ratio": "1:1"}),
        ("llama", "ab", {}, {"prefill": {"pipeline_parallel": 2}, "decode": {}}),
        ("gemma3_text", "ab", {}, {"ratio": "colocated"}),
    ],
    ids=["colocated", "quantized after a handoff", "between pools", "layer groups"],
)
def test_a_stream_goes_on_from_its_replica(saved, slow_steps, family, nodes, kv, settings):
    checkpoint, _ = open_checkpoint(str(saved(family)))
    kv = {"block_size": 16, "memory": "4MiB", "replicate": True} | kv

    async def check():
        async with running(checkpoint, "a", kv=kv) as (driver, _):
            expected = await answers(driver, [REQUEST])

        leaders = []
        async with running(checkpoint, nodes, leaders=leaders, kv=kv, **settings) as (driver, _):
            slow_steps.set()
            answer = asyncio.ensure_future(answers(driver, [REQUEST]))
            while (status := await driver.status())["replicas"]["covered_tokens"] < 112:  # with some of the output
                assert not answer.done()
                await asyncio.sleep(0.01)
            status |= {"refused": {}}  # which the head adds
            metrics = {
                each.name: each.samples for each in ClusterCollector(True, status, await driver.latencies()).collect()
            }
            assert 112 <= metrics["kvbaton_covered_tokens"][0].value <= metrics["kvbaton_running_tokens"][0].value
            assert metrics["kvbaton_blocks_replicated"][0].value

            slow_steps.starts.clear()
            leaders[next(worker["id"] for worker in status["workers"] if worker["running"])].stop()
            slow_steps.clear()
            assert await answer == expected
            assert (await driver.status())["totals"]["replays"] == 1
            assert min(slow_steps.starts) >= 112

    asyncio.run(check())
