"""A forward pass as the native kernels replay it: packed ops, and float32 buffers that all layers share."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...model.spec import RopeSpec
from ...step import Layers
from ..base import Norm


@dataclass(frozen=True)
class Activation:
    """Where a recorded op leaves its result."""

    buffer: Tensor  # [capacity, width]
    only_outputs: bool = False  # it has a row for each of the batch's outputs, not for each token
    norm: Norm | None = None  # the op that reads it is to normalize it first


@dataclass
class _Segment:
    """Ops that run without a return to Python. Only a sum over ranks ends one."""

    only_outputs: bool  # true of the activations that it starts with
    ops: bytearray = field(default_factory=bytearray)
    to_reduce: Activation | None = None


class Recording:
    """The ops of one forward pass, and the buffers that they work in."""

    def __init__(self, capacity: int, layers: Layers | None = None) -> None:
        self.capacity = capacity  # the most tokens that a replay can take
        self.layers = layers  # as `Batch.layers`
        self.segments = [_Segment(only_outputs=False)]
        self.ropes: set[RopeSpec] = set()  # those whose angles an op already computes
        self._buffers: dict[tuple[str, int, int], Tensor] = {}

    def add(self, op: bytes) -> None:
        self.segments[-1].ops += op

    def add_all_reduce(self, activation: Activation) -> None:
        self.segments[-1].to_reduce = activation
        self.segments.append(_Segment(activation.only_outputs))

    def activation(self, name: str, width: int, only_outputs: bool = False, rows_per_token: int = 1) -> Activation:
        """Activations of one name and shape share a buffer."""
        key = (name, width, rows_per_token)
        if key not in self._buffers:
            self._buffers[key] = torch.empty(self.capacity * rows_per_token, width)
        return Activation(self._buffers[key], only_outputs)

    def unshared_activation(self, width: int) -> Activation:
        return self.activation(f"unshared {len(self._buffers)}", width)
