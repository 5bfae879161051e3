"""Keeps a started cluster's head and workers alive. Its process owns every actor, so nothing outlives it.

The router decides which workers are out and how many there should be, and this loop makes it so.
"""

import asyncio
import hashlib
import logging
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from ray.exceptions import RayError, RayTaskError

from ...engine.config import PoolName
from ...engine.errors import StartError
from ...engine.placement import Placement
from ...engine.step import RunnerInfo, WorkerId
from ..router.driver import ClusterView
from .actors import WorkerActors
from .head_handle import HEAD_SILENCE_S, VIEW_S, HeadHandle, HeadSpec
from .rank_actor import NodeInfo
from .remote import cause_of
from .resources import ResourceRequest

log = logging.getLogger("kvbaton")

_STABLE_S = 30.0  # a process that ends sooner after starting counts as part of a crash loop
_NUM_FREE_FAILURES = 2
_MAX_BACKOFF_S = 30.0
_NUM_PROBE_STEPS = 10  # that a worker times before it first dials the router


Fingerprints = Mapping[PoolName | None, bytes]


class Backoff:
    """The wait before a process is started again. Two quick failures in a row cost nothing; then each doubles it."""

    def __init__(self) -> None:
        self.delay_s = 0.0
        self._num_failures = 0

    def ended(self, lived_s: float) -> None:
        if lived_s >= _STABLE_S:
            self._num_failures = 0
            self.delay_s = 0.0
            return
        self._num_failures += 1
        if self._num_failures > _NUM_FREE_FAILURES:
            self.delay_s = min(max(1.0, 2 * self.delay_s), _MAX_BACKOFF_S)


@dataclass(frozen=True)
class WorkerSpec:
    """What the first workers and all of their successors start from."""

    requests: Mapping[PoolName | None, ResourceRequest]
    environment: Mapping[str, str]
    vector_path: str | None
    embedded: bool  # whether Ray is, and so has only this node
    _joining: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def load(self, worker: WorkerActors, head: HeadSpec, workers: Collection[WorkerActors]) -> RunnerInfo:
        """Load a placed worker with its share of its nodes. `workers` are all of the cluster's."""
        assert head.checkpoint is not None
        request = worker.request
        if head.config.shares_cores and request.device == "cpu" and self.vector_path is not None:
            async with self._joining:
                await worker.join_neighbours(workers)
        placements = []
        for node in worker.nodes:
            num_ranks_here = self._num_ranks_on(node, workers)
            num_threads = max(1, node.num_cores // num_ranks_here)
            memory_share = request.memory_share(num_ranks_here)
            placements.append(Placement(request.device, num_threads, memory_share, self.vector_path))
        config = head.config.of_pool(request.pool_name)
        if request.shares_gpu and placements[0].memory_share < 1:
            async with self._joining:  # one at a time: a GPU's weights are on offer only once they are loaded
                await worker.join_neighbours(workers)
                return await worker.load(head.checkpoint, config, placements)
        return await worker.load(head.checkpoint, config, placements)

    def _num_ranks_on(self, node: NodeInfo, workers: Collection[WorkerActors]) -> int:
        if self.embedded:  # those that are still being placed have no other node to go to
            return sum(worker.request.num_ranks for worker in workers)
        return sum(each.node == node.node for worker in workers for each in worker.nodes)


class Supervisor:
    def __init__(
        self, head: HeadHandle, spec: WorkerSpec, workers: Sequence[WorkerActors], fingerprints: Fingerprints
    ) -> None:
        """Take over a running head and loaded workers, numbered from 0, and set the workers serving.

        Every block key is rooted in `fingerprints` for as long as the cluster lives, whichever head and workers it has.
        """
        self._head = head
        self._spec = spec
        self._fingerprints = fingerprints
        self._key_root = _key_root(fingerprints)
        # Each task lasts as long as its worker does.
        self._workers = {each: asyncio.create_task(each.serve(self._key_root, head.spec.router)) for each in workers}
        self._worker_ids = count(len(workers))
        self._retired: set[WorkerId] = set()  # a new router has to hear of them too
        self._worker_backoff = Backoff()

    @property
    def head(self) -> HeadHandle:
        return self._head

    async def wait_until_joined(self) -> None:
        """Wait until the first workers have joined, with any adapters. Raises RayError or StartError if they fail."""
        while True:
            view = await self._next_view()
            if len(view.joined) >= min(len(self._workers), sum(view.wanted.values())) and not view.starting:
                return
            if view.adapter_failure is not None:
                raise StartError(view.adapter_failure)
            for worker, task in self._workers.items():
                if task.done():
                    raise task.exception() or StartError(f"worker {worker.id} stopped as it was starting")
                if worker.id in view.removed:
                    raise StartError(f"the router gave up worker {worker.id} as the cluster was starting")
                if _is_overdue(worker, view):
                    raise StartError(f"worker {worker.id} did not reach the router at {self._head.spec.router.host}")

    async def keep_alive(self) -> None:
        """Runs until cancelled."""
        head_backoff = Backoff()
        head_started_s = time.monotonic()
        while True:
            try:
                if not self._head.running:
                    await self._head.restart()
                    head_started_s = time.monotonic()
                self._reconcile(await self._next_view())
            except (RayError, StartError) as error:
                log.warning("restarting the router: %s", cause_of(error))
                self._head.kill()
                head_backoff.ended(time.monotonic() - head_started_s)
                head_started_s = time.monotonic()
                await asyncio.sleep(head_backoff.delay_s)

    async def drain(self) -> None:
        await self._head.drain()

    async def _next_view(self) -> ClusterView:
        view = await self._head.view(frozenset(self._retired))
        for worker in self._workers:
            worker.note_view(worker.id in view.joined)
        return view

    def _reconcile(self, view: ClusterView) -> None:
        for pool_name, num_wanted in view.wanted.items():
            for worker in self._workers_in(pool_name):
                has_surplus = len(self._workers_in(pool_name)) > num_wanted
                is_unwanted = has_surplus and not worker.serving
                has_ended = self._workers[worker].done() or worker.id in view.removed
                if has_ended or is_unwanted or _is_overdue(worker, view):
                    self._retire(worker, failed=not has_surplus)
            request = self._spec.requests[pool_name]
            for _ in range(num_wanted - len(self._workers_in(pool_name))):
                worker = WorkerActors(WorkerId(next(self._worker_ids)), request, view.config.timeouts)
                self._workers[worker] = asyncio.create_task(self._run_new_worker(worker, self._worker_backoff.delay_s))

    def _workers_in(self, pool_name: PoolName | None) -> list[WorkerActors]:
        return [worker for worker in self._workers if worker.request.pool_name == pool_name]

    def _retire(self, worker: WorkerActors, failed: bool) -> None:
        task = self._workers.pop(worker)
        error = task.exception() if task.done() else None
        if isinstance(error, RayTaskError | StartError):  # the router reports a plain death
            self._head.warn(f"worker {worker.id} failed: {cause_of(error)}")
        task.cancel()
        worker.stop()
        self._retired.add(worker.id)
        if failed:
            self._worker_backoff.ended(worker.served_s)

    async def _run_new_worker(self, worker: WorkerActors, delay_s: float) -> None:
        if delay_s:
            self._head.warn(f"starting worker {worker.id} in {delay_s:g} s, after repeated failures")
        else:
            self._head.warn(f"starting worker {worker.id}")
        await asyncio.sleep(delay_s)
        await worker.place(self._workers, self._spec.environment, timeout_s=None)  # a node may be on its way
        info = await self._spec.load(worker, self._head.spec, self._workers)
        if info.fingerprint != self._fingerprints[worker.request.pool_name]:  # its blocks would be taken for others'
            raise StartError(
                f"its backend, or the weights now at {self._head.spec.config.model}, differ from those that the "
                "cluster started with: put them back, or restart the cluster"
            )
        await worker.serve(self._key_root, self._head.spec.router)


def _key_root(fingerprints: Fingerprints) -> bytes:
    """Alike pools have the root of a cluster without any, and so find its disk cache."""
    different = sorted(set(fingerprints.values()))
    return different[0] if len(different) == 1 else hashlib.sha256(b"".join(different)).digest()


def _is_overdue(worker: WorkerActors, view: ClusterView) -> bool:
    """Whether a worker that never reaches the router, or does not come back to a new one, is stuck or cut off."""
    num_steps = 1 if worker.has_joined else _NUM_PROBE_STEPS
    return worker.num_absences * VIEW_S > num_steps * view.config.timeouts.step_s + HEAD_SILENCE_S
