"""GPUs by their data sheets, and what those suggest for a worker. All of it is an estimate: none was measured."""

from dataclasses import dataclass

from msgspec.structs import replace

from ...engine import defaults
from ...engine.config import Config
from ...engine.errors import RequestError, StartError
from ...engine.kv.layout import DTYPE_BYTES, KvLayout
from ...engine.model.spec import ModelSpec
from ...engine.scheduling.cost import StepCost
from ..simulator.machine import Machine
from .models import (
    expert_number_bytes,
    head_number_bytes,
    info_of,
    layer_weight_bytes,
    layout_of,
    num_expert_weights,
    num_head_weights,
    num_layer_weights,
    stage_layouts,
    weight_bytes,
)

# The assumed shares of each peak that real kernels reach, and the assumed fixed costs.
_MEMORY_SHARE = 0.75
_MATRIX_SHARE = 0.6
_ATTENTION_SHARE = 0.4
_LINK_SHARE = 0.7
_LAYER_MS = 0.02  # a layer's small kernels
_RECURRENCE_MS = 0.001  # for a token in one DeltaNet, which takes its tokens one after another
_ALL_REDUCE_MS = 0.015
_CONNECT_MS = 1000.0  # for a pair's communicator
_LOGIT_BYTES = 32  # held and passed over, for each logit that is sampled


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_gib: float  # as the driver reports it, which is less than the label says
    memory_gb_s: float
    tflops: float  # dense, in 16 bits
    link_gb_s: float  # to another GPU, one way

    @property
    def accelerator(self) -> str | None:
        """Ray's name for it. Ray does not tell consumer cards apart."""
        return None if self.name.startswith("rtx") else self.name.partition("-")[0].upper()


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("rtx-4090", 23, 1008, 165, 32),
        Gpu("rtx-5090", 31, 1792, 209, 64),
        Gpu("l4", 22, 300, 121, 32),
        Gpu("l40s", 44, 864, 362, 32),
        Gpu("a100-40gb", 39, 1555, 312, 300),
        Gpu("a100", 79, 2039, 312, 300),
        Gpu("h20", 95, 4000, 148, 450),
        Gpu("h100", 79, 3350, 989, 450),
        Gpu("h200", 139, 4800, 989, 450),
        Gpu("b200", 178, 8000, 2250, 900),
    )
}


def find_gpu(name: str) -> Gpu:
    if name.lower() not in GPUS:
        raise RequestError(f"there is no data sheet for {name!r}; there are for {', '.join(GPUS)}")
    return GPUS[name.lower()]


def pool_bytes(layout: KvLayout, config: Config, memory_bytes: float) -> int:
    """What `kv.memory: auto` would find left of one rank's GPU memory. It is negative if the weights do not fit."""
    model = layout.shard.model
    num_rows = defaults.max_batch(config, "cuda")
    num_tokens = num_rows + defaults.chunk_tokens(config, "cuda")
    mlp_width = max(sum(mlp.width for mlp in layer.mlps) for layer in layout.shard.layer_specs)
    activation_bytes = num_tokens * (4 * model.hidden_size + 3 * mlp_width) * DTYPE_BYTES[layout.dtype]
    logit_bytes = num_rows * model.vocab_size * _LOGIT_BYTES
    usable_bytes = int(memory_bytes * config.kv.gpu_memory_utilization)
    unseen_bytes = defaults.UNSEEN_GPU_BYTES + sum(defaults.gpu_link_bytes(layout.block_bytes, config))
    return usable_bytes - weight_bytes(layout) - activation_bytes - logit_bytes - unseen_bytes


def step_cost(layout: KvLayout, gpu: Gpu) -> StepCost:
    """Bytes over bandwidth plus operations over throughput, for a stage's first rank."""
    shard = layout.shard
    number_bytes = DTYPE_BYTES[layout.dtype]
    byte_ms = 1e-6 / gpu.memory_gb_s / _MEMORY_SHARE
    operation_ms = 1e-9 / gpu.tflops
    layer_weights = num_layer_weights(shard)
    expert_weights = num_expert_weights(shard)
    token_weights = layer_weights - expert_weights * (1 - shard.model.chosen_share)  # that one token meets
    head_weights = num_head_weights(shard)
    attention = _attention_cost(layout, byte_ms, operation_ms)
    num_layers = len(shard.layers)

    num_ranks = shard.num_ranks
    num_all_reduces = 2 * num_layers if num_ranks > 1 else 0
    # What each token sends over the link, on a ring.
    ring_bytes = num_all_reduces * shard.model.hidden_size * number_bytes * 2 * (num_ranks - 1) / num_ranks

    read_ms = (layer_weight_bytes(layout) + head_weights * head_number_bytes(layout)) * byte_ms
    num_logits = shard.model.vocab_size if shard.is_last_stage else 0
    sampling_ms = 2 * head_weights * operation_ms / _MATRIX_SHARE + num_logits * _LOGIT_BYTES * byte_ms
    products_ms = 2 * token_weights * operation_ms / _MATRIX_SHARE + ring_bytes / link_bytes_s(gpu) * 1000
    return StepCost(
        base_ms=read_ms + num_layers * _LAYER_MS + num_all_reduces * _ALL_REDUCE_MS,
        row_ms=sampling_ms + attention.row_ms,
        token_ms=products_ms + attention.token_ms,
        key_ms=attention.key_ms,
        pair_ms=attention.pair_ms,
        experts_ms=expert_weights * expert_number_bytes(layout) * byte_ms,
        chosen_share=shard.model.chosen_share,
    )


def _attention_cost(layout: KvLayout, byte_ms: float, operation_ms: float) -> StepCost:
    """Of all layers together."""
    row_ms = token_ms = key_ms = pair_ms = 0.0
    for layer in layout.shard.attentions:
        read_ms = layout.layer_bytes(layer) * byte_ms
        products_ms = 2 * layer.num_heads * (layer.head_dim + layer.value_dim) * operation_ms / _ATTENTION_SHARE
        if layout.group_window and layer.window:  # it is taken to have a whole window before it, whatever the context
            row_ms += layer.window * read_ms
            token_ms += layer.window * products_ms
        else:
            key_ms += read_ms
            pair_ms += products_ms
    row_ms += 2 * layout.state_bytes * byte_ms  # it is read and written
    token_ms += len(layout.shard.delta_nets) * _RECURRENCE_MS
    return StepCost(0.0, row_ms, token_ms, key_ms, pair_ms)


def memory_bytes_s(gpu: Gpu) -> float:
    return gpu.memory_gb_s * 1e9 * _MEMORY_SHARE


def link_bytes_s(gpu: Gpu) -> float:
    return gpu.link_gb_s * 1e9 * _LINK_SHARE


def estimate(spec: ModelSpec, config: Config, gpu: Gpu) -> Machine:
    """A worker with `config.num_ranks` such GPUs to itself."""
    layout = layout_of(spec, config)
    num_bytes = config.kv.memory or pool_bytes(layout, config, gpu.memory_gib * 2**30)
    if num_bytes <= 0:
        raise StartError(f"{config.model} does not fit on {config.num_ranks} of {gpu.name}: raise tensor_parallel")
    info = replace(
        info_of(layout, config, "cuda", layout.blocks_in(num_bytes)),
        backend=f"{gpu.name} (estimated)",
        fingerprint=f"{gpu.name} {config.tensor_parallel} {config.pipeline_parallel}".encode(),
    )
    block_ms = layout.block_bytes / link_bytes_s(gpu) * 1000
    cost = StepCost.mean(step_cost(stage, gpu) for stage in stage_layouts(spec, config))
    takes_turns = config.tensor_parallel > 1
    return Machine(info, cost, block_ms, spec.max_positions, connect_ms=_CONNECT_MS, takes_turns=takes_turns)
