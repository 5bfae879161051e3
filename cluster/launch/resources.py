"""What a config asks of Ray's nodes, and whether they have it. Plain arithmetic over what Ray reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ...engine.config import Config, PoolName

Node = Mapping[str, float]  # its free resources, by Ray's names
_NOMINAL_SHARE = 0.01  # of a resource that workers share rather than reserve
_ACCELERATOR = "accelerator_type:"  # and Ray's name for the card. A node has 1 of it, however many cards it has
_DEFAULT_CPU_WORKERS = 2  # one for each role


@dataclass(frozen=True)
class ResourceRequest:
    """Of one pool."""

    device: Literal["cpu", "cuda"]
    num_workers: int  # at the start
    most_workers: int
    num_stages: int  # in each worker
    group_size: int  # the ranks in each stage, all on one node
    cpus: float  # for each rank
    gpus: float
    num_cluster_ranks: int  # the most that all pools together can have
    pool_name: PoolName | None = None
    custom: Mapping[str, float] = field(default_factory=dict)  # for each stage

    @classmethod
    def of(
        cls, config: Config, nodes: Sequence[Node], embedded: bool, pool_name: PoolName | None = None
    ) -> "ResourceRequest":
        """Resolve `device: auto` and `workers: auto` against the nodes that are there now."""
        num_gpus = int(sum(node.get("GPU", 0) for node in nodes))
        cpus = _NOMINAL_SHARE if embedded else 1.0  # on one's own machine, workers may outnumber cores
        own = config.of_pool(pool_name)
        num_ranks_in = {name: config.of_pool(name).num_ranks for name in config.pool_names}
        names_a_card = any(config.pool(name).accelerator for name in config.pool_names)
        on_cpu = config.device == "cpu" or (config.device == "auto" and not num_gpus and not names_a_card)

        if on_cpu:
            gpus = 0.0
            default_workers = _DEFAULT_CPU_WORKERS if own.pipeline_parallel == 1 else 1
        elif embedded and num_gpus <= 1 and max(num_ranks_in.values()) == 1:  # an existing Ray may have more on the way
            gpus = _NOMINAL_SHARE
            default_workers = 1  # a second would hold the weights again, and only take turns with the first
        else:
            gpus = 1.0
            default_workers = max(1, num_gpus // own.num_ranks)
        if config.written_workers is None:
            config = config.model_copy(update={"workers": default_workers})

        pool = config.pool(pool_name)
        accelerator = {_ACCELERATOR + pool.accelerator: _NOMINAL_SHARE} if pool.accelerator else {}
        return cls(
            device="cpu" if on_cpu else "cuda",
            num_workers=config.count_range(pool_name).least,
            most_workers=config.count_range(pool_name).most,
            num_stages=own.pipeline_parallel,
            group_size=own.tensor_parallel,
            cpus=cpus,
            gpus=gpus,
            num_cluster_ranks=sum(config.count_range(name).most * count for name, count in num_ranks_in.items()),
            pool_name=pool_name,
            custom=pool.resources | accelerator,
        )

    @property
    def num_ranks(self) -> int:
        return self.num_stages * self.group_size

    @property
    def shares_gpu(self) -> bool:
        return 0 < self.gpus < 1

    @property
    def most_gpus(self) -> int:
        return int(self.gpus * self.num_ranks * self.most_workers)

    @property
    def needs_nccl(self) -> bool:
        return self.gpus == 1 and self.num_cluster_ranks > self.num_stages  # stages are joined by TCP

    @property
    def bundle(self) -> dict[str, float]:
        """One stage's reservation."""
        bundle = {"CPU": self.cpus * self.group_size}
        if self.gpus:
            bundle["GPU"] = self.gpus * self.group_size
        return bundle | dict(self.custom)

    def memory_share(self, num_ranks_on_node: int) -> float:
        """The part of its device's memory that one rank may use."""
        if self.device == "cpu":
            return 1 / num_ranks_on_node
        if self.shares_gpu:
            return 1 / max(num_ranks_on_node, self.num_cluster_ranks)  # leave room for the workers to come
        return 1.0

    def room(self, node: Node) -> int:
        """How many stages fit on the node."""
        # The small term keeps a sum of fractional shares from being rounded down.
        return min(int(node.get(name, 0) / need + 1e-6) for name, need in self.bundle.items())

    def shortfall(self, nodes: Sequence[Node]) -> str | None:
        """What is missing, in words, or None if all of the workers fit."""
        num_needed = self.num_workers * self.num_stages
        num_fitting = sum(map(self.room, nodes))
        if num_fitting >= num_needed:
            return None
        workers = f"{self.num_workers} {self.pool_name} workers" if self.pool_name else f"{self.num_workers} workers"
        for name, need in reversed(self.bundle.items()):  # the scarcest kinds first
            available = sum(node.get(name, 0) for node in nodes)
            if name.startswith(_ACCELERATOR) and not available:
                return f"nodes with {name.removeprefix(_ACCELERATOR)} for {workers}: {_cards_in_words(nodes)}"
            if available < need * num_needed:
                kind = f"of {name}" if name in self.custom else f"{name}s"
                return f"{kind}: {max(1, need * num_needed):g} needed for {workers}, {available:g} available"
        if self.num_stages > 1:
            workers = f"the {num_needed} stages of {workers}"
        return f"nodes: {workers} each need {self.bundle} on a single node, and there is room for {num_fitting}"

    def taken_from(self, nodes: Sequence[Node]) -> list[Node]:
        """What the nodes have left beside these workers."""
        num_unplaced = self.num_workers * self.num_stages
        left: list[Node] = []
        for node in nodes:
            num_here = min(self.room(node), num_unplaced)
            num_unplaced -= num_here
            left.append({name: free - num_here * self.bundle.get(name, 0) for name, free in node.items()})
        return left


def requests_of(config: Config, nodes: Sequence[Node], embedded: bool) -> list[ResourceRequest]:
    """One for each pool, in the order in which they are to be placed: that which fewer nodes suit comes first."""
    requests = [ResourceRequest.of(config, nodes, embedded, name) for name in config.pool_names]
    return sorted(requests, key=lambda request: (len(request.custom), request.group_size), reverse=True)


def shortfall_of(requests: Sequence[ResourceRequest], nodes: Sequence[Node]) -> str | None:
    for request in requests:
        if shortfall := request.shortfall(nodes):
            return shortfall
        nodes = request.taken_from(nodes)
    return None


def _cards_in_words(nodes: Sequence[Node]) -> str:
    cards = {name.removeprefix(_ACCELERATOR) for node in nodes for name in node if name.startswith(_ACCELERATOR)}
    return f"Ray's nodes have {', '.join(sorted(cards)) or 'no card that it knows'}"
