"""A model's spec, from a preset or from its config.json alone, and how many weights its tensor table comes to."""

from collections.abc import Iterator
from pathlib import Path

from ...engine import defaults
from ...engine.config import Config
from ...engine.errors import RequestError
from ...engine.kv.layout import DTYPE_BYTES, KvLayout
from ...engine.model.shard import Shard
from ...engine.model.spec import ModelSpec
from ...engine.model.tensors import EMBEDDING, HEAD, OWN_EMBEDDING, TensorSpec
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
    return shard.model.tensors.outer[HEAD].num_elements(shard.rank, shard.num_ranks)


def weight_bytes(layout: KvLayout) -> int:
    """The weights of rank 0, which has the whole embedding and head."""
    shard = layout.shard
    table = shard.model.tensors
    embeddings = [tensors[OWN_EMBEDDING] for tensors in table.layers if OWN_EMBEDDING in tensors]
    if not shard.model.tied_head:
        embeddings.append(table.outer[EMBEDDING])
    count = num_layer_weights(shard) + num_head_weights(shard)
    count += sum(embedding.num_elements(shard.rank, shard.num_ranks) for embedding in embeddings)
    return count * DTYPE_BYTES[layout.dtype]


def layout_of(spec: ModelSpec, config: Config) -> KvLayout:
    """Rank 0's blocks. `dtype: auto` is 16 bits on every backend but the reference."""
    narrowed = spec.narrowed(config.kv.window, config.kv.sink_tokens)
    shard = Shard.of(narrowed, num_ranks=config.tensor_parallel)
    dtype = "bfloat16" if config.dtype == "auto" else config.dtype
    return KvLayout(shard, dtype, config.kv.block_size or defaults.BLOCK_SIZE, config.kv.dtype)
