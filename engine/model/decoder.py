"""The one decoder that every family runs on: embed, run the shard's layers, and take logits. It names no family.

Under tensor parallelism each half of a layer ends in a sum over the ranks. Every rank embeds, but only rank 0 has the
output head, so no collective depends on what is sampled. A stage after the first starts from the residuals of the one
before, and only the last has a head.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Generic

import torch
from torch import Tensor

from ..backends.base import Backend, Embedding, Matrix, QkNorms, Step, Value
from ..backends.batch import Batch
from ..placement import Relay
from ..step import Layers
from .factors import AdapterWeights, Fusion
from .layers.attention import Attention
from .layers.layer import Layer, load_layer
from .layers.loader import Loader
from .shard import Shard
from .spec import AttentionSpec, ModelSpec
from .tensors import EMBEDDING, HEAD, TensorSpec
from .weights import WeightReader

_LOADING_TOKENS = 512  # more than calibration or any proof runs at once


@dataclass(frozen=True)
class Projections:
    """What one layer's attention was given in a run."""

    spec: AttentionSpec
    qkv: Tensor  # on the CPU, before norms and rotary. Its first rows are the batch's tokens
    qk_norms: QkNorms | None


class Decoder(Generic[Matrix, Value, Step]):
    def __init__(
        self,
        shard: Shard,
        reader: WeightReader,
        backend: Backend[Matrix, Value, Step],
        relay: Relay | None = None,
        max_tokens: int = 0,
    ) -> None:
        """`max_tokens` bounds the batches that start from residuals."""
        self.backend = backend
        self.num_layers = len(shard.layers)
        self.width = shard.model.hidden_size
        self._model = shard.model
        self._shard = shard
        self._relay = relay
        self._max_tokens = max(max_tokens, _LOADING_TOKENS)
        outer = Loader(shard.model.tensors.outer, shard, reader, backend)
        self._embedding, self._head = _load_embedding_and_head(outer)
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

    def run(self, batch: Batch, residuals: Tensor | None = None) -> Tensor:
        """Write the batch's KV, and return the final states of `batch.outputs`, valid until the next run.

        A batch with `layers` that are not the first starts from `residuals`. If they are not the last, it returns all.
        """
        if batch.layers is None:
            return self._run_in_turn(self.forward, batch)
        if residuals is not None:
            self._incoming[: len(residuals)] = residuals
        if not batch.layers.are_last:
            batch = batch.with_all_outputs()
        assert batch.layers is not None
        return self.backend.run(partial(self._forward_stage, batch.layers), batch)

    def _run_in_turn(self, forward: Callable[[Step], Value], batch: Batch) -> Tensor:
        """After the worker's earlier stages, and before its later ones."""
        if self._relay is None:
            return self.backend.run(forward, batch)
        if not self._shard.is_first_stage:
            self._relay.receive(self._incoming[: len(batch.token_ids)])
        if self._shard.is_last_stage:
            return self.backend.run(forward, batch)
        hidden = self.backend.run(forward, batch.with_all_outputs())
        self._relay.send(hidden)
        return hidden

    @cached_property
    def _incoming(self) -> Tensor:
        """Where residuals arrive: one place, as recordings and graphs need. Until then it has numbers for a proof."""
        numbers = torch.randn(self._max_tokens, self.width, generator=torch.Generator().manual_seed(0))
        return numbers.to(self.backend.device, self.backend.residual_dtype)

    def forward(self, step: Step) -> Value:
        """The forward pass, for the backend to call or to record."""
        return self._run_layers(step, self._begin(step, self._shard.is_first_stage), self._layers)

    def forward_each_kind(self, ops: Backend[Matrix, Value, Step], step: Step) -> Value:
        """A forward pass in which the first layer of each kind runs on `ops`, and the others on the backend."""
        specs = self._shard.layer_specs
        hidden = self._begin(step, self._shard.is_first_stage)
        for index, (spec, layer) in enumerate(zip(specs, self._layers, strict=True)):
            is_new_kind = spec not in specs[:index]
            hidden = layer.forward(ops if is_new_kind else self.backend, step, hidden, only_outputs=False)
        return hidden

    def _forward_stage(self, layers: Layers, step: Step) -> Value:
        return self._run_layers(step, self._begin(step, layers.are_first), self._layers[layers.start : layers.stop])

    def _begin(self, step: Step, embeds: bool) -> Value:
        if not embeds:
            return self.backend.resume(step, self._incoming)
        assert self._embedding is not None
        return self.backend.embed(step, self._embedding)

    def _run_layers(self, step: Step, hidden: Value, layers: list[Layer[Matrix]]) -> Value:
        # Once the last layer has written its KV, the tokens that are not outputs have no further use.
        last = self._layers[-1]
        for layer in layers:
            hidden = layer.forward(self.backend, step, hidden, only_outputs=layer is last)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        assert self._head is not None, "only the leader has the output head"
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
            hidden = self._begin(step, self._shard.is_first_stage)
            for layer in self._layers:
                if isinstance(layer.mixer, Attention):
                    qkv = ops.snapshot(ops.linear(ops.norm(hidden, layer.norm), layer.mixer.qkv))
                    observed.append(Projections(layer.mixer.spec, qkv, layer.mixer.qk_norms))
                hidden = layer.forward(ops, step, hidden, only_outputs=layer is self._layers[-1])
            return hidden

        self._run_in_turn(forward, batch)
        return observed


def _load_embedding_and_head(loader: Loader[Matrix, Value, Step]) -> tuple[Embedding[Matrix] | None, Matrix | None]:
    """Those that the shard has a use for."""
    shard, reader = loader.shard, loader.reader
    embedding_tensor, head_tensor = _stored_embedding_and_head(shard.model, reader)
    if not (shard.is_first_stage or any(spec.own_input for spec in shard.layer_specs)):
        return None, loader.embedding(reader.read_matrix(head_tensor)) if shard.has_head else None

    embedding_data = reader.read_matrix(embedding_tensor)
    # Models are trained with this factor rounded to the weights' type.
    scale = torch.tensor(shard.model.embedding_scale, dtype=loader.backend.weight_dtype).item()
    embedding = Embedding(loader.embedding(embedding_data), scale)
    if not shard.has_head:
        return embedding, None
    if head_tensor is embedding_tensor:
        return embedding, embedding.table
    head_data = reader.read_matrix(head_tensor)
    if isinstance(head_data, Tensor) and isinstance(embedding_data, Tensor) and torch.equal(head_data, embedding_data):
        return embedding, embedding.table
    return embedding, loader.embedding(head_data)


def _stored_embedding_and_head(model: ModelSpec, reader: WeightReader) -> tuple[TensorSpec, TensorSpec]:
    """A tied checkpoint may store either tensor, or both: transformers unties two that differ."""
    embedding, head = model.tensors.outer[EMBEDDING], model.tensors.outer[HEAD]
    if model.tied_head and head.name not in reader:
        return embedding, embedding
    if model.tied_head and embedding.name not in reader:
        return head, head
    return embedding, head
