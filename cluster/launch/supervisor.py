"""Keeps a started cluster's head and workers alive. Its process owns every actor, so nothing outlives it.

The router decides which workers are out and how many there should be, and this loop makes it so.
"""

import asyncio
import logging
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from ray.exceptions import RayError, RayTaskError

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

    request: ResourceRequest
    environment: Mapping[str, str]
    vector_path: str | None
    embedded: bool  # whether Ray is, and so has only this node
    _joining: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def load(self, worker: WorkerActors, head: HeadSpec, workers: Collection[WorkerActors]) -> RunnerInfo:
        """Load a placed worker with its share of its node. `workers` are all of the cluster's."""
        assert head.checkpoint is not None and worker.node_info is not None
        if head.config.cores == "shared" and self.request.device == "cpu" and self.vector_path is not None:
            async with self._joining:
                await worker.join_neighbours(workers)
        num_ranks_here = self._num_workers_on(worker.node_info, workers) * self.request.num_ranks
        num_threads = max(1, worker.node_info.num_cores // num_ranks_here)
        memory_share = self.request.memory_share(num_ranks_here)
        placement = Placement(self.request.device, num_threads, memory_share, self.vector_path)
        return await worker.load(head.checkpoint, head.config, placement)

    def _num_workers_on(self, node: NodeInfo, workers: Collection[WorkerActors]) -> int:
        if self.embedded:  # those that are still being placed have no other node to go to
            return len(workers)
        return len([worker for worker in workers if worker.node_info and worker.node_info.node == node.node])


class Supervisor:
    def __init__(self, head: HeadHandle, spec: WorkerSpec, workers: Sequence[WorkerActors], key_root: bytes) -> None:
        """Take over a running head and loaded workers, numbered from 0, and set the workers serving.

        Every block key is rooted in `key_root` for as long as the cluster lives, whichever head and workers it has.
        """
        self._head = head
        self._spec = spec
        self._key_root = key_root
        # Each task lasts as long as its worker does.
        self._workers = {worker: asyncio.create_task(worker.serve(key_root, head.spec.router)) for worker in workers}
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
            if len(view.joined) >= min(len(self._workers), view.num_workers) and not view.starting:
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
        for worker, task in list(self._workers.items()):
            has_surplus = len(self._workers) > view.num_workers
            is_unwanted = has_surplus and not worker.serving
            if task.done() or worker.id in view.removed or is_unwanted or _is_overdue(worker, view):
                self._retire(worker, failed=not has_surplus)
        while len(self._workers) < view.num_workers:
            worker = WorkerActors(WorkerId(next(self._worker_ids)), self._spec.request, view.config.timeouts)
            self._workers[worker] = asyncio.create_task(self._run_new_worker(worker, self._worker_backoff.delay_s))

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
        if info.fingerprint != self._key_root:  # its blocks would be taken for those of the other workers
            raise StartError(
                f"its backend, or the weights now at {self._head.spec.config.model}, differ from those that the "
                "cluster started with: put them back, or restart the cluster"
            )
        await worker.serve(self._key_root, self._head.spec.router)


def _is_overdue(worker: WorkerActors, view: ClusterView) -> bool:
    """Whether a worker that never reaches the router, or does not come back to a new one, is stuck or cut off."""
    num_steps = 1 if worker.has_joined else _NUM_PROBE_STEPS
    return worker.num_absences * VIEW_S > num_steps * view.config.timeouts.step_s + HEAD_SILENCE_S
