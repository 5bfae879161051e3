"""A model's KV passes between two worker processes over each link. It needs no Ray, so it runs on any GPU host."""

import asyncio
import socket
import sys

import pytest
import torch

from kvbaton.cluster.router.driver import RouterDriver
from kvbaton.cluster.worker.rank import RankLocation, load_rank
from kvbaton.engine.config import Config
from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.engine.placement import Placement
from kvbaton.engine.request import Request, Sampling
from kvbaton.transfer.io.connection import Address
from tests.checkpoints import tiny_checkpoint

from .links.conftest import need_gpus
from .links.workers import CONTEXT

HOST = "127.0.0.1"
PROMPT = tuple(3 + position * position % 251 for position in range(70))
SETTINGS = {
    "model": "tiny",
    "workers": 2,
    "local_prefill": "never",
    "long_prefill": "never",
    "dtype": "float32",
    "max_batch": 2,
    "chunk_tokens": 32,
    "kv": {"block_size": 16, "memory": "4MiB"},
    "timeouts": {"silence_s": 60},
}


def work(checkpoint, worker_id, node, gpu, memory_share, router):
    if gpu is not None:
        torch.cuda.set_device(gpu)
    placement = Placement("cpu" if gpu is None else "cuda", 1, memory_share, None)
    leader = load_rank(checkpoint, Config.parse(SETTINGS), placement, RankLocation(0, node, HOST), None)
    assert "ray" not in sys.modules
    leader.serve(worker_id, leader.info.fingerprint, router)


async def answer(driver, cache_salt):
    (stream,) = await driver.open([Request(PROMPT, 8, Sampling(num_logprobs=1), cache_salt=cache_salt)])
    updates = [update async for some in stream for update in some]
    return [update.token_id for update in updates], [update.logprobs.chosen for update in updates]


@pytest.mark.parametrize(
    ("link", "nodes", "gpus"),
    [
        ("shared_memory", "aa", [None, None]),
        ("gloo", "ab", [None, None]),
        pytest.param("cuda_ipc", "aa", [0, 0], marks=pytest.mark.gpu),
        pytest.param("nccl", "aa", [0, 1], marks=pytest.mark.gpu),
    ],
)
def test_a_handoff_gives_what_one_worker_does(tmp_path, link, nodes, gpus):
    if gpus[-1] is not None:
        need_gpus(gpus[-1] + 1, nccl=link == "nccl")
    checkpoint, _ = open_checkpoint(str(tiny_checkpoint(tmp_path)), None)
    listener = socket.create_server((HOST, 0))
    router = Address(*listener.getsockname(), b"s" * 32)
    memory_share = 1.0 if link == "nccl" else 0.5
    processes = [
        CONTEXT.Process(target=work, args=(checkpoint, worker_id, node, gpu, memory_share, router), daemon=True)
        for worker_id, (node, gpu) in enumerate(zip(nodes, gpus, strict=True))
    ]

    async def serve():
        driver = RouterDriver(Config.parse(SETTINGS), checkpoint.spec.max_positions, epoch=0)
        routing = asyncio.create_task(driver.run(listener, router.secret))
        while not driver.ready:
            assert all(process.is_alive() for process in processes)
            await asyncio.sleep(0.02)
        handed_off = await answer(driver, "split")
        status = await driver.status()
        await driver.apply({"ratio": "colocated"})
        alone = await answer(driver, "alone")
        routing.cancel()
        return handed_off, alone, status

    for process in processes:
        process.start()
    try:
        (tokens, logprobs), (expected_tokens, expected_logprobs), status = asyncio.run(serve())
    finally:
        for process in processes:
            process.kill()
            process.join()
    assert tokens == expected_tokens and logprobs == pytest.approx(expected_logprobs, abs=1e-3)
    totals = status["totals"]
    assert (totals["blocks_moved"], totals["recomputed_handoffs"], totals["failed_transfers"]) == (5, 0, 0)
    assert {pair["link"] for pair in status["links"]} == {link}
