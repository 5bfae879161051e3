"""Hands a model's KV between two real workers, each in its own process, over every link that the machine has."""

import asyncio
import logging
import math
import multiprocessing
import secrets
import socket
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import torch

from ..cluster.router.driver import RouterDriver
from ..cluster.worker.meeting import RankLocation
from ..cluster.worker.rank import LeaderRank, load_rank
from ..engine.config import Config
from ..engine.model.spec import Checkpoint
from ..engine.placement import Placement
from ..engine.request import Request, Sampling
from ..engine.step import WorkerId
from ..transfer.fetch.link import LinkKind
from ..transfer.io.connection import Address
from .models import Device
from .result import Check, CheckError

_HOST = "127.0.0.1"
_TIMEOUT_S = 300  # a GPU's first start compiles its kernels
_PROMPT = tuple(3 + position * position % 251 for position in range(70))
_SETTINGS = {
    "model": "check",
    "workers": 2,
    "local_prefill": "never",
    "long_prefill": "never",
    "dtype": "float32",
    "max_batch": 2,
    "chunk_tokens": 32,
    "kv": {"block_size": 16, "memory": "4MiB"},
    "timeouts": {"silence_s": 60},
}


class _Site(NamedTuple):
    """Where a worker is. Workers that name different nodes use the link that would join two machines."""

    node: str
    gpu: int | None = None
    memory_share: float = 0.5


def handoff_checks(checkpoint: Checkpoint, device: Device) -> Iterator[Check]:
    def check(name: str, link: LinkKind, *sites: _Site) -> Check:
        return Check(f"handoff, {name}", partial(_hand_off, checkpoint, link, sites))

    if device == "cpu":
        yield check("shared memory", LinkKind.SHARED_MEMORY, _Site("a"), _Site("a"))
        yield check("gloo", LinkKind.GLOO, _Site("a"), _Site("b"))
        return
    yield check("CUDA IPC", LinkKind.CUDA_IPC, _Site("a", 0), _Site("a", 0))
    for one, other in combinations(range(torch.cuda.device_count()), 2):
        yield check(f"NCCL from GPU {one} to {other}", LinkKind.NCCL, _Site("a", one, 1.0), _Site("a", other, 1.0))


def _hand_off(checkpoint: Checkpoint, link: LinkKind, sites: Sequence[_Site]) -> str:
    context = multiprocessing.get_context("spawn")
    with socket.create_server((_HOST, 0)) as listener:
        router = Address(_HOST, listener.getsockname()[1], secrets.token_bytes(32))
        workers = [context.Process(target=_work, args=(checkpoint, *each, router)) for each in enumerate(sites)]
        for worker in workers:
            worker.start()
        try:
            return asyncio.run(_route(checkpoint, link, listener, router, workers))
        finally:
            logging.disable(logging.NOTSET)
            for worker in workers:
                worker.kill()
                worker.join()


def _work(checkpoint: Checkpoint, worker_id: int, site: _Site, router: Address) -> None:
    if site.gpu is not None:
        torch.cuda.set_device(site.gpu)
    placement = Placement("cpu" if site.gpu is None else "cuda", 1, site.memory_share, None)
    leader = load_rank(checkpoint, Config.parse(_SETTINGS), placement, RankLocation(0, site.node, _HOST), None)
    assert isinstance(leader, LeaderRank)
    leader.serve(WorkerId(worker_id), leader.info.fingerprint, router)


async def _route(
    checkpoint: Checkpoint, link: LinkKind, listener: socket.socket, router: Address, workers: Sequence[BaseProcess]
) -> str:
    driver = RouterDriver(Config.parse(_SETTINGS), checkpoint.spec.max_positions, epoch=0)
    routing = asyncio.create_task(driver.run(listener, router.secret))
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            while not driver.ready:
                if not all(worker.is_alive() for worker in workers):
                    raise CheckError("a worker ended while it started, and has printed why")
                await asyncio.sleep(0.02)
            return await _compare(driver, link)
    except TimeoutError:
        raise CheckError(f"it did not end within {_TIMEOUT_S} s") from None
    finally:
        logging.disable(logging.WARNING)  # or the router would report the loss of its workers
        routing.cancel()


async def _compare(driver: RouterDriver, link: LinkKind) -> str:
    """A failed transfer would be recomputed, so a right answer alone proves nothing."""
    handed_off = await _logprobs(driver, cache_salt="split")
    status = await driver.status()
    totals = status["totals"]
    if totals["failed_transfers"] or totals["recomputed_handoffs"] or not totals["blocks_moved"]:
        raise CheckError("the transfer failed")
    (used,) = (pair["link"] for pair in status["links"])
    if used != link.value:
        raise CheckError(f"the blocks went by {used}")
    await driver.apply({"ratio": "colocated"})
    alone = await _logprobs(driver, cache_salt="alone")
    if not all(map(partial(math.isclose, abs_tol=1e-3), handed_off, alone)):
        raise CheckError("the answer differs from one worker's")
    return f"{totals['blocks_moved']} blocks moved, and the answer is one worker's"


async def _logprobs(driver: RouterDriver, cache_salt: str) -> list[float]:
    (stream,) = await driver.open([Request(_PROMPT, 8, Sampling(num_logprobs=1), cache_salt=cache_salt)])
    return [update.logprobs.chosen async for updates in stream for update in updates if update.logprobs]
