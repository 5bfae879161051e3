"""What one rank has in common with its neighbours, the cluster's other ranks on its host: the cores and the weights.

Each is a file that all of them hold. native/cores.h says how the cores are divided.
"""

from io import FileIO

from . import _native
from .weight_memory import SharedWeights


class Sharing:
    def __init__(self, leases: FileIO, weights: FileIO, num_cores: int) -> None:
        """The first rank to have the files finds them empty. `weights` is shared only by ranks of the same number."""
        self.num_cores = num_cores
        self.weights = SharedWeights(weights)
        self.cores = _native.share_cores(leases.fileno(), num_cores)

    def core_time_s(self) -> float:
        """A `StepClock`: a step takes as long by it as it would have on all of the cores."""
        return _native.core_time(self.cores)
