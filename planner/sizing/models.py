"""A model's spec, from a preset or from its config.json alone, and how many weights its tensor table comes to."""

from collections.abc import Iterator
from pathlib import Path

from ...engine import defaults
from ...engine.config import Config
from ...engine.errors import RequestError
from ...engine.kv.layout import DTYPE_BYTES, KvLayout
from ...engine.model.formats import Scheme
from ...engine.model.shard import Shard, as_configured
from ...engine.model.spec import ModelSpec
from ...engine.model.tensors import EMBEDDING, HEAD, OWN_EMBEDDING, TensorSpec
from ...engine.step import RunnerInfo
from .presets import PRESETS


def find_preset(name: str) -> ModelSpec:
    if name.lower() not in PRESETS:
        raise RequestError(f"{name!r} is no preset, folder or hub id; the presets are {', '.join(PRESETS)}")
    return PRESETS[name.lower()]


def find_spec(model: str, revision: str | None = None) -> ModelSpec:
    """`model` is a preset, a folder or a hub id."""
    if not Path(model).expanduser().is_dir() and "/" not in model:  # a hub id has its owner's name in front
        return find_preset(model)
    from ...engine.model.checkpoint import read_config  # this import takes seconds, which a preset need not wait
    from ...engine.model.files import ModelFiles

    _, spec = read_config(ModelFiles.resolve(model, revision))
    return spec


def info_of(layout: KvLayout, config: Config, device: str, num_blocks: int) -> RunnerInfo:
    """What a runner with that pool would say of itself, but for its names."""
    model = layout.shard.model
    return RunnerInfo(
        backend="",
        fingerprint=b"",
        num_blocks=num_blocks,
        block_size=layout.block_size,
        max_batch=defaults.max_batch(config, device),
        chunk_tokens=defaults.chunk_tokens(config, device),
        window=model.window,
        sink_tokens=model.sink_tokens,
        num_groups=layout.num_groups,
        group_window=layout.group_window,
        num_state_blocks=layout.num_state_blocks,
        num_layers=len(layout.shard.layers),
        num_residual_blocks=layout.num_residual_blocks(layout.dtype),
        chosen_share=model.chosen_share,
        num_stages=config.pipeline_parallel,
    )


def num_layer_weights(shard: Shard) -> int:
    """The weights of the layers' matrices. Norms and biases are too few to count."""
    return sum(tensor.num_elements(shard.rank, shard.num_ranks) for tensor in _layer_matrices(shard))


def num_expert_weights(shard: Shard) -> int:
    """The part of those that a token meets only if it chooses to."""
    experts = (tensor for tensor in _layer_matrices(shard) if tensor.num_experts)
    return sum(tensor.num_elements(shard.rank, shard.num_ranks) for tensor in experts)


def _layer_matrices(shard: Shard) -> Iterator[TensorSpec]:
    for layer in shard.layers:
        for key, tensor in shard.model.tensors.layers[layer].items():
            if len(tensor.shape) > 1 and key != OWN_EMBEDDING:
                yield tensor


def num_head_weights(shard: Shard) -> int:
    if not shard.is_last_stage:
        return 0
    return shard.model.tensors.outer[HEAD].num_elements(shard.rank, shard.num_ranks)


def weight_bytes(layout: KvLayout) -> int:
    """The weights of a stage's first rank, which has the whole of any embedding and head."""
    shard = layout.shard
    layers = [shard.model.tensors.layers[index] for index in shard.layers]
    embeddings = [tensors[OWN_EMBEDDING] for tensors in layers if OWN_EMBEDDING in tensors]
    is_head_too = shard.model.tied_head and shard.is_last_stage
    if shard.is_first_stage and not is_head_too:
        embeddings.append(shard.model.tensors.outer[EMBEDDING])
    count = num_head_weights(shard) + sum(table.num_elements(shard.rank, shard.num_ranks) for table in embeddings)
    return round(layer_weight_bytes(layout) + count * head_number_bytes(layout))


def layer_weight_bytes(layout: KvLayout) -> float:
    num_experts = num_expert_weights(layout.shard)
    num_others = num_layer_weights(layout.shard) - num_experts
    scheme = layout.shard.model.scheme
    only_experts = scheme is not None and scheme.method == "mxfp4"
    other_bytes = _number_bytes(layout, None if only_experts else scheme)
    return num_experts * expert_number_bytes(layout) + num_others * other_bytes


def expert_number_bytes(layout: KvLayout) -> float:
    return _number_bytes(layout, layout.shard.model.scheme)


def head_number_bytes(layout: KvLayout) -> float:
    scheme = layout.shard.model.scheme
    return _number_bytes(layout, scheme and scheme.of_embeddings)


def _number_bytes(layout: KvLayout, scheme: Scheme | None) -> float:
    return DTYPE_BYTES[layout.dtype] if scheme is None else scheme.bytes_per_weight


def stage_layouts(spec: ModelSpec, config: Config) -> list[KvLayout]:
    """The blocks of each stage's first rank. `dtype: auto` is 16 bits on every backend but the reference."""
    model = as_configured(spec, config)
    num_stages = config.pipeline_parallel
    shards = [Shard.of(model, 0, config.tensor_parallel, stage, num_stages) for stage in range(num_stages)]
    dtype = "bfloat16" if config.dtype == "auto" else config.dtype
    return [KvLayout(shard, dtype, config.kv.block_size or defaults.BLOCK_SIZE, config.kv.dtype) for shard in shards]


def layout_of(spec: ModelSpec, config: Config) -> KvLayout:
    """That of the stage with the largest blocks, whose pool fills first."""
    return max(stage_layouts(spec, config), key=lambda layout: (layout.block_bytes, weight_bytes(layout)))
