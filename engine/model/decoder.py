"""The one decoder that every family runs on: embed, run the shard's layers, and take logits. It names no family.

Under tensor parallelism each half of a layer ends in a sum over the ranks. Every rank embeds, but only rank 0 has the
output head, so no collective depends on what is sampled.
"""

from dataclasses import dataclass
from functools import partial
from typing import Generic

import torch
from torch import Tensor

from ..backends.base import Backend, Matrix, QkNorms, Step, Value, Weight
from ..backends.batch import Batch
from ..step import Layers
from .layers.attention import Attention, load_attention
from .layers.loader import Loader
from .layers.mlp import Mlp, load_mlp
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


@dataclass(frozen=True)
class _Layer(Generic[Matrix]):
    attention: Attention[Matrix]
    mlp: Mlp[Matrix]

    def forward(self, ops: Backend[Matrix, Value, Step], step: Step, hidden: Value, only_outputs: bool) -> Value:
        hidden = self.attention.forward(ops, step, hidden, only_outputs)
        return self.mlp.forward(ops, hidden)


class Decoder(Generic[Matrix, Value, Step]):
    def __init__(self, shard: Shard, reader: WeightReader, backend: Backend[Matrix, Value, Step]) -> None:
        self.backend = backend
        self.num_layers = len(shard.layers)
        self.width = shard.model.hidden_size
        self._model = shard.model
        # Models are trained with this factor rounded to the weights' type.
        self._embedding_scale = torch.tensor(shard.model.embedding_scale, dtype=backend.weight_dtype).item()
        self._embedding, self._head = _load_embedding_and_head(shard, reader, backend)
        self._layers = _load_layers(shard, reader, backend)
        self._final_norm = Loader(shard.model.tensors.outer, shard, reader, backend).norm("norm")

    def run(self, batch: Batch) -> Tensor:
        """Write the batch's KV, and return the final states of `batch.outputs`, valid until the next run."""
        if batch.layers is None:
            return self.backend.run(self.forward, batch)
        return self.backend.run(partial(self._forward_stage, batch.layers, batch.residuals), batch)

    def forward(self, step: Step) -> Value:
        """The forward pass, for the backend to call or to record."""
        return self._run_layers(step, self.embed(step), self._layers)

    def _forward_stage(self, layers: Layers, residuals: Tensor | None, step: Step) -> Value:
        hidden = self.embed(step) if residuals is None else self.backend.resume(residuals)
        return self._run_layers(step, hidden, self._layers[layers.start : layers.stop])

    def embed(self, step: Step) -> Value:
        return self.backend.embed(step, self._embedding, self._embedding_scale)

    def _run_layers(self, step: Step, hidden: Value, layers: list[_Layer[Matrix]]) -> Value:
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
                attention = layer.attention
                qkv = ops.snapshot(attention.project(ops, hidden))
                observed.append(Projections(attention.spec, qkv, attention.qk_norms))
                hidden = layer.forward(ops, step, hidden, only_outputs=layer is self._layers[-1])
            return hidden

        ops.run(forward, batch)
        return observed


def _load_layers(shard: Shard, reader: WeightReader, backend: Backend[Matrix, Value, Step]) -> list[_Layer[Matrix]]:
    layers = []
    for kv_layer, spec in enumerate(shard.layer_specs):
        tensors = shard.model.tensors.layers[shard.layers[kv_layer]]
        loader = Loader(tensors, shard, reader, backend)
        layers.append(_Layer(load_attention(spec, kv_layer, loader), load_mlp(spec, loader)))
    return layers


def _load_embedding_and_head(
    shard: Shard, reader: WeightReader, backend: Backend[Matrix, Value, Step]
) -> tuple[Matrix, Matrix | None]:
    """A tied checkpoint may store either tensor, or both: transformers unties two that differ."""
    model = shard.model
    embedding_tensor = model.tensors.outer[EMBEDDING]
    head_tensor = model.tensors.outer[HEAD]
    if model.tied_head and head_tensor.name not in reader:
        head_tensor = embedding_tensor
    elif model.tied_head and embedding_tensor.name not in reader:
        embedding_tensor = head_tensor

    embedding_data = reader.read(embedding_tensor)
    embedding = backend.matrix(Weight(embedding_data))
    if shard.rank > 0:
        return embedding, None
    if head_tensor is embedding_tensor:
        return embedding, embedding
    head_data = reader.read(head_tensor)
    if torch.equal(head_data, embedding_data):
        return embedding, embedding
    return embedding, backend.matrix(Weight(head_data))
