"""The tensors of each kind of layer spec, under the names that most checkpoints give them, counted from the layer's.

Projections into the heads and into an MLP are split among ranks by their outputs, and those back to the hidden size
by their inputs. So a rank needs nothing from the others until it adds to the residual.
"""

from dataclasses import replace

from ..spec import AttentionSpec, DeltaNetSpec, ExpertsSpec, LatentSpec, LayerSpec, MlpSpec
from ..tensors import EXPERT, OWN_EMBEDDING, Rows, TensorSpec
from .stored import fused, stacked_experts

QKV_PROJECTIONS = ("q_proj", "k_proj", "v_proj")
ATTENTION_PROJECTIONS = (*QKV_PROJECTIONS, "o_proj")
MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
DELTA_NET_PROJECTIONS = ("delta_net.q", "delta_net.k", "delta_net.v", "delta_net.z", "delta_net.b", "delta_net.a")
EXPERT_PROJECTIONS = ("router", "experts.gate_proj", "experts.up_proj", "experts.down_proj")

_OUTPUTS, _INPUTS = 0, 1  # the axes of a projection's weight


def layer_tensors(hidden_size: int, layer: LayerSpec) -> dict[str, TensorSpec]:
    tensors = {
        "input_layernorm.weight": _norm("input_layernorm", hidden_size),
        "post_attention_layernorm.weight": _norm("post_attention_layernorm", hidden_size),
    }
    if isinstance(layer.attention, DeltaNetSpec):
        tensors |= _delta_net_tensors(hidden_size, layer.attention)
    elif layer.attention.latent is not None:
        tensors |= _latent_tensors(hidden_size, layer.attention, layer.attention.latent)
    else:
        tensors |= _attention_tensors(hidden_size, layer.attention)
    if layer.mlp is not None:
        tensors |= _mlp_tensors(_mlp_module(layer.mlp, layer.experts), hidden_size, layer.mlp)
    if layer.experts is not None:
        tensors |= _experts_tensors(hidden_size, layer.experts)
    if layer.output_norms:  # the usual name of the MLP's input norm then goes to attention's output norm
        tensors["attention_output_norm.weight"] = tensors["post_attention_layernorm.weight"]
        tensors["post_attention_layernorm.weight"] = _norm("pre_feedforward_layernorm", hidden_size)
        tensors["mlp_output_norm.weight"] = _norm("post_feedforward_layernorm", hidden_size)
    if layer.own_input is not None:
        width = layer.own_input.width
        tensors["own_input.gate.weight"] = _projection("per_layer_input_gate", width, hidden_size)
        tensors["own_input.down.weight"] = _projection("per_layer_projection", hidden_size, width)
        tensors["own_input.output_norm.weight"] = _norm("post_per_layer_input_norm", hidden_size)
    if layer.output_scale:
        tensors["output_scale"] = TensorSpec("layer_scalar", (1,))
    return tensors


def _norm(module: str, size: int) -> TensorSpec:
    return TensorSpec(f"{module}.weight", (size,))


def _projection(module: str, outputs: int, inputs: int, split_axis: int | None = None, unit: int = 1) -> TensorSpec:
    return TensorSpec(f"{module}.weight", (outputs, inputs), split_axis, unit, adaptable=True)


def _attention_tensors(hidden_size: int, spec: AttentionSpec) -> dict[str, TensorSpec]:
    dim = spec.head_dim

    def into_heads(module: str, num_heads: int) -> TensorSpec:
        return _projection(f"self_attn.{module}", num_heads * dim, hidden_size, _OUTPUTS, dim)

    queries = into_heads("q_proj", spec.num_heads)
    tensors = {
        "q_proj.weight": queries,
        "o_proj.weight": _projection("self_attn.o_proj", hidden_size, spec.num_heads * dim, _INPUTS, dim),
    }
    if spec.reads_kv_of is None:
        tensors["k_proj.weight"] = into_heads("k_proj", spec.num_kv_heads)
        tensors["v_proj.weight"] = into_heads("k_proj" if spec.values_from_keys else "v_proj", spec.num_kv_heads)
    if spec.qk_norm:
        tensors["q_norm.weight"] = _norm("self_attn.q_norm", dim)
    if spec.qk_norm and spec.reads_kv_of is None:
        tensors["k_norm.weight"] = _norm("self_attn.k_norm", dim)
    if spec.sink_logits:
        tensors["sink_logits"] = TensorSpec("self_attn.sinks", (spec.num_heads,), _OUTPUTS)
    if spec.output_gate:  # each head's gate follows its query
        tensors["q_proj.weight"] = replace(queries, rows=Rows(0, dim, 2 * dim))
        tensors["attention_gate.weight"] = replace(queries, rows=Rows(dim, dim, 2 * dim))
    return tensors


def _latent_tensors(hidden_size: int, spec: AttentionSpec, latent: LatentSpec) -> dict[str, TensorSpec]:
    num_heads = spec.num_heads
    query_dim = latent.plain_dim + spec.head_dim - latent.width
    expanded_dim = latent.plain_dim + latent.output_dim
    query_module = "self_attn.q_b_proj" if latent.query_rank else "self_attn.q_proj"
    query_inputs = latent.query_rank or hidden_size
    output_dim = latent.output_dim
    expansion = _projection("self_attn.kv_b_proj", num_heads * expanded_dim, latent.width, _OUTPUTS, expanded_dim)
    tensors = {
        "q_proj.weight": _projection(query_module, num_heads * query_dim, query_inputs, _OUTPUTS, query_dim),
        "kv_a_proj.weight": _projection("self_attn.kv_a_proj_with_mqa", spec.head_dim, hidden_size),
        "kv_a_norm.weight": _norm("self_attn.kv_a_layernorm", latent.width),
        "kv_b_proj.weight": replace(expansion, adaptable=False),  # it is never applied as it is stored
        "o_proj.weight": _projection("self_attn.o_proj", hidden_size, num_heads * output_dim, _INPUTS, output_dim),
    }
    if latent.query_rank:
        tensors["q_a_proj.weight"] = _projection("self_attn.q_a_proj", latent.query_rank, hidden_size)
        tensors["q_a_norm.weight"] = _norm("self_attn.q_a_layernorm", latent.query_rank)
    return tensors


def _delta_net_tensors(hidden_size: int, spec: DeltaNetSpec) -> dict[str, TensorSpec]:
    sizes = dict(zip(DELTA_NET_PROJECTIONS, spec.projection_sizes, strict=True))
    q, k, v, z, b, a = DELTA_NET_PROJECTIONS
    units = {q: spec.key_dim, k: spec.key_dim, v: spec.value_dim, z: spec.value_dim, b: 1, a: 1}
    modules = {z: "in_proj_z", b: "in_proj_b", a: "in_proj_a"}
    convolved = fused("linear_attn.conv1d.weight", {key: sizes[key] for key in (q, k, v)})
    tensors = {
        "delta_net.out.weight": _projection("linear_attn.out_proj", hidden_size, sizes[v], _INPUTS, spec.value_dim),
        "delta_net.log_rates": TensorSpec("linear_attn.A_log", (spec.num_value_heads,), _OUTPUTS),
        "delta_net.decay_biases": TensorSpec("linear_attn.dt_bias", (spec.num_value_heads,), _OUTPUTS),
        "delta_net.norm": _norm("linear_attn.norm", spec.value_dim),
    }
    for key, size in sizes.items():
        weight = _projection(f"linear_attn.{modules.get(key, 'in_proj_qkv')}", size, hidden_size, _OUTPUTS, units[key])
        if conv := convolved.get(key):
            weight = replace(weight, rows=conv.rows)
            shape = (size, 1, spec.conv_width)
            tensors[f"{key}.conv"] = TensorSpec(conv.name, shape, _OUTPUTS, units[key], rows=conv.rows)
        tensors[f"{key}.weight"] = weight
    return tensors


def _mlp_module(spec: MlpSpec, experts: ExpertsSpec | None) -> str:
    if experts is None or experts.own_norms:
        return "mlp"
    return "mlp.shared_expert" if spec.output_gate else "mlp.shared_experts"


def _mlp_tensors(module: str, hidden_size: int, spec: MlpSpec) -> dict[str, TensorSpec]:
    tensors = {
        "gate_proj.weight": _projection(f"{module}.gate_proj", spec.width, hidden_size, _OUTPUTS),
        "up_proj.weight": _projection(f"{module}.up_proj", spec.width, hidden_size, _OUTPUTS),
        "down_proj.weight": _projection(f"{module}.down_proj", hidden_size, spec.width, _INPUTS),
    }
    if spec.output_gate:
        tensors["mlp_gate.weight"] = _projection(f"{module}_gate", 1, hidden_size)
    return tensors


def _experts_tensors(hidden_size: int, spec: ExpertsSpec) -> dict[str, TensorSpec]:
    tensors = {"router.weight": TensorSpec("mlp.gate.weight", (spec.num_experts, hidden_size))}
    stacked = stacked_experts("mlp.experts", spec)
    for key, of_one in _mlp_tensors(f"mlp.experts.{EXPERT}", hidden_size, spec.mlp).items():
        tensor = replace(of_one, num_experts=spec.num_experts, adaptable=False)
        place = stacked[f"experts.{key.removesuffix('.weight')}"]
        tensors[f"experts.{key}"] = replace(tensor, otherwise=replace(tensor, **place._asdict()))
    if spec.sigmoid:
        tensors["choice_bias"] = TensorSpec("mlp.gate.e_score_correction_bias", (spec.num_experts,))
    if spec.expert_scales:
        tensors["expert_scales"] = TensorSpec("router.per_expert_scale", (spec.num_experts,))
    if spec.own_norms:
        tensors["router_norm"] = TensorSpec("router.scale", (hidden_size,))
        tensors["experts_input_norm.weight"] = _norm("pre_feedforward_layernorm_2", hidden_size)
        tensors["experts_output_norm.weight"] = _norm("post_feedforward_layernorm_2", hidden_size)
        tensors["dense_output_norm.weight"] = _norm("post_feedforward_layernorm_1", hidden_size)
    return tensors


def own_input_sources(vocab_size: int, hidden_size: int, rows: Rows) -> dict[str, TensorSpec]:
    """A layer's part of tensors that lie outside the layers."""
    width = rows.length
    return {
        OWN_EMBEDDING: TensorSpec(
            "model.embed_tokens_per_layer.weight", (width, vocab_size), rows=rows, transposed=True
        ),
        "own_input.up.weight": TensorSpec(
            "model.per_layer_model_projection.weight", (width, hidden_size), rows=rows, adaptable=True
        ),
        "own_input.norm.weight": _norm("model.per_layer_projection_norm", width),
    }


def bias_of(weight: TensorSpec) -> TensorSpec:
    """A bias has a number for each output, so it is split only if the outputs are."""
    is_in_module = weight.name.endswith(".weight")
    return replace(
        weight,
        name=weight.name.removesuffix(".weight") + (".bias" if is_in_module else "_bias"),
        shape=(weight.shape[_OUTPUTS],),
        split_axis=_OUTPUTS if weight.split_axis == _OUTPUTS else None,
        transposed=False,
        adaptable=False,
        otherwise=None,
    )
