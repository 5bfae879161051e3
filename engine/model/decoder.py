"""The one decoder that every family runs on: embed, run the shard's layers, and take logits. It names no family.

Under tensor parallelism each half of a layer ends in a sum over the ranks. Every rank embeds, but only rank 0 has the
output head, so no collective depends on what is sampled.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic

import torch
from torch import Tensor

from ..backends.base import Backend, Embedding, Matrix, QkNorms, Step, Value
from ..backends.batch import Batch
from ..step import Layers
from .factors import AdapterWeights, Fusion
from .layers.attention import Attention
from .layers.layer import Layer, load_layer
from .layers.loader import Loader
from .shard import Shard
from .spec import AttentionSpec
from .tensors import EMBEDDING, HEAD
from .weights import WeightReader


@dataclass(frozen=True)
class Projections:
    """What one layer's attention was given in a run."""

    spec: AttentionSpec
    qkv: Tensor  # on the CPU, before norms and rotary. Its first rows are the batch's tokens
    qk_norms: QkNorms | None


class Decoder(Generic[Matrix, Value, Step]):
    def __init__(self, shard: Shard, reader: WeightReader, backend: Backend[Matrix, Value, Step]) -> None:
        self.backend = backend
        self.num_layers = len(shard.layers)
        self.width = shard.model.hidden_size
        self._model = shard.model
        self._layer_specs = shard.layer_specs
        outer = Loader(shard.model.tensors.outer, shard, reader, backend)
        table, self._head = _load_embedding_and_head(outer)
        # Models are trained with this factor rounded to the weights' type.
        self._embedding = Embedding(table, torch.tensor(shard.model.embedding_scale, dtype=backend.weight_dtype).item())
        self._layers: list[Layer[Matrix]] = []
        self._fusions: dict[int, dict[Matrix, Fusion]] = {}  # by layer
        for index, spec in zip(shard.layers, shard.layer_specs, strict=True):
            loader = Loader(shard.model.tensors.layers[index], shard, reader, backend)
            self._layers.append(load_layer(spec, shard.storage_index(index), self._embedding, loader))
            self._fusions[index] = loader.fusions
        self._final_norm = outer.norm("norm")

    def set_adapters(self, adapters: Sequence[AdapterWeights]) -> None:
        """In place of any before. `Batch.adapters` counts them from 1."""
        low_ranks = {}
        for layer, fusions in self._fusions.items():
            for matrix, fusion in fusions.items():
                if low_rank := fusion.low_rank(layer, adapters, self.backend.weight_dtype):
                    low_ranks[matrix] = low_rank
        self.backend.adapt(low_ranks)

    def run(self, batch: Batch) -> Tensor:
        """Write the batch's KV, and return the final states of `batch.outputs`, valid until the next run."""
        if batch.layers is None:
            return self.backend.run(self.forward, batch)
        return self.backend.run(partial(self._forward_stage, batch.layers, batch.residuals), batch)

    def forward(self, step: Step) -> Value:
        """The forward pass, for the backend to call or to record."""
        return self._run_layers(step, self.embed(step), self._layers)

    def forward_each_kind(self, ops: Backend[Matrix, Value, Step], step: Step) -> Value:
        """A forward pass in which the first layer of each kind runs on `ops`, and the others on the backend."""
        hidden = self.embed(step)
        for index, (spec, layer) in enumerate(zip(self._layer_specs, self._layers, strict=True)):
            is_new_kind = spec not in self._layer_specs[:index]
            hidden = layer.forward(ops if is_new_kind else self.backend, step, hidden, only_outputs=False)
        return hidden

    def _forward_stage(self, layers: Layers, residuals: Tensor | None, step: Step) -> Value:
        hidden = self.embed(step) if residuals is None else self.backend.resume(residuals)
        return self._run_layers(step, hidden, self._layers[layers.start : layers.stop])

    def embed(self, step: Step) -> Value:
        return self.backend.embed(step, self._embedding)

    def _run_layers(self, step: Step, hidden: Value, layers: list[Layer[Matrix]]) -> Value:
        # Once the last layer has written its KV, the tokens that are not outputs have no further use.
        last = self._layers[-1]
        for layer in layers:
            hidden = layer.forward(self.backend, step, hidden, only_outputs=layer is last)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        assert self._head is not None, "only rank 0 has the output head"
        logits = self.backend.logits(hidden, self._final_norm, self._head)
        if self._model.logit_scale != 1:
            logits.mul_(self._model.logit_scale)
        if self._model.logit_cap is not None:
            logits.div_(self._model.logit_cap).tanh_().mul_(self._model.logit_cap)
        return logits

    def observe(self, batch: Batch) -> list[Projections]:
        """Run a batch for calibration. Its forward pass differs from `run`'s, so it needs an `attach` of its own."""
        ops = self.backend
        observed = []

        def forward(step: Step) -> Value:
            hidden = self.embed(step)
            for layer in self._layers:
                if isinstance(layer.mixer, Attention):
                    qkv = ops.snapshot(ops.linear(ops.norm(hidden, layer.norm), layer.mixer.qkv))
                    observed.append(Projections(layer.mixer.spec, qkv, layer.mixer.qk_norms))
                hidden = layer.forward(ops, step, hidden, only_outputs=layer is self._layers[-1])
            return hidden

        ops.run(forward, batch)
        return observed


def _load_embedding_and_head(loader: Loader[Matrix, Value, Step]) -> tuple[Matrix, Matrix | None]:
    """A tied checkpoint may store either tensor, or both: transformers unties two that differ."""
    model, reader = loader.shard.model, loader.reader
    embedding_tensor = model.tensors.outer[EMBEDDING]
    head_tensor = model.tensors.outer[HEAD]
    if model.tied_head and head_tensor.name not in reader:
        head_tensor = embedding_tensor
    elif model.tied_head and embedding_tensor.name not in reader:
        embedding_tensor = head_tensor

    embedding_data = reader.read_matrix(embedding_tensor)
    embedding = loader.embedding(embedding_data)
    if loader.shard.rank > 0:
        return embedding, None
    if head_tensor is embedding_tensor:
        return embedding, embedding
    head_data = reader.read_matrix(head_tensor)
    if isinstance(head_data, Tensor) and isinstance(embedding_data, Tensor) and torch.equal(head_data, embedding_data):
        return embedding, embedding
    return embedding, loader.embedding(head_data)
