"""Loads and runs a whole `LayerSpec`."""

from dataclasses import dataclass
from typing import Generic, Protocol

import torch

from ...backends.base import Backend, Embedding, Matrix, Norm, Step, Value
from ..spec import AttentionSpec, DeltaNetSpec, LayerSpec
from .attention import load_attention, load_shared_attention
from .branch import Branch, load_branch
from .delta_net import load_delta_net
from .latent import load_latent_attention
from .loader import Loader
from .mlp import Mlp, load_mlp
from .own_input import OwnInput, load_own_input


class Mixer(Protocol[Matrix]):
    """Any kind of attention: the one part of a layer in which tokens meet."""

    def mix(self, ops: Backend[Matrix, Value, Step], step: Step, x: Value) -> Value:
        """Write the batch's KV or state, and return the heads' results."""

    @property
    def out(self) -> Matrix:
        """Takes those to the hidden size."""


@dataclass(frozen=True)
class Layer(Generic[Matrix]):
    norm: Norm
    mixer: Mixer[Matrix]
    branch: Branch
    mlp: Mlp[Matrix]
    own_input: OwnInput[Matrix] | None
    scale: float

    def forward(self, ops: Backend[Matrix, Value, Step], step: Step, hidden: Value, only_outputs: bool) -> Value:
        """With `only_outputs`, the result has just the batch's outputs. The others are dropped as soon as may be."""
        mixed = self.mixer.mix(ops, step, ops.norm(hidden, self.norm))
        if only_outputs and self.own_input is None:
            hidden, mixed = ops.keep_outputs(step, hidden, mixed)
        hidden = self.branch.add_projection(ops, hidden, mixed, self.mixer.out)
        hidden = self.mlp.forward(ops, hidden)
        if self.own_input is not None:
            hidden = self.own_input.forward(ops, step, hidden, only_outputs)
        if self.scale != 1:
            hidden = ops.add(hidden, hidden, self.scale - 1)
        return hidden


def load_layer(
    spec: LayerSpec, storage_index: int, embedding: Embedding[Matrix] | None, loader: Loader[Matrix, Value, Step]
) -> Layer[Matrix]:
    return Layer(
        norm=loader.norm("input_layernorm"),
        mixer=_load_mixer(spec.attention, storage_index, loader),
        branch=load_branch(spec, "attention_output_norm", loader),
        mlp=load_mlp(spec, loader),
        own_input=load_own_input(spec.own_input, embedding, loader) if spec.own_input and embedding else None,
        scale=loader.read("output_scale", torch.float32).item() if spec.output_scale else 1.0,
    )


def _load_mixer(
    spec: AttentionSpec | DeltaNetSpec, storage_index: int, loader: Loader[Matrix, Value, Step]
) -> Mixer[Matrix]:
    if isinstance(spec, DeltaNetSpec):
        return load_delta_net(spec, storage_index, loader)
    if spec.latent is not None:
        return load_latent_attention(spec, spec.latent, storage_index, loader)
    if spec.reads_kv_of is not None:
        return load_shared_attention(spec, storage_index, loader)
    return load_attention(spec, storage_index, loader)
