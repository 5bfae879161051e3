"""What a worker has in common with its neighbours, the cluster's other workers on its host: cores and weights.

Each is a file that all of them hold. Under tensor parallelism, a rank shares with the neighbours' ranks of its number.
"""

from io import FileIO

from . import _native
from .weight_memory import SharedWeights


class SharedCores:
    """`Cores` that are divided as native/cores.h says."""

    def __init__(self, leases: FileIO, count: int) -> None:
        self.count = count
        self.native = _native.share_cores(leases.fileno(), count)

    def clock_s(self) -> float:
        return _native.core_time(self.native)

    def part(self) -> float:
        return _native.core_part(self.native)

    def hold(self, duration_ms: float) -> None:
        _native.hold_cores(self.native, duration_ms / 1000)


class Sharing:
    def __init__(self, leases: FileIO, weights: FileIO, num_cores: int) -> None:
        """The first worker to have the files finds them empty."""
        self.cores = SharedCores(leases, num_cores)
        self.weights = SharedWeights(weights)
