"""Loads and runs a layer's `own_input`. It is small, so every rank computes all of it."""

import math
from dataclasses import dataclass
from typing import Generic

import torch

from ...backends.base import Backend, Embedding, Matrix, Norm, Step, Value
from ..spec import GateSpec, MlpSpec
from ..tensors import OWN_EMBEDDING
from .loader import Loader

_HALF_POWER = math.sqrt(0.5)  # of each of the input's two sources


@dataclass(frozen=True)
class OwnInput(Generic[Matrix]):
    activation: GateSpec
    model_embedding: Embedding[Matrix]
    up: Matrix
    norm: Norm
    own_embedding: Embedding[Matrix]
    gate: Matrix
    down: Matrix
    output_norm: Norm

    def forward(self, ops: Backend[Matrix, Value, Step], step: Step, hidden: Value, only_outputs: bool) -> Value:
        """Add the result to `hidden`, which has all of the batch's tokens."""
        projected = ops.norm(ops.linear(ops.embed_aside(step, self.model_embedding), self.up), self.norm)
        own = ops.add(ops.embed_aside(step, self.own_embedding), projected, _HALF_POWER)
        gated = ops.multiply(own, ops.linear(hidden, self.gate), self.activation)
        if only_outputs:
            hidden, gated = ops.keep_outputs(step, hidden, gated)
        return ops.add(hidden, ops.norm(ops.linear(gated, self.down), self.output_norm))


def load_own_input(
    spec: MlpSpec, model_embedding: Embedding[Matrix], loader: Loader[Matrix, Value, Step]
) -> OwnInput[Matrix]:
    model = loader.shard.model
    table = loader.embedding(loader.read(OWN_EMBEDDING).T.contiguous())
    scale = torch.tensor(math.sqrt(spec.width), dtype=loader.backend.weight_dtype).item()
    return OwnInput(
        activation=spec.gate,
        model_embedding=model_embedding,
        up=loader.matrix("own_input.up"),
        # The model divides the projection by the root of the hidden size, which the norm undoes but for its eps.
        norm=loader.norm("own_input.norm", eps=model.norm_eps * model.hidden_size),
        own_embedding=Embedding(table, scale * _HALF_POWER),
        gate=loader.matrix("own_input.gate"),
        down=loader.matrix("own_input.down"),
        output_norm=loader.norm("own_input.output_norm"),
    )
