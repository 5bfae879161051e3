"""Reads the settings that families have in common from a transformers config, and refuses those that cannot run."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..spec import GELU_TANH, SILU, AttentionSpec, ExpertsSpec, GateSpec, LayerSpec, MlpSpec, ModelSpec
from .rope import read_max_positions, read_rope
from .stored import Stored
from .table import tensor_table
from .unsupported import UnsupportedError

_GATES = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH, "gelu_new": GELU_TANH}


def read_model(
    config: Any,
    layers: Sequence[LayerSpec],
    biased: Collection[str] = (),
    stored: Mapping[str, Stored] | None = None,
    ignored: Collection[str] = (),
) -> ModelSpec:
    """The last three are those of `tensor_table`."""
    for layer in layers:
        if layer.experts is not None:
            _check_routing(layer.experts)
    return ModelSpec(
        vocab_size=config.vocab_size,
        max_positions=read_max_positions(config),
        hidden_size=config.hidden_size,
        layers=tuple(layers),
        tensors=tensor_table(config.vocab_size, config.hidden_size, layers, biased, stored, ignored),
        norm_eps=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        dtype=read_dtype(config),
    )


def read_dtype(config: Any) -> str:
    return str(config.dtype or "float32").removeprefix("torch.")


def read_attention(
    config: Any, *, qk_norm: bool = False, layer_type: str | None = None, may_be_partial: bool = False
) -> AttentionSpec:
    """The attention of a layer that has no window. The last two are those of `read_rope`."""
    num_heads = config.num_attention_heads
    num_kv_heads = config.num_key_value_heads
    if num_heads % num_kv_heads:
        raise UnsupportedError(f"{num_heads} heads over {num_kv_heads} KV heads", "equal groups of heads")
    # Transformers' rope functions read head_dim from the config, where it may be absent or null.
    config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // num_heads
    rope = read_rope(config, layer_type, may_be_partial)
    return AttentionSpec(num_heads, num_kv_heads, config.head_dim, rope, qk_norm=qk_norm)


def read_mlp(config: Any, width: int | None = None) -> MlpSpec:
    return MlpSpec(width or config.intermediate_size, read_gate(config.hidden_act))


def read_gate(activation: str) -> GateSpec:
    if activation not in _GATES:
        raise UnsupportedError(f"the activation {activation!r}", ", ".join(_GATES))
    return _GATES[activation]


def read_windows(config: Any) -> list[int | None]:
    """Each layer's window, from a config that has `layer_types`."""
    windows = {"full_attention": None, "sliding_attention": config.sliding_window}
    for layer_type in config.layer_types:
        if layer_type not in windows:
            raise UnsupportedError(f"layers of type {layer_type!r}", " and ".join(windows))
    return [windows[layer_type] for layer_type in config.layer_types]


def _check_routing(spec: ExpertsSpec) -> None:
    if not 1 <= spec.num_chosen_groups <= spec.num_groups:
        raise ValueError(f"it chooses {spec.num_chosen_groups} of {spec.num_groups} groups of experts")
    group_size, num_left_over = divmod(spec.num_experts, spec.num_groups)
    if num_left_over or (spec.num_groups > 1 and group_size < 2):
        raise ValueError(f"{spec.num_experts} experts do not make {spec.num_groups} equal groups of two or more")
    if not 1 <= spec.num_chosen <= group_size * spec.num_chosen_groups:
        raise ValueError(f"it chooses {spec.num_chosen} of {group_size * spec.num_chosen_groups} experts")
