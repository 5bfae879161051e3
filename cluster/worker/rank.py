"""Puts one rank of a worker together: its shard of the model, its pool, links and tiers. It knows nothing of Ray.

Ranks wait for each other within `timeouts.step_s`, except while they load, which may take any time. Whoever starts them
must therefore watch for one that is frozen (`cluster/launch/watchdog.py`), and end them all if one fails.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import msgspec
import torch

from ...decode.speculation.proposers import load_proposer
from ...decode.speculation.runner import SpeculativeRunner
from ...engine.backends.cuda.weight_memory import SharedWeights
from ...engine.config import Config, PoolName
from ...engine.cores import Cores, OwnCores, StageCores
from ...engine.errors import StartError
from ...engine.kv.overflow import TierBlocks, plan_overflow
from ...engine.model.adapters.weights import read_adapter
from ...engine.model.spec import Checkpoint
from ...engine.model.weights import WeightReader, fetch_weights
from ...engine.placement import Placement
from ...engine.runtime.agreement import from_leader, least_of_ranks
from ...engine.runtime.load import load_runner, settle_gpu_memory
from ...engine.runtime.probe import probe
from ...engine.runtime.runner import ModelRunner
from ...engine.sampling.grammar import Grammars
from ...engine.scheduling.cost import CostFit
from ...engine.step import OverflowPlan, Runner, RunnerInfo, WorkerId
from ...transfer.io.connection import Address
from ...transfer.links.memory import PoolMemory
from ...transfer.links.nccl import check_nccl
from ...transfer.links.rank_links import RankLinks
from ...transfer.tiers.folders import claim_number
from ...transfer.tiers.overflow import open_overflow, reserve_disk
from ...transfer.tiers.rank_tiers import RankTiers, open_stores
from .adapters import RankAdapters
from .driver import WorkerDriver
from .follower import FollowerRank
from .leader import Leader
from .meeting import Meeting, RankLocation
from .rank_messages import RankHello
from .worker import Worker


class LeaderRank:
    """Rank 0, which may be the only one. It runs the worker and talks to the router."""

    def __init__(
        self,
        info: RunnerInfo,
        runner: Runner,
        leader: Leader,
        grammars: Grammars,
        max_positions: int,
        claims: ExitStack,
        cores: Cores,
    ) -> None:
        """`runner` is `leader`, perhaps with speculation around it. `claims` are given up once the rank has served."""
        self.info = info
        self._runner = runner
        self._leader = leader
        self._grammars = grammars
        self._max_positions = max_positions
        self._claims = claims
        self._cores = cores
        self._driver: WorkerDriver | None = None  # while serving

    def serve(self, worker_id: WorkerId, key_root: bytes, router: Address, pool_name: PoolName | None = None) -> None:
        """Work until `stop`, or until a follower is lost. The followers must be following, as this runs steps."""
        with self._claims, closing(self._leader):
            fit = CostFit(probe(self._runner, self._max_positions, self._cores), self.info.chosen_share)
            worker = Worker(
                worker_id,
                self._runner.info,
                key_root,
                fit,
                self._leader.contents,
                takes_turns=self._leader.endpoint.takes_turns,
                pool_name=pool_name,
            )
            self._driver = WorkerDriver(
                worker,
                self._runner,
                links=self._leader,
                tiers=self._leader,
                adapters=self._leader,
                grammars=self._grammars,
                cores=self._cores,
            )
            self._leader.listen(on_loss=self.stop)
            self._driver.run(router)

    def stop(self) -> None:
        if self._driver is not None:
            self._driver.stop()


def download(checkpoint: Checkpoint, device: str, needs_nccl: bool) -> None:
    """Fetch the weights to this node, having first checked what could make that a waste."""
    if device == "cuda" and not torch.cuda.is_available():
        raise StartError(f"torch {torch.__version__} cannot use this node's GPU: fix that, or set `device: cpu`")
    if needs_nccl:
        check_nccl()
    fetch_weights(checkpoint)


def load_rank(
    checkpoint: Checkpoint,
    config: Config,
    placement: Placement,
    location: RankLocation,
    rendezvous: Address | None,
    shared_weights: SharedWeights | None = None,
) -> LeaderRank | FollowerRank:
    """A rank that is ready to run. A worker's ranks must all call this at once, with `rendezvous` if they are several.

    On a GPU, run the rank on the thread that loaded it. Raises StartError.
    """
    is_leader = location.rank == 0
    claims = ExitStack()
    meeting = None
    if rendezvous is not None:
        meeting = claims.enter_context(closing(Meeting(rendezvous, location, config, placement.device)))
        placement = replace(placement, group=meeting.group, relay=meeting.relay)

    disk_number = _claim_disk_number(config, placement, is_leader, claims)
    proposer = None
    if is_leader and placement.relay is None:  # the draft model goes first, as a GPU's pool takes what memory is left
        proposer = load_proposer(checkpoint, config, placement)
    memory = PoolMemory(placement.device)
    runner = load_runner(checkpoint, config, placement, memory.allocate, WeightReader, shared_weights)
    if plan := _plan_overflow(config, runner, placement):
        runner.attach_overflow(open_overflow(config.kv, plan, runner.pool.shape[1], disk_number, location.rank))
    if placement.device == "cuda":
        settle_gpu_memory(checkpoint, runner, config, placement, shared_weights)
    pool, overflow = runner.pool, runner.overflow
    fingerprint = runner.info.fingerprint
    tiers = RankTiers(open_stores(config, pool, fingerprint, disk_number, location.rank, memory.copier, overflow))
    if overflow is not None:
        reserve_disk(overflow)
    takes_turns = memory.device == "cuda" and placement.group is not None
    transfer_s = config.timeouts.transfer_s
    links = RankLinks(
        memory, pool, location.node, location.host, transfer_s, takes_turns, runner.info.block_slice, overflow
    )
    group_size = config.tensor_parallel
    read = partial(read_adapter, table=checkpoint.spec.tensors, rank=location.rank % group_size, num_ranks=group_size)
    adapters = RankAdapters(read, runner.set_adapters)

    if meeting is not None and not is_leader:
        connection = meeting.with_leader(placement, RankHello(links.endpoint, tiers.contents))
        return FollowerRank(runner, links, tiers, adapters, connection, claims)
    followers = [] if meeting is None else meeting.with_followers(placement)

    leader = Leader(runner, links, tiers, adapters, followers)
    cores = _cores(placement)
    worker_runner: Runner = leader
    if proposer is not None:
        worker_runner = SpeculativeRunner(leader, proposer, config.speculation.tokens, cores)
    max_positions = checkpoint.spec.max_positions
    notices = (*runner.info.notices, *_size_notices(config, runner.info, runner.pool.nbytes, max_positions))
    info = msgspec.structs.replace(runner.info, notices=notices)
    runner.grammars.load()
    return LeaderRank(info, worker_runner, leader, runner.grammars, max_positions, claims, cores)


def _claim_disk_number(config: Config, placement: Placement, is_leader: bool, claims: ExitStack) -> int:
    """The worker's folder in the disk tier. The leader claims it for all ranks, whose files must shard one cache."""
    if not config.kv.disk_path:
        return 0
    number = None
    if is_leader:
        number, lock = claim_number(config.kv.disk_path)
        claims.enter_context(lock)
    return from_leader(number, placement)


def _cores(placement: Placement) -> Cores:
    if placement.relay is not None:
        return StageCores(placement.relay)
    return placement.sharing.cores if placement.sharing else OwnCores()


def _plan_overflow(config: Config, runner: ModelRunner, placement: Placement) -> OverflowPlan | None:
    """The same on every rank, though the blocks of a worker's stages differ in size."""
    block_bytes = runner.pool.shape[1]
    tiers: TierBlocks = {
        "host": least_of_ranks(config.kv.host_memory // block_bytes, placement),
        "disk": least_of_ranks(config.kv.disk_size // block_bytes, placement),
    }
    return plan_overflow(runner.info, config.max_model_len, tiers)


def _size_notices(config: Config, info: RunnerInfo, pool_bytes: int, max_positions: int) -> Iterator[str]:
    if config.max_model_len is None and info.max_length is not None and info.max_length < max_positions:
        yield (
            f"max_model_len is {info.max_length:,}, as a KV pool holds no more, though the model takes "
            f"{max_positions:,} tokens: raise kv.memory for longer requests"
        )
    if info.overflow is not None:
        place = "host memory" if info.overflow.tier == "host" else "disk"
        num_in_pool = info.overflow.first_index * info.block_size
        yield f"a context's first {num_in_pool:,} tokens lie in the pool, and the rest overflow to {place}"
    elif 0 < config.kv.host_memory <= pool_bytes:
        yield (
            "kv.host_memory adds little: it mirrors the pool's recent blocks, and is no larger than the pool's "
            f"{pool_bytes / 2**20:,.0f} MiB"
        )
