"""Builds a model's tensor table from its layer specs. The planner uses it too, so it loads no torch.

A tensor has the name that most checkpoints give it, unless its family says where else it is `Stored`.

Projections into the heads and into an MLP are split among ranks by their outputs, and those back to the hidden size
by their inputs. So a rank needs nothing from the others until it adds to the residual.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..spec import AttentionSpec, ExpertsSpec, LayerSpec, MlpSpec
from ..tensors import EMBEDDING, EXPERT, HEAD, Rows, TensorSpec, TensorTable

QKV_PROJECTIONS = ("q_proj", "k_proj", "v_proj")
ATTENTION_PROJECTIONS = (*QKV_PROJECTIONS, "o_proj")
MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
EXPERT_PROJECTIONS = ("router", "experts.gate_proj", "experts.up_proj", "experts.down_proj")

_OUTPUTS, _INPUTS = 0, 1  # the axes of a projection's weight
# Old checkpoints store what the config implies, and training leaves heads that score a text and predict no token.
_IGNORED = (r".*\.rotary_emb\.", r"v_head\.", r"score\.")


class Stored(NamedTuple):
    """As in `TensorSpec`, but the name is counted from the layer's."""

    name: str
    rows: Rows | None = None
    transposed: bool = False


def fused(name: str, sizes: Mapping[str, int], transposed: bool = False) -> dict[str, Stored]:
    """Projections that take turns in one tensor, with so many rows each."""
    stored = {}
    first = 0
    for projection, size in sizes.items():
        stored[projection] = Stored(name, Rows(first, size, period=sum(sizes.values())), transposed)
        first += size
    return stored


def tensor_table(
    vocab_size: int,
    hidden_size: int,
    layers: Sequence[LayerSpec],
    biased: Collection[str] = (),
    stored: Mapping[str, Stored] | None = None,
    ignored: Collection[str] = (),
) -> TensorTable:
    """`biased` and `stored` go by a module's key, such as "q_proj". `stored` says where its weight is."""
    outer = {
        EMBEDDING: TensorSpec("model.embed_tokens.weight", (vocab_size, hidden_size)),
        "norm.weight": TensorSpec("model.norm.weight", (hidden_size,)),
        HEAD: TensorSpec("lm_head.weight", (vocab_size, hidden_size)),
    }
    by_layer = []
    for index, layer in enumerate(layers):
        tensors = _layer_tensors(hidden_size, layer)
        for module, place in (stored or {}).items():
            tensors[f"{module}.weight"] = replace(tensors[f"{module}.weight"], **place._asdict())
        for module in biased:
            tensors[f"{module}.bias"] = _bias_of(tensors[f"{module}.weight"])
        prefix = f"model.layers.{index}."
        by_layer.append({key: replace(tensor, name=prefix + tensor.name) for key, tensor in tensors.items()})
    return TensorTable(outer, tuple(by_layer), ignored=(*_IGNORED, *ignored))


def _layer_tensors(hidden_size: int, layer: LayerSpec) -> dict[str, TensorSpec]:
    tensors = _attention_tensors(hidden_size, layer.attention)
    tensors["post_attention_layernorm.weight"] = TensorSpec("post_attention_layernorm.weight", (hidden_size,))
    if layer.mlp is not None:
        tensors |= _mlp_tensors("mlp" if layer.experts is None else "mlp.shared_experts", hidden_size, layer.mlp)
    if layer.experts is not None:
        tensors |= _experts_tensors(hidden_size, layer.experts)
    if layer.output_norms:  # the usual name of the MLP's input norm then goes to attention's output norm
        tensors["attention_output_norm.weight"] = tensors["post_attention_layernorm.weight"]
        tensors["post_attention_layernorm.weight"] = TensorSpec("pre_feedforward_layernorm.weight", (hidden_size,))
        tensors["mlp_output_norm.weight"] = TensorSpec("post_feedforward_layernorm.weight", (hidden_size,))
    return tensors


def _attention_tensors(hidden_size: int, spec: AttentionSpec) -> dict[str, TensorSpec]:
    query_size = spec.num_heads * spec.head_dim
    kv_size = spec.num_kv_heads * spec.head_dim

    def projection(module: str, shape: tuple[int, int], split_axis: int) -> TensorSpec:
        return TensorSpec(f"self_attn.{module}.weight", shape, split_axis, split_unit=spec.head_dim, adaptable=True)

    tensors = {
        "input_layernorm.weight": TensorSpec("input_layernorm.weight", (hidden_size,)),
        "q_proj.weight": projection("q_proj", (query_size, hidden_size), _OUTPUTS),
        "k_proj.weight": projection("k_proj", (kv_size, hidden_size), _OUTPUTS),
        "v_proj.weight": projection("v_proj", (kv_size, hidden_size), _OUTPUTS),
        "o_proj.weight": projection("o_proj", (hidden_size, query_size), _INPUTS),
    }
    if spec.qk_norm:
        tensors["q_norm.weight"] = TensorSpec("self_attn.q_norm.weight", (spec.head_dim,))
        tensors["k_norm.weight"] = TensorSpec("self_attn.k_norm.weight", (spec.head_dim,))
    if spec.sink_logits:
        tensors["sink_logits"] = TensorSpec("self_attn.sinks", (spec.num_heads,), _OUTPUTS)
    return tensors


def _mlp_tensors(module: str, hidden_size: int, spec: MlpSpec) -> dict[str, TensorSpec]:
    inward, outward = (spec.width, hidden_size), (hidden_size, spec.width)
    return {
        "gate_proj.weight": TensorSpec(f"{module}.gate_proj.weight", inward, _OUTPUTS, adaptable=True),
        "up_proj.weight": TensorSpec(f"{module}.up_proj.weight", inward, _OUTPUTS, adaptable=True),
        "down_proj.weight": TensorSpec(f"{module}.down_proj.weight", outward, _INPUTS, adaptable=True),
    }


def _experts_tensors(hidden_size: int, spec: ExpertsSpec) -> dict[str, TensorSpec]:
    tensors = {"router.weight": TensorSpec("mlp.gate.weight", (spec.num_experts, hidden_size))}
    if spec.sigmoid:
        tensors["choice_bias"] = TensorSpec("mlp.gate.e_score_correction_bias", (spec.num_experts,))
    for key, tensor in _mlp_tensors(f"mlp.experts.{EXPERT}", hidden_size, spec.mlp).items():
        tensors[f"experts.{key}"] = replace(tensor, num_experts=spec.num_experts, adaptable=False)
    return tensors


def _bias_of(weight: TensorSpec) -> TensorSpec:
    """A bias has a number for each output, so it is split only if the outputs are."""
    is_in_module = weight.name.endswith(".weight")
    return replace(
        weight,
        name=weight.name.removesuffix(".weight") + (".bias" if is_in_module else "_bias"),
        shape=(weight.shape[_OUTPUTS],),
        split_axis=_OUTPUTS if weight.split_axis == _OUTPUTS else None,
        transposed=False,
        adaptable=False,
    )
