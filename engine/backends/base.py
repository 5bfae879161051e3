"""What the decoder needs from a backend.

A backend picks three types, which the decoder passes along and never looks into:

- `Matrix`: a weight, in whatever form its kernels like. It is hashed by identity.
- `Value`: an activation, [tokens, width]. It may be a tensor, or stand for a buffer in a recording. It stays valid
  until the next call of the method that made it.
- `Step`: whatever the backend prepares once from a `Batch`.

Each operation is given the shapes that it needs, so layers may differ. A `layer` indexes `KvLayout.layers`,
or for `recur`, `Shard.delta_nets`.

No result may depend on what a slot held before the sequence wrote it: blocks are reused without being cleared.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from ..model.spec import AttentionSpec, DeltaNetSpec, ExpertsSpec, GateSpec
from .batch import Batch
from .codec import Codec
from .coded import Coded, Data, widened
from .overflow import Overflow

Matrix = TypeVar("Matrix")
Value = TypeVar("Value")
Step = TypeVar("Step")


@dataclass(frozen=True, eq=False)
class Weight:
    """A projection as it is read from a checkpoint. The backends that multiply with torch keep it so."""

    data: Data  # [outputs, inputs]. Experts, heads or adapters lie along a further, first axis, also of a bias
    bias: Tensor | None = None  # [outputs]

    def to(self, device: str) -> "Weight":
        return Weight(self.data.to(device), None if self.bias is None else self.bias.to(device))

    def rows(self, outputs: Tensor, dtype: torch.dtype) -> Tensor:
        """As numbers. They are those tokens' embeddings, if this is an embedding's table."""
        if isinstance(self.data, Coded):
            return widened(self.data.with_outputs(lambda tensor: tensor[outputs]), dtype)
        return torch.nn.functional.embedding(outputs, self.data)

    def of_expert(self, expert: int) -> "Weight":
        return Weight(self.data[expert], None if self.bias is None else self.bias[expert])


@dataclass(frozen=True)
class LowRank:
    """What adapters add to a matrix: b[n] @ a[n] for a token of adapter n. Adapter 0 is none, and all zeros."""

    a: Weight
    b: Weight
    gated: bool  # as the matrix is

    def to(self, device: str) -> "LowRank":
        return LowRank(self.a.to(device), self.b.to(device), self.gated)


@dataclass(frozen=True)
class Embedding(Generic[Matrix]):
    table: Matrix
    scale: float


@dataclass(frozen=True)
class Norm:
    """An RMS normalization."""

    weight: Tensor  # as `Backend.vector` returned it
    eps: float


class QkNorms(NamedTuple):
    """The norms of each query head and each key head. They have the same eps."""

    query: Norm
    key: Norm


@dataclass(frozen=True)
class Experts(Generic[Matrix]):
    spec: ExpertsSpec
    router: Matrix
    choice_bias: Tensor | None  # as `Backend.vector` returned it
    scales: Tensor | None  # the same
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Recurrence:
    """A DeltaNet's weights between its projections, in float32 and as `Backend.vector` returned them."""

    spec: DeltaNetSpec
    conv: Tensor  # [conv_width, the channels of q, k and v]. The last row is for the token itself
    log_rates: Tensor  # [value heads]
    decay_biases: Tensor
    norm: Norm


class Backend(Protocol[Matrix, Value, Step]):
    @property
    def name(self) -> str:
        """The backend's name, as shown to users."""

    @property
    def kv_format(self) -> str:
        """A name for the fingerprint. It must change with the layout inside a block, and with the arithmetic."""

    @property
    def device(self) -> str:
        """Torch's name for where it computes."""

    @property
    def weight_dtype(self) -> torch.dtype: ...

    @property
    def residual_dtype(self) -> torch.dtype:
        """The type in which the residual stream passes from layer to layer."""

    # Loading. The tensors given are on the CPU, in the model's dtype or quantized. A vector may be in float32.

    def vector(self, weight: Tensor) -> Tensor:
        """Take in a norm's weight, or the like."""

    def matrix(self, weight: Weight, gated: bool = False) -> Matrix:
        """Take in a projection. A gated one has the gate's rows, then those of the up projection."""

    def attach(self, pool: Tensor, codec: Codec | None) -> None:
        """Keep KV in `pool`, [blocks, block bytes] of uint8, from now on: quantized, or else in the model's dtype."""

    def attach_overflow(self, overflow: Overflow) -> None:
        """From now on the ids after that pool's name these blocks, until the next `attach`."""

    def adapt(self, low_ranks: Mapping[Matrix, LowRank]) -> None:
        """From now on add these, and no others, to the products of those matrices, as `Batch.adapters` says."""

    # The operations of a forward pass, called only from within `run`.

    def embed(self, step: Step, embedding: Embedding[Matrix]) -> Value:
        """Begins the residual."""

    def embed_aside(self, step: Step, embedding: Embedding[Matrix]) -> Value:
        """The same, for any other use."""

    def resume(self, step: Step, residuals: Tensor) -> Value:
        """Takes the place of `embed` after an earlier stage. Each run finds its tokens' in that buffer's first rows."""

    def norm(self, x: Value, norm: Norm) -> Value:
        """The result goes only to `linear`, `gated_linear`, `mix_experts` or `add`, so it may be fused into them."""

    def linear(self, x: Value, matrix: Matrix) -> Value: ...

    def gated_linear(self, x: Value, matrix: Matrix, gate: GateSpec) -> Value: ...

    def linear_by_head(self, x: Value, matrices: Matrix) -> Value:
        """Each head of a token times that head's own matrix."""

    def multiply(self, x: Value, gates: Value, gate: GateSpec | None) -> Value:
        """`x`, which it may overwrite, as the `up` of that gate. With no spec, `x` times the sigmoid of `gates`.

        `gates` is as wide as `x`, or has one number for each token.
        """

    def mix_experts(self, x: Value, experts: Experts[Matrix], router_x: Value) -> Value:
        """Each token's weighted sum over the experts that it chooses. An expert that none chooses is not read."""

    def sum_over_ranks(self, x: Value) -> Value:
        """It may overwrite `x`."""

    def add(self, residual: Value, x: Value, scale: float = 1.0) -> Value:
        """`residual`, which it may overwrite, plus `scale` times `x`."""

    def add_linear(self, residual: Value, x: Value, matrix: Matrix) -> Value:
        """`residual`, which it may overwrite, plus the sum over all ranks of `linear(x, matrix)`."""

    def rotate_and_append(
        self, step: Step, layer: int, spec: AttentionSpec, qkv: Value, norms: QkNorms | None
    ) -> Value:
        """Normalize each query and key head if there are `norms`, rotate them, store KV, and return the queries."""

    def rotate(self, step: Step, spec: AttentionSpec, queries: Value, norm: Norm | None) -> Value:
        """The same for queries alone. Beside a latent, only each head's last dims are rotated."""

    def append_latent(self, step: Step, layer: int, spec: AttentionSpec, latents: Value, norm: Norm) -> None:
        """Normalize each token's latent, rotate the dims that follow it, and store both."""

    def recur(self, step: Step, layer: int, recurrence: Recurrence, projections: Value, factors: Value) -> Value:
        """Take each row's state through its tokens, in place. At position 0 it starts from zeros.

        `projections` has each token's q, k, v and z, and `factors` its b and a.
        """

    def attend(self, step: Step, layer: int, spec: AttentionSpec, queries: Value, sink_logits: Tensor | None) -> Value:
        """Causal attention over each row's blocks. It reads only the blocks in the spec's window, and the sinks.

        If the spec is sparse, the batch's sparse rows read only the blocks that they choose.
        """

    def keep_outputs(self, step: Step, residual: Value, x: Value) -> tuple[Value, Value]:
        """Both values, with only the tokens in `Batch.outputs`."""

    def snapshot(self, x: Value) -> Tensor:
        """A tensor on the CPU whose first rows, once the run has ended, are what `x` is now."""

    # Running.

    def run(self, forward: Callable[[Step], Value], batch: Batch) -> Tensor:
        """The result of `forward`, valid until the next run. Until the next `attach`, `forward` makes the same calls
        for every batch with the same `layers`, so a backend may record them once and replay them."""

    def wait_for_ranks(self) -> None:
        """Let the step end only when every rank has done all that comes before this call."""

    def logits(self, hidden: Tensor, norm: Norm, head: Matrix) -> Tensor:
        """[tokens, vocabulary] in float32, from some rows of a run's result. Valid until the next call."""

    def lookup(self, layer: int, blocks: Sequence[int]) -> tuple[Tensor, Tensor]:
        """A copy of the keys and values that a sequence's table names, each [slots, KV heads, head_dim]."""
