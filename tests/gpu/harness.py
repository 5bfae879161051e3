import torch

from kvbaton.engine.backends.cuda import device
from kvbaton.engine.backends.cuda.attention import choose
from kvbaton.engine.config import Config
from kvbaton.engine.kv.layout import KvLayout
from kvbaton.engine.model.families.table import tensor_table
from kvbaton.engine.model.shard import Shard
from kvbaton.engine.model.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, RopeSpec
from kvbaton.engine.placement import Placement
from kvbaton.engine.runtime.load import load_runner
from tests.engine.harness import opened

TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}


def poisoned(num_bytes):
    """A pool in which every number is NaN, so that reading an unwritten slot shows."""
    return torch.full((num_bytes,), 0xFF, dtype=torch.uint8, device=device.DEVICE)


def load(model, **settings):
    return load_opened(opened(model), **settings)


def load_opened(
    checkpoint, *, kv=None, share=1.0, group=None, relay=None, allocate=poisoned, shared_weights=None, **settings
):
    settings = {"dtype": "float16", "max_batch": 2, "chunk_tokens": 2, "attention": "triton"} | settings
    config = Config(model=checkpoint.name, kv={"memory": "1MiB"} | (kv or {}), **settings)
    return load_runner(
        checkpoint,
        config,
        Placement("cuda", 1, share, None, group, relay=relay),
        allocate,
        shared_weights=shared_weights,
    )


def shard_of(*attentions, hidden_size=8, mlp_width=8, max_positions=8):
    """A model with a layer for each attention spec."""
    layers = tuple(LayerSpec(attention, MlpSpec(mlp_width)) for attention in attentions)
    tensors = tensor_table(8, hidden_size, layers)
    return Shard.of(ModelSpec(8, max_positions, hidden_size, layers, tensors, 1e-5, groups_layers=False))


def chosen(wanted, dtype, head_dim, block_size, kv_dtype="auto"):
    shard = shard_of(AttentionSpec(1, 1, head_dim, RopeSpec(())))
    return choose(wanted, KvLayout(shard, dtype, block_size or 32, kv_dtype), block_size)


def assert_close(actual, expected, dtype, factor=1.0):
    """Each vector along the last dimension is right to within rounding."""
    actual, expected = actual.float().cpu(), expected.float().cpu()
    assert actual.shape == expected.shape
    assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < TOLERANCES[dtype] * factor
