"""Where one rank of a worker runs, and how it reaches the worker's other ranks. Importing this does not load torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from .backends.cpu.sharing import Sharing


class RankGroup(Protocol):
    """The tensor-parallel ranks of one stage. All of them make the same calls in the same order."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_reduce(self, tensor: "Tensor") -> None:
        """Replace a contiguous tensor with its sum over the ranks."""

    def all_gather(self, tensor: "Tensor") -> "Tensor":
        """Every rank's tensor, joined along the last dimension in rank order."""


class Relay(Protocol):
    """Joins a rank to its like in the stages before and after its own. All stages make the same calls in one order."""

    @property
    def stage(self) -> int: ...

    @property
    def num_stages(self) -> int: ...

    @property
    def waited_s(self) -> float:
        """For residuals, in all."""

    def receive(self, residuals: "Tensor") -> None:
        """Fill [tokens, width] with what the stage before has sent."""

    def send(self, residuals: "Tensor") -> None:
        """It does not wait for the next stage, and the tensor may then be overwritten."""

    def least(self, value: int) -> int:
        """The least of every stage's value."""


@dataclass(frozen=True)
class Placement:
    device: Literal["cpu", "cuda"]
    num_threads: int  # its part of the node's cores, for a backend that cannot share them
    memory_share: float  # this rank's share of its device, for `kv.memory: auto`
    vector_path: str | None  # of the native CPU kernels; None is the reference backend
    group: RankGroup | None = None
    sharing: "Sharing | None" = None  # with its neighbours, under `cores: shared`
    relay: Relay | None = None  # under `pipeline_parallel`
