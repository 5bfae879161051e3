"""The native kernels' ops, packed as native/engine.h declares them.

An op carries every shape that it needs. It holds raw addresses, so whatever it points to must outlive it.
"""

import struct
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

from ...model.spec import SILU, ExpertsSpec, GateSpec
from ..base import Norm, Recurrence
from .packing import PackedLowRank, PackedMatrix

_OP = struct.Struct("10Pq4i2f11if4f6if0P4P7i0PP4i0P3P2i0P")


class Kind(IntEnum):
    """`Kind` of engine.h."""

    ANGLES = 0
    EMBED = 1
    LINEAR = 2
    GATED_LINEAR = 3
    ADD_LINEAR = 4
    APPEND = 5
    ATTEND = 6
    KEEP = 7
    LOOKUP = 8
    COPY = 9
    ADD = 10
    ROUTE = 11
    GATED_EXPERTS = 12
    EXPERTS = 13
    MIX = 14
    BY_HEAD = 15
    BY_ADAPTER = 16
    NORM = 17
    MULTIPLY_GATED = 18
    MULTIPLY_SIGMOID = 19
    ROTATE = 20
    APPEND_LATENT = 21
    RECUR = 22
    SKETCH = 23


class AttentionShape(NamedTuple):
    """`Attention` of engine.h."""

    num_heads: int = 0
    num_kv_heads: int = 0
    head_dim: int = 0
    rope: int = 0  # as `_native.add_rope` numbered it
    window: int = 0
    sink_tokens: int = 0
    group: int = 0
    latent_width: int = 0
    value_norm: bool = False
    sparse_blocks: int = 0
    latest_blocks: int = 0
    score_divisor: float = 0.0


class KvLayer(NamedTuple):
    """What an op that writes or reads KV knows of its layer."""

    shape: AttentionShape
    offset: int = 0  # where the layer starts in a block, in bytes
    statistics: Tensor | None = None  # its part of `Codec.statistics`, if KV is quantized
    sketches: Tensor | None = None  # as native/sketches.h lays them out, if any attention reads it sparsely


class StateLayer(NamedTuple):
    """What an op that updates a recurrent state knows of its layer."""

    recurrence: Recurrence
    factors: Tensor
    first_head: int  # among a sequence's states
    head_size: int  # in floats


class Adapted(NamedTuple):
    """What a product knows of the adapters that change its matrix."""

    low_rank: PackedLowRank
    inputs: Tensor  # each row times its adapter's `a`


_NO_LAYER = KvLayer(AttentionShape())


def pack_op(
    kind: Kind,
    x: Tensor | None = None,
    out: Tensor | None = None,
    *,
    matrix: PackedMatrix | None = None,
    norm: Norm | None = None,
    key_norm: Norm | None = None,
    layer: KvLayer = _NO_LAYER,
    vocab_size: int = 0,
    scale: float = 1.0,
    bias: Tensor | None = None,
    gate: GateSpec = SILU,
    router: ExpertsSpec | None = None,
    expert_scales: Tensor | None = None,
    log_totals: Tensor | None = None,
    adapted: Adapted | None = None,
    state: StateLayer | None = None,
) -> bytes:
    """`Op` of engine.h, field by field. A key norm takes the eps of `norm`, which is then the queries'."""
    return _OP.pack(
        _address(x),
        _address(out),
        _address(matrix.panels) if matrix else 0,
        _address(matrix.bias if matrix else bias),
        _address(norm.weight) if norm else 0,
        _address(key_norm.weight) if key_norm else 0,
        _address(layer.statistics),
        _address(expert_scales),
        _address(log_totals),
        _address(layer.sketches),
        layer.offset,
        kind,
        0 if x is None else x.shape[1],
        0 if out is None else out.shape[1],
        vocab_size,
        norm.eps if norm else 0.0,
        scale,
        *layer.shape,
        gate.slope,
        gate.cubic,
        gate.limit,
        gate.up_offset,
        *_router_fields(router),
        *_delta_net_fields(state),
        *_storage_fields(matrix),
        *_low_rank_fields(adapted),
    )


def _storage_fields(matrix: PackedMatrix | None) -> tuple[int, ...]:
    """`Storage` of engine.h."""
    if matrix is None:
        return (0,) * 5
    if matrix.format is None:
        return 0, matrix.depth, 0, 0, 0
    return _address(matrix.input_order), matrix.depth, matrix.format.bits, matrix.format.floating, matrix.group_size


def _low_rank_fields(adapted: Adapted | None) -> tuple[int, ...]:
    """`LowRank` of engine.h."""
    if adapted is None:
        return (0,) * 5
    low_rank, inputs = adapted
    return *map(_address, (inputs, low_rank.panels, low_rank.first_inputs)), inputs.shape[1], low_rank.depth


def _router_fields(spec: ExpertsSpec | None) -> tuple[float, ...]:
    """`Router` of engine.h."""
    if spec is None:
        return (0,) * 7
    counts = (spec.num_experts, spec.num_chosen, spec.num_groups, spec.num_chosen_groups)
    return (*counts, spec.sigmoid, spec.normalizes, spec.scale)


def _delta_net_fields(layer: StateLayer | None) -> tuple[int, ...]:
    """`DeltaNet` of engine.h."""
    if layer is None:
        return (0,) * 11
    recurrence = layer.recurrence
    spec = recurrence.spec
    addresses = map(_address, (recurrence.conv, recurrence.log_rates, recurrence.decay_biases, layer.factors))
    sizes = (spec.num_key_heads, spec.num_value_heads, spec.key_dim, spec.value_dim, spec.conv_width)
    return (*addresses, *sizes, layer.first_head, layer.head_size)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
