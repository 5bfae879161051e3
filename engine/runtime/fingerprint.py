"""The fingerprint of a rank's KV: equal on two workers exactly when their blocks are interchangeable.

Block keys are rooted in it, so it names everything in users' disk caches. A change to the JSON below, even to the order
of its keys, silently empties those caches. That is why the JSON is written out here, and derived from no dataclass.
A new feature must add an entry if it changes KV, and must add it only when the feature is used.
"""

import hashlib
import json
from dataclasses import replace

from ..backends.codec import Codec
from ..kv.layout import KvLayout
from ..model.formats import Scheme
from ..model.shard import Shard
from ..model.spec import SILU, AttentionSpec, DeltaNetSpec, ExpertsSpec, GateSpec, LatentSpec, LayerSpec, ModelSpec

_QUANTIZED_ARITHMETIC = 1  # it must change with the quantizer, and with how any kernel multiplies quantized weights
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def fingerprint(
    weights_identity: str | int, layout: KvLayout, kv_format: str, calibration_token_ids: tuple[int, ...]
) -> bytes:
    """`kv_format` is the backend's. The calibration's tokens count only if KV is quantized."""
    layout_entry: dict[str, object] = {
        "spec": _shard_entry(layout.shard),
        "dtype": layout.dtype,
        "block_size": layout.block_size,
        "kv_dtype": layout.kv_dtype,
    }
    if layout.num_groups > 1:
        layout_entry["places"] = layout.places
    if len(layout.shard.layers) < len(layout.shard.model.layers):
        layout_entry["stage"] = [layout.shard.layers.start, layout.shard.layers.stop]
    entries: list[object] = [weights_identity, layout_entry, kv_format, layout.shard.num_ranks]
    if layout.quantized:
        entries += [Codec.VERSION, calibration_token_ids]
    return hashlib.sha256(json.dumps(entries).encode()).digest()


def kv_kind(weights_identity: str | int, layout: KvLayout, kv_format: str) -> bytes:
    """What the fingerprint would be if one rank held the whole model. No cache is named by it."""
    whole = replace(layout, shard=Shard.of(layout.shard.model))
    return fingerprint(weights_identity, whole, kv_format, calibration_token_ids=())


def _shard_entry(shard: Shard) -> dict[str, object]:
    """One layer's entry stands for all, unless they differ in more than their windows."""
    first, *others = (_layer_entry(shard, layer) for layer in range(len(shard.layers)))
    if all(other == first for other in others):
        return first
    return first | {"later_layers": others}


def _layer_entry(shard: Shard, layer: int) -> dict[str, object]:
    """The model's settings, with one layer's sizes as this rank holds them."""
    model = shard.model
    spec = shard.layer_specs[layer]
    tensors = model.tensors.layers[shard.layers[layer]]
    attention = spec.attention if isinstance(spec.attention, AttentionSpec) else shard.attentions[0]
    return {
        "vocab_size": model.vocab_size,
        "max_positions": model.max_positions,
        "hidden_size": model.hidden_size,
        "intermediate_size": spec.mlp.width if spec.mlp else None,
        "num_heads": attention.num_heads,
        "num_kv_heads": attention.num_kv_heads,
        "head_dim": attention.head_dim,
        "windows": [each.window for each in shard.attentions],
        "norm_eps": model.norm_eps,
        "rope_frequencies": attention.rope.frequencies,
        "rope_scale": attention.rope.scale,
        "qk_norm": attention.qk_norm,
        "biased": [projection for projection in _PROJECTIONS if f"{projection}.bias" in tensors],
        "tied_head": model.tied_head,
        "dtype": model.dtype,
        "sink_tokens": attention.sink_tokens,
    } | _optional_entries(model, spec, attention)


def _optional_entries(model: ModelSpec, spec: LayerSpec, attention: AttentionSpec) -> dict[str, object]:
    """Each setting has its value here, and then the value that leaves it out."""
    settings: dict[str, tuple[object, object]] = {
        "embedding_scale": (model.embedding_scale, 1),
        "scheme": (model.scheme and _scheme_entry(model.scheme), None),
        "norm_offset": (model.norm_offset, 0),
        "num_partial_dims": (attention.rope.num_partial_dims, None),
        "score_scale": (attention.score_scale, None),
        "sink_logits": (attention.sink_logits, False),
        "gates": ([_gate_entry(mlp.gate) for mlp in spec.mlps if mlp.gate != SILU], []),
        "experts": (spec.experts and _experts_entry(spec.experts), None),
        "output_norms": (spec.output_norms, False),
        "branch_scale": (spec.branch_scale, 1),
        "value_norm": (attention.value_norm, False),
        "values_from_keys": (attention.values_from_keys, False),
        "attention_gate": (attention.output_gate, False),
        "reads_kv_of": (attention.reads_kv_of, None),
        "latent": (attention.latent and _latent_entry(attention.latent), None),
        "delta_net": (_delta_net_entry(spec.attention) if isinstance(spec.attention, DeltaNetSpec) else None, None),
        "mlp_gate": (any(mlp.output_gate for mlp in spec.mlps), False),
        "own_input": (spec.own_input and [spec.own_input.width, _gate_entry(spec.own_input.gate)], None),
        "output_scale": (spec.output_scale, False),
    }
    return {name: value for name, (value, unused) in settings.items() if value != unused}


def _scheme_entry(scheme: Scheme) -> list[object]:
    return [_QUANTIZED_ARITHMETIC, scheme.method, scheme.format.value, scheme.group_sizes]


def _gate_entry(gate: GateSpec) -> dict[str, object]:
    return {"slope": gate.slope, "cubic": gate.cubic, "limit": gate.limit, "up_offset": gate.up_offset}


def _experts_entry(spec: ExpertsSpec) -> dict[str, object]:
    return {
        "width": spec.mlp.width,
        "num_experts": spec.num_experts,
        "num_chosen": spec.num_chosen,
        "normalizes": spec.normalizes,
        "scale": spec.scale,
        "sigmoid": spec.sigmoid,
        "num_groups": spec.num_groups,
        "num_chosen_groups": spec.num_chosen_groups,
        "expert_scales": spec.expert_scales,
        "own_norms": spec.own_norms,
    }


def _latent_entry(spec: LatentSpec) -> list[object]:
    return [spec.width, spec.query_rank, spec.plain_dim, spec.output_dim, spec.adjacent_pairs]


def _delta_net_entry(spec: DeltaNetSpec) -> list[object]:
    return [spec.num_key_heads, spec.num_value_heads, spec.key_dim, spec.value_dim, spec.conv_width]
