"""What a config asks of Ray's nodes, and whether they have it. Plain arithmetic over what Ray reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ...engine.config import Config

Node = Mapping[str, float]  # its free resources, by Ray's names
_NOMINAL_SHARE = 0.01  # of a resource that workers share rather than reserve
_DEFAULT_CPU_WORKERS = 2  # one for each role


@dataclass(frozen=True)
class ResourceRequest:
    device: Literal["cpu", "cuda"]
    num_workers: int  # at the start
    most_workers: int
    num_ranks: int  # in each worker, all on one node
    cpus: float  # for each rank
    gpus: float

    @classmethod
    def of(cls, config: Config, nodes: Sequence[Node], embedded: bool) -> "ResourceRequest":
        """Resolve `device: auto` and `workers: auto` against the nodes that are there now."""
        num_gpus = int(sum(node.get("GPU", 0) for node in nodes))
        cpus = _NOMINAL_SHARE if embedded else 1.0  # on one's own machine, workers may outnumber cores
        num_ranks = config.tensor_parallel
        on_cpu = config.device == "cpu" or (config.device == "auto" and not num_gpus)

        if on_cpu:
            gpus = 0.0
            default_workers = _DEFAULT_CPU_WORKERS
        elif embedded and num_gpus <= 1 and num_ranks == 1:  # an existing Ray may have more GPUs on the way
            gpus = _NOMINAL_SHARE
            default_workers = 1  # a second would hold the weights again, and only take turns with the first
        else:
            gpus = 1.0
            default_workers = max(1, num_gpus // num_ranks)
        return cls(
            device="cpu" if on_cpu else "cuda",
            num_workers=config.written_workers or default_workers,
            most_workers=config.most_workers or default_workers,
            num_ranks=num_ranks,
            cpus=cpus,
            gpus=gpus,
        )

    @property
    def shares_gpu(self) -> bool:
        return 0 < self.gpus < 1

    @property
    def most_gpus(self) -> int:
        return int(self.gpus * self.num_ranks * self.most_workers)

    @property
    def needs_nccl(self) -> bool:
        return self.gpus == 1 and self.most_workers * self.num_ranks > 1

    @property
    def bundle(self) -> dict[str, float]:
        """One worker's reservation."""
        bundle = {"CPU": self.cpus * self.num_ranks}
        if self.gpus:
            bundle["GPU"] = self.gpus * self.num_ranks
        return bundle

    def memory_share(self, num_ranks_on_node: int) -> float:
        """The part of its device's memory that one rank may use."""
        if self.device == "cpu":
            return 1 / num_ranks_on_node
        if self.shares_gpu:
            return 1 / max(num_ranks_on_node, self.most_workers)  # leave room for the workers to come
        return 1.0

    def room(self, node: Node) -> int:
        """How many workers fit on the node."""
        # The small term keeps a sum of fractional shares from being rounded down.
        return min(int(node.get(name, 0) / need + 1e-6) for name, need in self.bundle.items())

    def shortfall(self, nodes: Sequence[Node]) -> str | None:
        """What is missing, in words, or None if all of the workers fit."""
        num_fitting = sum(map(self.room, nodes))
        if num_fitting >= self.num_workers:
            return None
        for name, need in reversed(self.bundle.items()):  # GPUs first
            available = sum(node.get(name, 0) for node in nodes)
            needed = need * self.num_workers
            if available < needed:
                return f"{name}s: {max(1, needed):g} needed for {self.num_workers} workers, {available:g} available"
        return (
            f"nodes: {self.num_workers} workers each need {self.bundle} on a single node, "
            f"and there is room for {num_fitting}"
        )
