"""One worker's Ray actors, a rank each, in a placement group of their own so that the worker can come and go alone.

    place --> (join_neighbours) --> load --> serve --> stop

Workers spread: each goes to the node that has the fewest, and the stages of one go to different nodes. From
`place` until the worker joins a router, a frozen rank makes the current step raise StartError.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ...engine.config import Config, Timeouts
from ...engine.errors import StartError
from ...engine.model.spec import Checkpoint
from ...engine.placement import Placement
from ...engine.step import RunnerInfo, WorkerId
from ...transfer.io.connection import Address
from .rank_actor import NodeInfo, RankActor
from .remote import ping_of, start_actor
from .resources import ResourceRequest
from .watchdog import Watchdog

_NODE_ANSWER_S = 2.0
_T = TypeVar("_T")


class WorkerActors:
    """The supervisor's handle on a worker. It exists before the actors do, since it can be stopped at any stage."""

    def __init__(self, worker_id: WorkerId, request: ResourceRequest, timeouts: Timeouts) -> None:
        self.id = worker_id
        self.request = request
        self.nodes: list[NodeInfo] = []  # of each rank, once placed
        self.has_joined = False  # any router
        self._shared_files: list[Address] = []  # where each rank offers them, once it has joined its neighbours
        self.num_absences = 0  # the router's views in a row that lacked this worker, while it was serving
        self._timeouts = timeouts
        self._node: str | None = None  # where the leader is, or is about to be
        self._group: PlacementGroup | None = None
        self._actors: list[Any] = []
        self._watchdog: Watchdog | None = None
        self._serving_since_s: float | None = None

    @property
    def serving(self) -> bool:
        return self._serving_since_s is not None

    @property
    def served_s(self) -> float:
        return 0.0 if self._serving_since_s is None else time.monotonic() - self._serving_since_s

    async def place(
        self, workers: Collection["WorkerActors"], environment: Mapping[str, str], timeout_s: float | None
    ) -> None:
        """Start the actors, having waited up to `timeout_s` for room. `workers` are all of the cluster's."""
        bundles = [self.request.bundle] * self.request.num_stages
        if len(bundles) > 1:
            self._group = placement_group(bundles, "SPREAD")
        else:
            await self._choose_node(workers)
            # The choice is soft: if that node has no room after all, Ray takes any that has, now or later.
            self._group = placement_group(bundles, "STRICT_PACK", _soft_target_node_id=self._node)
        try:
            await asyncio.wait_for(asyncio.wrap_future(self._group.ready().future()), timeout_s)
        except TimeoutError:
            raise StartError(f"Ray found no node with {self.request.bundle} free in {timeout_s:g} s") from None

        self._actors = [self._start_rank(self._group, rank) for rank in range(self.request.num_ranks)]
        pings = {f"rank {rank} of worker {self.id}": ping_of(actor) for rank, actor in enumerate(self._actors)}
        self._watchdog = Watchdog(pings, self._timeouts)

        self.nodes = await self._all(actor.open.remote(environment) for actor in self._actors)
        self._node = self.nodes[0].node

    def _start_rank(self, group: PlacementGroup, rank: int) -> Any:
        stage = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=rank // self.request.group_size)
        return start_actor(
            RankActor, rank, num_cpus=self.request.cpus, num_gpus=self.request.gpus, scheduling_strategy=stage
        )

    async def join_neighbours(self, workers: Collection["WorkerActors"]) -> None:
        """Share cores and weights with the others on the node. Two that did this at once might miss each other."""
        offers = [other._shared_files for other in workers if other._node == self._node and other._shared_files]
        on_gpu = self.request.shares_gpu
        self._shared_files = await self._all(
            actor.join_neighbours.remote([offer[rank] for offer in offers], self._timeouts.silence_s, on_gpu)
            for rank, actor in enumerate(self._actors)
        )

    async def load(self, checkpoint: Checkpoint, config: Config, placements: Sequence[Placement]) -> RunnerInfo:
        """Each rank has one of `placements`."""
        device, needs_nccl = self.request.device, self.request.needs_nccl
        await self._all(actor.download.remote(checkpoint, device, needs_nccl) for actor in self._actors)
        rendezvous = None
        if len(self._actors) > 1:
            rendezvous = await self._guard(self._actors[0].open_rendezvous.remote(len(self._actors)))
        infos: list[RunnerInfo] = await self._all(
            actor.load.remote(checkpoint, config, placement, rendezvous)
            for actor, placement in zip(self._actors, placements, strict=True)
        )
        return infos[0]

    async def serve(self, key_root: bytes, router: Address) -> None:
        """Returns or raises when the first of the ranks does."""
        self._serving_since_s = time.monotonic()
        arguments = (self.id, key_root, router, self.request.pool_name)
        calls = [asyncio.ensure_future(actor.serve.remote(*arguments)) for actor in self._actors]
        try:
            await self._guard(next(asyncio.as_completed(calls)))
        finally:
            for call in calls:
                call.cancel()

    def note_view(self, is_joined: bool) -> None:
        """Take in one view of the router's. Once the worker has joined, the router watches its health."""
        if is_joined:
            self.has_joined = True
            self.num_absences = 0
            self._stop_watching()
        elif self.serving:
            self.num_absences += 1

    def stop(self) -> None:
        self._stop_watching()
        for actor in self._actors:
            ray.kill(actor)
        if self._group is not None:
            remove_placement_group(self._group)

    def _stop_watching(self) -> None:
        if self._watchdog is not None:
            self._watchdog.stop()

    async def _all(self, calls: Iterable[Awaitable[_T]]) -> list[_T]:
        return await self._guard(asyncio.gather(*calls))

    async def _guard(self, call: Awaitable[_T]) -> _T:
        assert self._watchdog is not None
        return await self._watchdog.guard(call)

    async def _choose_node(self, workers: Collection["WorkerActors"]) -> None:
        """Left to itself, Ray fills the largest node first, and takes a minute to give up on one that is cut off."""
        untried = [node for node in ray.nodes() if node["Alive"]]
        while True:
            # Others choose while this worker waits for an answer, so the count is taken afresh, and the choice noted.
            num_workers_on = Counter(worker._node for worker in workers if worker is not self)
            with_room = [
                node for node in untried if self.request.room(node["Resources"]) > num_workers_on[node["NodeID"]]
            ]
            if not with_room:
                self._node = None
                return
            emptiest = min(with_room, key=lambda node: (num_workers_on[node["NodeID"]], node["NodeManagerAddress"]))
            self._node = emptiest["NodeID"]
            if await _answers(emptiest):
                return
            untried.remove(emptiest)


async def _answers(node: Mapping[str, Any]) -> bool:
    try:
        async with asyncio.timeout(_NODE_ANSWER_S):
            _, writer = await asyncio.open_connection(node["NodeManagerAddress"], node["NodeManagerPort"])
    except OSError:  # a timeout is one too
        return False
    writer.close()
    return True
