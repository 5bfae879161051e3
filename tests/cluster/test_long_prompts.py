"""A pipelined prompt gives the same tokens and logprobs, bit for bit, on every link and whichever stage is killed."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from kvbaton import Cluster
from kvbaton.cluster.router import helpers
from kvbaton.cluster.worker import rank
from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.engine.request import Request, Sampling
from kvbaton.engine.runtime.load import vector_paths
from kvbaton.transfer.links.memory import PoolMemory
from tests.checkpoints import tiny_checkpoint
from tests.transfer.links.conftest import machine  # noqa: F401

from .conftest import EXACT, at_rest, eventually, tokens
from .threads import running

pytestmark = pytest.mark.skipif(not vector_paths(), reason="the native kernels are not built")

# Every position's logprobs for the whole vocabulary. The second prompt begins with the first.
REQUESTS = [Request(tuple(tokens(1, length)), 4, Sampling(num_logprobs=272)) for length in (150, 336)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return open_checkpoint(str(tiny_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=4)), None)[0]


@pytest.fixture
def every_worker_helps(monkeypatch):
    """On so small a model, and in one process, a pipeline would seldom pay."""
    monkeypatch.setattr(helpers, "_prefill_ms", lambda route, state, workers, costs: -len(workers))
    monkeypatch.setattr(helpers, "_compete", lambda one, other: one is other)


def serve(checkpoint, nodes, **settings):
    """Each request's updates and last trace, and the cluster's status."""

    async def one_by_one():
        answers, traces = [], []
        async with running(checkpoint, nodes, local_prefill="auto", chunk_tokens=24, **settings) as (driver, _):
            for request in REQUESTS:
                (stream,) = await driver.open([request])
                updates = [update async for some in stream for update in some]
                answers.append([replace(update, trace=None) for update in updates])
                traces.append([update.trace for update in updates if update.trace][-1])
            return answers, traces, await driver.status()

    return asyncio.run(one_by_one())


def check_pipelined(served, expected, num_stages, link):
    answers, traces, status = served
    assert answers == expected
    assert [len(trace.pipeline_workers) for trace in traces] == [num_stages] * 2
    assert traces[1].cached_tokens in (0, 144)  # 0 where the link has looked slower than computing
    assert {pair["link"] for pair in status["links"]} == {link} and status["totals"]["failed_transfers"] == 0


@pytest.mark.parametrize(
    ("nodes", "link", "settings"),
    [
        ("aa", "shared_memory", {"speculation": {"draft": "ngram"}}),
        ("abc", "gloo", {"ratio": "2:1"}),
        ("aaa", "shared_memory", {"kv": {"block_size": 16, "memory": "1MiB", "dtype": "int2"}}),
        ("aa", "shared_memory", {"kv": {"block_size": 16, "memory": "1MiB", "host_memory": "2MiB"}}),
        ("aa", "shared_memory", {"tensor_parallel": 2}),
        ("ab", "gloo", {"tensor_parallel": 2}),
    ],
)
def test_on_cpu_links(checkpoint, every_worker_helps, nodes, link, settings):
    expected, _, _ = serve(checkpoint, "a", **settings)
    check_pipelined(serve(checkpoint, nodes, **settings), expected, len(nodes), link)


@pytest.mark.parametrize(("link", "gpus"), [("cuda_ipc", [0, 0]), ("nccl", [0, 1])])
def test_on_the_stand_ins_for_gpu_links(checkpoint, every_worker_helps, machine, monkeypatch, link, gpus):  # noqa: F811
    expected, _, _ = serve(checkpoint, "a")
    gpus = iter(gpus)

    def memory_on_next_gpu(device):
        machine.gpu = next(gpus)
        return PoolMemory("cuda")

    monkeypatch.setattr(rank, "PoolMemory", memory_on_next_gpu)
    check_pipelined(serve(checkpoint, "aa"), expected, 2, link)


def wait_for_blocks_moved(client, count):
    eventually(lambda: client.status()["totals"]["blocks_moved"] >= count)


def test_a_prompt_outlives_each_of_its_stages(tmp_path):
    """Real processes, and a model that is heavy enough for the real prices to choose a pipeline."""
    sizes = {"num_hidden_layers": 3, "hidden_size": 256, "intermediate_size": 8192, "max_position_embeddings": 4096}
    model = tiny_checkpoint(tmp_path / "model", **sizes)
    kv = {"block_size": 64, "memory": "16MiB"}
    settings = {"workers": 3, "ratio": "colocated", "cores": "divided", "chunk_tokens": 128, "kv": kv}
    prompt = tokens(1, 2500)
    with Cluster.start(model=model, device="cpu", state_dir=tmp_path, **settings) as cluster:
        client = cluster.client
        (alone,) = client.submit([prompt], max_tokens=8, **EXACT).results()  # a job's item gets no helpers
        together = client.generate(prompt, max_tokens=8, cache_salt="together", **EXACT)
        assert together.token_ids == alone.token_ids and len(together.trace.pipeline_workers) == 3

        for place in range(3):
            # The worker that has the prompt's first block will be the last stage.
            last = client.generate(prompt[:65], max_tokens=1, cache_salt=str(place)).trace.prefill_worker
            before = at_rest(client, 3)
            stages = sorted(before["workers"], key=lambda worker: worker["id"] == last)
            with ThreadPoolExecutor(1) as pool:
                result = pool.submit(client.generate, prompt, max_tokens=8, cache_salt=str(place), **EXACT)
                wait_for_blocks_moved(client, before["totals"]["blocks_moved"] + 30)
                os.kill(stages[place]["pid"], signal.SIGKILL)
                assert result.result().token_ids == alone.token_ids
            assert client.status()["totals"]["replays"] == before["totals"]["replays"] + 1
