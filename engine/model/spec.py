"""What a checkpoint describes, as plain data. A front end works it out once, so workers never import transformers.

A model is a list of layer specs, which say what each layer computes, and a table of the tensors that it computes with.
Stored KV is named by runtime/fingerprint.py, not by these fields, so a new field that changes KV must be added there.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

from ..errors import StartError
from .formats import Format, Scheme
from .tensors import TensorTable


@dataclass(frozen=True)
class RopeSpec:
    """A rotary embedding. Layers whose ropes are equal share a step's cosines and sines."""

    # Radians per position, for each of head_dim / 2 pairs. They are not hashed, as every layer looks its rope up.
    frequencies: tuple[float, ...] = field(repr=False, hash=False)
    scale: float = 1.0  # multiplies both cosine and sine, of the pairs that turn
    # A partial rope turns only a head's first dims, which are paired among themselves. Its other frequencies are 0.
    num_partial_dims: int | None = None
    short: "ShortRope | None" = field(default=None, hash=False)

    @property
    def pair_scales(self) -> tuple[float, ...]:
        return tuple(self.scale if frequency else 1.0 for frequency in self.frequencies)

    def limited(self, max_length: int) -> "RopeSpec":
        """The one rope for all sequences up to that length."""
        if self.short is not None and max_length <= self.short.max_length:
            return self.short.rope
        return replace(self, short=None)


@dataclass(frozen=True)
class ShortRope:
    """LongRoPE's other set of frequencies. A sequence cannot change sets as it grows, or its keys would be stale."""

    max_length: int
    rope: RopeSpec


@dataclass(frozen=True)
class LatentSpec:
    """What makes attention latent. Its one KV head is a normalized latent followed by the rotary dims.

    That vector is the key, and its latent is the value. Each head's queries are projected to meet it.
    """

    width: int
    query_rank: int | None  # of the queries' own bottleneck, if they have one
    plain_dim: int  # what a head's query has beside its rotary dims
    output_dim: int  # what a head makes of the latents that it has mixed
    adjacent_pairs: bool = False  # as the rotary dims are stored


@dataclass(frozen=True)
class AttentionSpec:
    """Causal attention over paged keys and values, with equal groups of query heads for each KV head."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: RopeSpec
    window: int | None = None  # how many positions a token sees, its own included; None is all
    sink_tokens: int = 0  # how many first positions every token sees beside its window
    qk_norm: bool = False  # each head of the queries and keys is normalized before it is rotated
    score_scale: float | None = None  # None is the usual one: a score is divided by the root of head_dim
    sink_logits: bool = False  # each query head has a learnt score, which joins its softmax but has no value
    value_norm: bool = False  # beside `qk_norm`, each head of the values is normalized, with no weight
    values_from_keys: bool = False  # one projection gives both, before their norms and rotary
    output_gate: bool = False  # the result is multiplied by the sigmoid of one more projection
    reads_kv_of: int | None = None  # an earlier layer. This one then has no keys or values of its own
    latent: LatentSpec | None = None
    sparse_tokens: int | None = None  # about how many a generated token reads, as kv/sparse.py says; None is all

    @property
    def score_divisor(self) -> float:
        return math.sqrt(self.head_dim) if self.score_scale is None else 1 / self.score_scale

    @property
    def value_dim(self) -> int:
        return self.head_dim if self.latent is None else self.latent.width

    @property
    def kv_shape(self) -> tuple[int, int, int]:
        """What a token's KV is: [key or value, KV head, dim]. A latent is stored once, for both."""
        return 2 if self.latent is None else 1, self.num_kv_heads, self.head_dim


@dataclass(frozen=True)
class DeltaNetSpec:
    """Gated linear attention. In place of KV, each value head has a state S of [key_dim, value_dim]. For each token:

        q, k, v = silu(a causal convolution of their projections), with q and k of unit length
        S = decay * S
        S = S + strength * outer(k, v - k @ S)
        result = norm(q @ S / sqrt(key_dim)) * silu(z)

    where decay = exp(-rate * softplus(a + bias)), strength = sigmoid(b), and z, a and b are projections too.
    """

    num_key_heads: int
    num_value_heads: int  # neighbours share a key head
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def projection_sizes(self) -> tuple[int, ...]:
        """Of q, k, v, z, b and a. The first three go through the convolution."""
        keys, values = self.num_key_heads * self.key_dim, self.num_value_heads * self.value_dim
        return keys, keys, values, values, self.num_value_heads, self.num_value_heads

    @property
    def head_state_size(self) -> int:
        """The float32 numbers that a value head keeps: S, and the latest inputs to its q's, k's and v's convolution."""
        return self.key_dim * self.value_dim + (self.conv_width - 1) * (2 * self.key_dim + self.value_dim)


@dataclass(frozen=True)
class GateSpec:
    """gate * sigmoid(slope * gate + cubic * gate**3) * (up + up_offset), once both are clamped."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf  # the gate is at most this, and the up projection within this of zero
    up_offset: float = 0.0


SILU = GateSpec()
GELU_TANH = GateSpec(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


@dataclass(frozen=True)
class MlpSpec:
    """down(gated(gate(x), up(x)))."""

    width: int
    gate: GateSpec = SILU
    output_gate: bool = False  # the result is multiplied by one number for each token, the sigmoid of a projection


@dataclass(frozen=True)
class ExpertsSpec:
    """MLPs of which a router chooses a few for each token. Their results are summed, weighed by their scores."""

    mlp: MlpSpec  # each expert
    num_experts: int
    num_chosen: int
    normalizes: bool = True  # the chosen experts' scores are made to add up to 1
    scale: float = 1.0  # and are then multiplied by this
    sigmoid: bool = False  # in place of softmax. A bias for each expert then counts in the choice, not in the weights
    num_groups: int = 1  # of neighbouring experts. A group is judged by the sum of its best two
    num_chosen_groups: int = 1
    expert_scales: bool = False  # each expert has a learnt factor for its result
    # The router and the experts each normalize the residual for themselves. The experts' result and that of the MLP
    # beside them are each normalized before they are summed.
    own_norms: bool = False


@dataclass(frozen=True)
class LayerSpec:
    """Two branches that add to the residual: attention, and then an MLP, experts, or the sum of both."""

    attention: AttentionSpec | DeltaNetSpec
    mlp: MlpSpec | None
    experts: ExpertsSpec | None = None
    output_norms: bool = False  # a branch's result is normalized too, not only its input
    branch_scale: float = 1.0  # multiplies each branch's result
    own_input: MlpSpec | None = None  # a third branch, whose `up` is an embedding of the token for this layer alone
    output_scale: bool = False  # a learnt number multiplies the whole residual at the end

    @property
    def mlps(self) -> tuple[MlpSpec, ...]:
        """Those that one token goes through."""
        dense = () if self.mlp is None else (self.mlp,)
        chosen = () if self.experts is None else (self.experts.mlp,) * self.experts.num_chosen
        return dense + chosen

    def with_window(self, window: int | None, sink_tokens: int = 0) -> Self:
        return self.with_attention(lambda own: replace(own, window=window, sink_tokens=sink_tokens))

    def with_attention(self, change: Callable[[AttentionSpec], AttentionSpec]) -> Self:
        """A DeltaNet stays as it is."""
        if isinstance(self.attention, DeltaNetSpec):
            return self
        return replace(self, attention=change(self.attention))


@dataclass(frozen=True)
class ModelSpec:
    """The whole model. `Shard` says what one rank holds of it."""

    vocab_size: int
    max_positions: int
    hidden_size: int
    layers: tuple[LayerSpec, ...] = field(repr=False)
    tensors: TensorTable = field(repr=False)
    norm_eps: float
    tied_head: bool = False
    dtype: str = "bfloat16"  # as the checkpoint declares it
    norm_offset: float = 0.0  # is added to every norm's weight
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # a logit x then becomes cap * tanh(x / cap)
    groups_layers: bool = True  # sliding layers beside full ones get blocks of their own, as kv/layout.py says
    scheme: Scheme | None = None  # if any weights are quantized

    @property
    def attentions(self) -> tuple[AttentionSpec, ...]:
        """Those of the layers that are no DeltaNets. A model has at least one."""
        return tuple(layer.attention for layer in self.layers if isinstance(layer.attention, AttentionSpec))

    @property
    def has_state(self) -> bool:
        return len(self.attentions) < len(self.layers)

    @property
    def window(self) -> int | None:
        """The widest window, if every layer slides."""
        windows = [attention.window for attention in self.attentions if attention.window is not None]
        if len(windows) < len(self.layers):
            return None
        return max(windows)

    @property
    def sink_tokens(self) -> int:
        return max(attention.sink_tokens for attention in self.attentions)

    @property
    def chosen_share(self) -> float:
        """What share of a layer's experts one token chooses, or 0 without experts."""
        shares = [layer.experts.num_chosen / layer.experts.num_experts for layer in self.layers if layer.experts]
        return max(shares, default=0.0)

    def narrowed(self, window: int | None, sink_tokens: int) -> Self:
        """The model as `kv.window` and `kv.sink_tokens` make it. A layer keeps its own window if that is narrower."""
        if window is None:
            return self

        def narrow(own: AttentionSpec) -> AttentionSpec:
            return replace(own, window=min(own.window or window, window), sink_tokens=sink_tokens)

        return replace(self, layers=tuple(layer.with_attention(narrow) for layer in self.layers))

    def sparse(self, sparse_tokens: int | None) -> Self:
        """The model as `kv.sparse_tokens` makes it. A layer with a window keeps to that."""
        if sparse_tokens is None:
            return self

        def thin(own: AttentionSpec) -> AttentionSpec:
            return own if own.window else replace(own, sparse_tokens=sparse_tokens)

        return replace(self, layers=tuple(layer.with_attention(thin) for layer in self.layers))

    def quantized(self, quantization: str) -> Self:
        """The model as that key of the config makes it."""
        if quantization == "auto":
            return self
        if self.scheme is None:
            return replace(self, scheme=Scheme.at_load(Format(quantization)))
        if self.scheme.format != quantization:
            raise StartError(
                f"quantization is {quantization}, but the checkpoint is already {self.scheme}: set quantization to auto"
            )
        return self

    def limited(self, max_model_len: int | None) -> Self:
        """The model with the ropes that suit `max_model_len`."""

        def limit(own: AttentionSpec) -> AttentionSpec:
            return replace(own, rope=own.rope.limited(max_model_len or self.max_positions))

        return replace(self, layers=tuple(layer.with_attention(limit) for layer in self.layers))


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the user wrote it
    revision: str | None  # the hub commit; None for a folder
    folder: str | None  # absolute, as workers have another working directory; None for a hub model
    weight_files: tuple[str, ...]
    family: str
    spec: ModelSpec
    eos_ids: frozenset[int]
    sampling_defaults: dict[str, float]  # only those that generation_config.json sets
    tokenizer_json: str = field(repr=False)
    draft: "Checkpoint | None" = None  # the model that proposes draft tokens for this one
    chat_template: str | None = field(default=None, repr=False)  # the text of the config's, in place of the model's own
