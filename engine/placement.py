"""Where one rank of a worker runs, and how it reaches the worker's other ranks. Importing this does not load torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from .backends.cpu.sharing import Sharing


class RankGroup(Protocol):
    """The ranks of one tensor-parallel worker. All of them make the same calls in the same order."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_reduce(self, tensor: "Tensor") -> None:
        """Replace a contiguous tensor with its sum over the ranks."""

    def all_gather(self, tensor: "Tensor") -> "Tensor":
        """Every rank's tensor, joined along the last dimension in rank order."""


@dataclass(frozen=True)
class Placement:
    device: Literal["cpu", "cuda"]
    num_threads: int  # its part of the node's cores, for a backend that cannot share them
    memory_share: float  # this rank's share of its device, for `kv.memory: auto`
    vector_path: str | None  # of the native CPU kernels; None is the reference backend
    group: RankGroup | None = None
    sharing: "Sharing | None" = None  # with its neighbours, under `cores: shared`
