"""An adapter's weights as the decoder takes them: for each projection W that it changes, the factors of W + b @ a."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from .tensors import Module


class Factors(NamedTuple):
    """One rank's share, on the CPU. The adapter's scale is part of `b`."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]


AdapterWeights = Mapping[Module, Factors]
