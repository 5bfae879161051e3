"""The Ray actor that one rank runs in: a shell around `cluster/worker/rank.py`.

    open --> (join_neighbours) --> download --> (open_rendezvous, on rank 0 of several) --> load --> serve

Libraries read their environment on import, so nothing heavy is imported until `open` has set the user's. That is why
each method imports what it needs.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import ray

from ...engine import host
from ...engine.config import Config, PoolName
from ...engine.model.spec import Checkpoint
from ...engine.placement import Placement
from ...engine.step import RunnerInfo, WorkerId
from ...transfer.io.connection import Address
from .heap import gc_frozen, release_free_memory

if TYPE_CHECKING:
    from ..worker.follower import FollowerRank
    from ..worker.neighbours import SharedFiles
    from ..worker.rank import LeaderRank


@dataclass(frozen=True)
class NodeInfo:
    """What a rank found on its node."""

    node: str  # Ray's id of the host
    num_cores: int
    vector_paths: list[str]


class RankActor:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._node: str = ray.get_runtime_context().get_node_id()
        self._host: str = ray.util.get_node_ip_address()
        self._shared: SharedFiles | None = None
        self._loaded: LeaderRank | FollowerRank | None = None  # it cannot be returned, so it waits here for `serve`

    def ping(self) -> None:
        """Answered even while another method runs."""

    def open(self, environment: Mapping[str, str]) -> NodeInfo:
        os.environ.update(environment)
        with gc_frozen():
            from ...engine.runtime.load import vector_paths
            from ..worker import rank  # noqa: F401, so that all of the long-lived modules are frozen

        return NodeInfo(self._node, host.num_cores(), vector_paths())

    def join_neighbours(self, neighbours: Sequence[Address], timeout_s: float, on_gpu: bool) -> Address:
        """Returns where later neighbours can join this one."""
        from ..worker.neighbours import SharedFiles

        self._shared = SharedFiles(neighbours, self._host, timeout_s, on_gpu)
        return self._shared.address

    def download(self, checkpoint: Checkpoint, device: str, needs_nccl: bool) -> None:
        from ..worker.rank import download

        download(checkpoint, device, needs_nccl)

    def open_rendezvous(self, num_ranks: int) -> Address:
        from ...transfer.links.group import open_rendezvous

        return open_rendezvous(self._host, num_ranks)

    def load(
        self, checkpoint: Checkpoint, config: Config, placement: Placement, rendezvous: Address | None
    ) -> RunnerInfo:
        from ..worker.meeting import RankLocation
        from ..worker.rank import load_rank

        shared_weights = None
        if self._shared is not None and placement.device == "cuda":
            shared_weights = self._shared.open_on_gpu()
        elif self._shared is not None:
            num_cores = max(1, host.num_cores() // config.tensor_parallel)
            placement = replace(placement, sharing=self._shared.open(num_cores))
        location = RankLocation(self._rank, self._node, self._host)
        self._loaded = load_rank(checkpoint, config, placement, location, rendezvous, shared_weights)
        release_free_memory()
        return self._loaded.info

    def serve(self, worker_id: WorkerId, key_root: bytes, router: Address, pool_name: PoolName | None) -> None:
        """Returns only if another rank of this worker is lost."""
        from ..worker.follower import FollowerRank

        assert self._loaded is not None
        if isinstance(self._loaded, FollowerRank):
            self._loaded.follow()
        else:
            self._loaded.serve(worker_id, key_root, router, pool_name)
