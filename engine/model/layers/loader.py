"""Turns entries of the tensor table into a backend's norms and matrices."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic

import torch
from torch import Tensor

from ...backends.base import Backend, Matrix, Norm, Step, Value, Weight
from ...backends.coded import Coded, Data, concatenated
from ..factors import Fusion, Part
from ..formats import AT_LOAD, Scheme
from ..quantizer import quantize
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
    fusions: dict[Matrix, Fusion] = field(default_factory=dict)  # how each matrix so far was made

    def read(self, key: str, dtype: torch.dtype | None = None) -> Tensor:
        return self.reader.read(self.tensors[key], dtype)

    def vector(self, key: str) -> Tensor:
        """In float32, whatever the model's dtype."""
        return self.backend.vector(self.read(key, torch.float32))

    def norm(self, module: str, order: Tensor | None = None, eps: float | None = None) -> Norm:
        model = self.shard.model
        weight = self.read(f"{module}.weight")
        if model.norm_offset:
            weight = weight.float() + model.norm_offset
        if order is not None:
            weight = weight[order]
        return Norm(self.backend.vector(weight), eps or model.norm_eps)

    def matrix(self, *modules: str, orders: Mapping[str, Tensor | None] | None = None, gated: bool = False) -> Matrix:
        """Projections of one input, fused into one matrix: their outputs follow one another.

        `orders` may rearrange the outputs within each of a module's heads.
        """
        weights = []
        parts = []
        for module in modules:
            weight = self._weight(module)
            part = Part(module, weight.data.shape[-2], (orders or {}).get(module))
            weights.append(_reordered(weight, part))
            parts.append(part)
        return self._keep(self._fused(weights), Fusion(tuple(parts), gated))

    def summed_matrix(self, module: str) -> Matrix:
        """A projection whose results are summed over the ranks. Only rank 0 has the bias, so that it counts once."""
        weight = self._weight(module)
        fusion = Fusion((Part(module, weight.data.shape[-2]),))
        return self._keep(weight if self.shard.rank == 0 else Weight(weight.data), fusion)

    def precise_matrix(self, *modules: str) -> Matrix:
        """One that is too small to be worth quantizing, and that much depends on."""
        weights = [Weight(self.read(f"{module}.weight"), self._bias(module)) for module in modules]
        parts = (Part(module, weight.data.shape[0]) for module, weight in zip(modules, weights, strict=True))
        return self._keep(self._fused(weights), Fusion(tuple(parts)))

    def embedding(self, data: Data) -> Matrix:
        """An embedding's table, or the output head."""
        scheme = self.shard.model.scheme
        return self.backend.matrix(Weight(self._quantized(data, scheme and scheme.of_embeddings)))

    def _keep(self, weight: Weight, fusion: Fusion) -> Matrix:
        matrix = self.backend.matrix(weight, fusion.gated)
        self.fusions[matrix] = fusion
        return matrix

    def _weight(self, module: str) -> Weight:
        data = self.reader.read_matrix(self.tensors[f"{module}.weight"])
        return Weight(self._quantized(data, self.shard.model.scheme), self._bias(module))

    def _bias(self, module: str) -> Tensor | None:
        return self.read(f"{module}.bias") if f"{module}.bias" in self.tensors else None

    def _quantized(self, data: Data, scheme: Scheme | None) -> Data:
        if isinstance(data, Coded) or scheme is None or scheme.method != AT_LOAD:
            return data
        return quantize(data.to(self.backend.device), scheme)

    def _fused(self, weights: list[Weight]) -> Weight:
        if len(weights) == 1:
            return weights[0]
        data = concatenated([weight.data for weight in weights], self.backend.weight_dtype)
        biases = [weight.bias for weight in weights if weight.bias is not None]
        return Weight(data, torch.cat(biases, dim=-1) if biases else None)


def _reordered(weight: Weight, part: Part) -> Weight:
    data = weight.data.with_outputs(part.reordered) if isinstance(weight.data, Coded) else part.reordered(weight.data)
    return Weight(data, None if weight.bias is None else part.reordered(weight.bias))
