"""A cluster's first start: waits for nodes, starts the front ends, the head and the workers.

Any failure here is a StartError, and nothing is tried again. Every wait ends: one for nodes after `timeouts.start_s`,
and one for a process when that process stops answering.
"""

import asyncio
import logging
import os
import secrets
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import ray
from ray.exceptions import RayError

from ...engine import host
from ...engine.config import Config, num_prefill_workers
from ...engine.errors import StartError
from ...engine.step import RunnerInfo, WorkerId
from ...transfer.io.connection import Address
from .actors import WorkerActors
from .front_ends import FrontEnds, num_front_ends_for
from .head_handle import HeadHandle, HeadSpec
from .ports import LOOPBACK
from .rank_actor import NodeInfo
from .remote import cause_of
from .resources import ResourceRequest, requests_of, shortfall_of
from .supervisor import Fingerprints, Supervisor, WorkerSpec

log = logging.getLogger("kvbaton")

_NODES_POLL_S = 0.5
_REMIND_S = 15.0


async def start_cluster(
    config: Config, head_class: type, front_ends: FrontEnds, environment: Mapping[str, str], embedded: bool
) -> Supervisor:
    """Returns once every front end and every worker serves.

    `environment` is set in every actor. It is an argument to them, as Ray would log a runtime environment.
    """
    requests = await _wait_for_nodes(config, embedded)
    if not config.has_pools:
        config = config.model_copy(update={"workers": config.workers or requests[0].num_workers})
    router = Address(ray.util.get_node_ip_address(), port=0, secret=secrets.token_bytes(32))
    for_front_ends = Address(LOOPBACK, port=0, secret=secrets.token_bytes(32))
    head = HeadHandle(head_class, HeadSpec(config, router, for_front_ends, Path.cwd()), environment)
    most_gpus = sum(request.most_gpus for request in requests)
    num_front_ends = config.server.processes or num_front_ends_for(most_gpus, host.num_cores())
    each_request = [request for request in requests for _ in range(request.num_workers)]
    workers = [WorkerActors(WorkerId(index), request, config.timeouts) for index, request in enumerate(each_request)]
    try:
        await _start_processes(front_ends, head, workers, environment, embedded)
        nodes = [node for worker in workers for node in worker.nodes]
        by_pool = {request.pool_name: request for request in requests}
        spec = WorkerSpec(by_pool, environment, _best_common_vector_path(nodes), embedded)
        loading = asyncio.gather(*(spec.load(worker, head.spec, workers) for worker in workers))
        infos, _ = await asyncio.gather(loading, front_ends.serve(head.spec.front_ends, num_front_ends))
        fingerprints = _fingerprints(config, workers, infos)
        _announce(config, requests[0].device, infos, nodes)
        supervisor = Supervisor(head, spec, workers, fingerprints)
        await supervisor.wait_until_joined()
    except RayError as error:
        raise StartError(cause_of(error)) from None
    return supervisor


def _fingerprints(config: Config, workers: Sequence[WorkerActors], infos: Sequence[RunnerInfo]) -> Fingerprints:
    """Raises StartError unless every worker can use the blocks of every other."""
    if len({info.kv_kind for info in infos}) > 1:
        backends = dict.fromkeys(f"{info.backend} with blocks of {info.block_size}" for info in infos)
        if len(backends) > 1:
            raise StartError(f"the workers differ in their backends, {' and '.join(backends)}: set `attention`")
        raise StartError(f"the workers differ in their dtypes, or in the weights that are at {config.model}")
    return {worker.request.pool_name: info.fingerprint for worker, info in zip(workers, infos, strict=True)}


async def _wait_for_nodes(config: Config, embedded: bool) -> list[ResourceRequest]:
    if embedded:
        return _requests_of_embedded_ray(config)
    start_s = config.timeouts.start_s
    deadline_s = time.monotonic() + start_s
    logged_shortfall = None
    logged_s = 0.0
    while True:
        free = list(ray._private.state.available_resources_per_node().values())
        requests = requests_of(config, free, embedded=False)
        shortfall = shortfall_of(requests, free)
        if shortfall is None:
            return requests
        now_s = time.monotonic()
        if now_s >= deadline_s:
            raise StartError(f"too few {shortfall}, after waiting timeouts.start_s ({start_s:g} s)")
        if shortfall != logged_shortfall or now_s > logged_s + _REMIND_S:
            log.warning("waiting up to %.0f s for more %s", deadline_s - now_s, shortfall)
            logged_shortfall = shortfall
            logged_s = now_s
        await asyncio.sleep(_NODES_POLL_S)


def _requests_of_embedded_ray(config: Config) -> list[ResourceRequest]:
    """No node will ever join an embedded Ray, so it needs room now for as many workers as there may be."""
    nodes = [node["Resources"] for node in ray.nodes()]
    requests = requests_of(config, nodes, embedded=True)
    shortfall = shortfall_of([replace(request, num_workers=request.most_workers) for request in requests], nodes)
    if shortfall is not None:
        raise StartError(f"too few {shortfall}")
    return requests


async def _start_processes(
    front_ends: FrontEnds,
    head: HeadHandle,
    workers: Sequence[WorkerActors],
    environment: Mapping[str, str],
    embedded: bool,
) -> None:
    """All wait for the model to be opened, so on one machine that gets a core first."""
    num_at_once = 1 + len(workers)
    if embedded:
        num_at_once = os.cpu_count() or num_at_once
    cores = asyncio.Semaphore(num_at_once)

    async def start_head() -> None:
        async with cores:
            await head.start(front_ends.open())

    async def place(worker: WorkerActors) -> None:
        async with cores:
            await worker.place(workers, environment, head.spec.config.timeouts.start_s)

    async def place_all() -> None:
        """A pool that any node suits must not take the room of one that only some do."""
        for _, alike in groupby(workers, key=lambda worker: (worker.request.custom, worker.request.group_size)):
            await asyncio.gather(*map(place, alike))

    await asyncio.gather(start_head(), place_all())


def _best_common_vector_path(nodes: Sequence[NodeInfo]) -> str | None:
    """Blocks are interchangeable only between equal kernels, so all workers use a path that every node has."""
    for path in nodes[0].vector_paths:
        if all(path in node.vector_paths for node in nodes):
            return path
    return None


def _announce(config: Config, device: str, infos: Sequence[RunnerInfo], nodes: Sequence[NodeInfo]) -> None:
    for notice in dict.fromkeys(notice for info in infos for notice in info.notices):
        log.warning(notice)

    num_cores_of = {node.node: node.num_cores for node in nodes}
    for node, num_ranks in Counter(node.node for node in nodes).items():
        if device == "cpu" and num_ranks > num_cores_of[node]:
            log.warning("%d worker processes share %d cores, which will be slow", num_ranks, num_cores_of[node])

    num_prefill = num_prefill_workers(config.ratio, len(infos))
    if config.has_pools:
        num_prefill = config.count_range("prefill").least
    if num_prefill:
        log.info("workers: %d prefill and %d decode, on %s", num_prefill, len(infos) - num_prefill, infos[0].backend)
    else:
        log.info("workers: %d colocated, on %s", len(infos), infos[0].backend)
