"""Turns entries of the tensor table into a backend's norms and matrices."""

from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from ...backends.base import Backend, Matrix, Norm, Step, Value, Weight
from ..shard import Shard
from ..tensors import Tensors
from ..weights import WeightReader


@dataclass(frozen=True)
class Loader(Generic[Matrix, Value, Step]):
    """Loads the modules of one layer, or those outside the layers. A module has a bias if the table lists one."""

    tensors: Tensors
    shard: Shard
    reader: WeightReader
    backend: Backend[Matrix, Value, Step]

    def vector(self, key: str) -> Tensor:
        """In float32, whatever the model's dtype."""
        return self.backend.vector(self.reader.read(self.tensors[key], torch.float32))

    def norm(self, module: str, order: Tensor | None = None) -> Norm:
        model = self.shard.model
        weight = self._read(f"{module}.weight")
        if model.norm_offset:
            weight = weight.float() + model.norm_offset
        if order is not None:
            weight = weight[order]
        return Norm(self.backend.vector(weight), model.norm_eps)

    def weight(self, module: str) -> Weight:
        data = self._read(f"{module}.weight")
        if f"{module}.bias" not in self.tensors:
            return Weight(data)
        return Weight(data, self._read(f"{module}.bias"))

    def matrix(self, *weights: Weight) -> Matrix:
        """Projections of one input, fused into one matrix: their outputs follow one another."""
        return self.backend.matrix(_fused(*weights))

    def gated_matrix(self, gate_module: str, up_module: str) -> Matrix:
        return self.backend.matrix(_fused(self.weight(gate_module), self.weight(up_module)), gated=True)

    def summed_matrix(self, module: str) -> Matrix:
        """A projection whose results are summed over the ranks. Only rank 0 has the bias, so that it counts once."""
        weight = self.weight(module)
        return self.backend.matrix(weight if self.shard.rank == 0 else Weight(weight.data))

    def _read(self, key: str) -> Tensor:
        return self.reader.read(self.tensors[key])


def _fused(*weights: Weight) -> Weight:
    if len(weights) == 1:
        return weights[0]
    data = torch.cat([weight.data for weight in weights], dim=-2)
    biases = [weight.bias for weight in weights if weight.bias is not None]
    return Weight(data, torch.cat(biases, dim=-1) if biases else None)
