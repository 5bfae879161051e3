"""Drives the native kernels. The first run records the decoder's calls as a list of ops, and every run replays it.

Activations are float32 buffers that all layers share; weights and KV are bfloat16 unless quantized. The ops hold
raw addresses, so whatever they point to must live as long as this backend does.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...kv.layout import KvLayout
from ...kv.sparse import sketch_bytes
from ...model.spec import SILU, AttentionSpec, GateSpec, RopeSpec
from ...placement import Placement
from ...step import BlockId, Row, SequenceId
from ..base import Embedding, Experts, LowRank, Norm, QkNorms, Recurrence, Weight
from ..batch import Batch
from ..codec import Codec
from ..overflow import Overflow
from . import _native
from .ops import Adapted, AttentionShape, Kind, KvLayer, StateLayer, pack_op
from .packing import PackedLowRank, PackedMatrix, Packer
from .recording import Activation, Recording
from .strips import decode_strips
from .weight_memory import PrivateWeights

_MIN_CAPACITY = 512  # tokens


class CpuBackend:
    device = "cpu"
    weight_dtype = torch.bfloat16
    residual_dtype = torch.float32

    def __init__(self, layout: KvLayout, path: str, placement: Placement) -> None:
        self.name = f"cpu ({path})"
        self.kv_format = f"cpu 1 {path}"
        self._layout = layout
        self._group = placement.group
        self._num_lanes = _native.paths()[path]
        sharing = placement.sharing
        if sharing is None:
            self._engine = _native.create(path, placement.num_threads)
            self._packer = Packer(self._num_lanes, PrivateWeights())
        else:
            self._engine = _native.create(path, sharing.cores.count, sharing.cores.native)
            self._packer = Packer(self._num_lanes, sharing.weights)
        self._rope_ids = {rope: self._add_rope(rope) for rope in layout.shard.ropes}
        self._pool = torch.empty(0)
        self._overflow: Overflow | None = None
        self._sketches: dict[int, Tensor] = {}  # by layer
        self._codec: Codec | None = None
        self._low_ranks: dict[PackedMatrix, PackedLowRank] = {}
        self._recording = Recording(capacity=0)
        self._result = torch.empty(0)  # the buffer in which the recording ends
        self._logits = torch.empty(0)

    def vector(self, weight: Tensor) -> Tensor:
        return weight.float()

    def matrix(self, weight: Weight, gated: bool = False) -> PackedMatrix:
        return self._packer.pack(weight, gated)

    def attach(self, pool: Tensor, codec: Codec | None) -> None:
        self._pool = pool
        self._codec = codec
        self._recording = Recording(capacity=0)  # the next run records anew
        num_blocks, block_bytes = pool.shape
        coding = (codec.bits, codec.floating, codec.hadamard_size, *codec.clipping) if codec else ()
        _native.attach(self._engine, pool.data_ptr(), num_blocks, block_bytes, self._layout.block_size, *coding)
        self._overflow = None
        self._allocate_sketches(num_blocks)

    def attach_overflow(self, overflow: Overflow) -> None:
        self._overflow = overflow
        self._recording = Recording(capacity=0)
        file = overflow.file.fileno() if overflow.is_on_disk else -1
        _native.attach_overflow(self._engine, overflow.blocks.data_ptr(), len(overflow.blocks), file)
        self._allocate_sketches(len(self._pool) + len(overflow.blocks))

    def _allocate_sketches(self, num_blocks: int) -> None:
        """With numpy, whose zeros take no memory until they are written."""
        for layer in self._layout.sketched_layers:
            spec = self._layout.layers[layer]
            shape = (num_blocks, spec.num_kv_heads, sketch_bytes(spec.head_dim, self._layout.block_size))
            self._sketches[layer] = torch.from_numpy(np.zeros(shape, np.uint8))

    def adapt(self, low_ranks: Mapping[PackedMatrix, LowRank]) -> None:
        packer = Packer(self._num_lanes, PrivateWeights())  # whose memory goes when these do
        self._low_ranks = {matrix: packer.pack_low_rank(low_rank) for matrix, low_rank in low_ranks.items()}
        self._recording = Recording(capacity=0)

    def embed(self, step: None, embedding: Embedding[PackedMatrix]) -> Activation:
        return self._record_embedding("hidden", embedding)

    def embed_aside(self, step: None, embedding: Embedding[PackedMatrix]) -> Activation:
        return self._record_embedding("embedded", embedding)

    def resume(self, step: None, residuals: Tensor) -> Activation:
        out = self._recording.activation("hidden", residuals.shape[1])
        self._recording.add(pack_op(Kind.COPY, residuals, out.buffer))
        return out

    def norm(self, x: Activation, norm: Norm) -> Activation:
        return replace(x, norm=norm)

    def linear(self, x: Activation, matrix: PackedMatrix) -> Activation:
        out = self._recording.activation("linear", matrix.num_outputs, x.only_outputs)
        if out.buffer is x.buffer:
            out = self._recording.activation("linear of linear", matrix.num_outputs, x.only_outputs)
        self._record_product(Kind.LINEAR, x, matrix, out)
        return out

    def gated_linear(self, x: Activation, matrix: PackedMatrix, gate: GateSpec) -> Activation:
        out = self._recording.activation("gated", matrix.num_outputs, x.only_outputs)
        self._record_product(Kind.GATED_LINEAR, x, matrix, out, gate)
        return out

    def linear_by_head(self, x: Activation, matrices: PackedMatrix) -> Activation:
        num_heads = len(matrices.panels)
        out = self._recording.activation("by head", num_heads * matrices.num_outputs)
        heads_in, heads_out = x.buffer.view(-1, matrices.num_inputs), out.buffer.view(-1, matrices.num_outputs)
        layer = KvLayer(AttentionShape(num_heads))
        self._recording.add(pack_op(Kind.BY_HEAD, heads_in, heads_out, matrix=matrices, layer=layer))
        return out

    def multiply(self, x: Activation, gates: Activation, gate: GateSpec | None) -> Activation:
        kind = Kind.MULTIPLY_SIGMOID if gate is None else Kind.MULTIPLY_GATED
        self._recording.add(pack_op(kind, gates.buffer, x.buffer, gate=gate or SILU))
        return x

    def mix_experts(self, x: Activation, experts: Experts[PackedMatrix], router_x: Activation) -> Activation:
        recording = self._recording
        spec = experts.spec
        logits = recording.activation("router", spec.num_experts)
        gated = recording.activation("gated experts", spec.mlp.width, rows_per_token=spec.num_chosen)
        results = recording.activation("experts", experts.down.num_outputs, rows_per_token=spec.num_chosen)
        mixed = recording.activation("mixed", experts.down.num_outputs, x.only_outputs)
        self._record_product(Kind.LINEAR, router_x, experts.router, logits)
        bias, scales = experts.choice_bias, experts.scales
        recording.add(pack_op(Kind.ROUTE, out=logits.buffer, bias=bias, router=spec, expert_scales=scales))
        self._record_product(Kind.GATED_EXPERTS, x, experts.gate_up, gated, spec.mlp.gate)
        self._record_product(Kind.EXPERTS, gated, experts.down, results)
        recording.add(pack_op(Kind.MIX, results.buffer, mixed.buffer, router=spec))
        return mixed

    def sum_over_ranks(self, x: Activation) -> Activation:
        if self._group is not None:
            self._recording.add_all_reduce(x)
        return x

    def add(self, residual: Activation, x: Activation, scale: float = 1.0) -> Activation:
        if residual.norm is not None:
            self._recording.add(pack_op(Kind.NORM, out=residual.buffer, norm=residual.norm))
        self._recording.add(pack_op(Kind.ADD, x.buffer, residual.buffer, norm=x.norm, scale=scale))
        return replace(residual, norm=None)

    def add_linear(self, residual: Activation, x: Activation, matrix: PackedMatrix) -> Activation:
        if self._group is None or self._group.rank == 0:
            self._record_product(Kind.ADD_LINEAR, x, matrix, residual)
        else:  # the other ranks overwrite their copy of the residual, so that the sum counts it once
            self._record_product(Kind.LINEAR, x, matrix, residual)
        return self.sum_over_ranks(residual)

    def rotate_and_append(
        self, step: None, layer: int, spec: AttentionSpec, qkv: Activation, norms: QkNorms | None
    ) -> Activation:
        self._record_angles(spec)
        query_norm, key_norm = norms or (None, None)
        kv_layer = self._kv_layer(layer, spec)
        self._recording.add(pack_op(Kind.APPEND, out=qkv.buffer, norm=query_norm, key_norm=key_norm, layer=kv_layer))
        return qkv  # rotated in place: each row starts with its queries

    def rotate(self, step: None, spec: AttentionSpec, queries: Activation, norm: Norm | None) -> Activation:
        self._record_angles(spec)
        self._recording.add(pack_op(Kind.ROTATE, out=queries.buffer, norm=norm, layer=KvLayer(self._shape(spec))))
        return queries

    def append_latent(self, step: None, layer: int, spec: AttentionSpec, latents: Activation, norm: Norm) -> None:
        self._record_angles(spec)
        kv_layer = self._kv_layer(layer, spec)
        self._recording.add(pack_op(Kind.APPEND_LATENT, out=latents.buffer, norm=norm, layer=kv_layer))

    def recur(
        self, step: None, layer: int, recurrence: Recurrence, projections: Activation, factors: Activation
    ) -> Activation:
        spec = recurrence.spec
        out = self._recording.activation("attended", spec.num_value_heads * spec.value_dim)
        head_size = self._layout.head_state_bytes // torch.float32.itemsize
        state = StateLayer(recurrence, factors.buffer, self._layout.first_head_state(layer), head_size)
        self._recording.add(pack_op(Kind.RECUR, projections.buffer, out.buffer, norm=recurrence.norm, state=state))
        return out

    def attend(
        self, step: None, layer: int, spec: AttentionSpec, queries: Activation, sink_logits: Tensor | None
    ) -> Activation:
        out = self._recording.activation("attended", spec.num_heads * spec.value_dim)
        kv_layer = self._kv_layer(layer, spec)
        if spec.sparse_tokens:
            self._recording.add(pack_op(Kind.SKETCH, layer=kv_layer))
        self._recording.add(pack_op(Kind.ATTEND, queries.buffer, out.buffer, layer=kv_layer, bias=sink_logits))
        return out

    def keep_outputs(self, step: None, residual: Activation, x: Activation) -> tuple[Activation, Activation]:
        for activation in (residual, x):
            self._recording.add(pack_op(Kind.KEEP, out=activation.buffer))
        return replace(residual, only_outputs=True), replace(x, only_outputs=True)

    def snapshot(self, x: Activation) -> Tensor:
        out = self._recording.unshared_activation(width=x.buffer.shape[1])
        self._recording.add(pack_op(Kind.COPY, x.buffer, out.buffer))
        return out.buffer

    def run(self, forward: Callable[[None], Activation], batch: Batch) -> Tensor:
        num_tokens = len(batch.token_ids)
        num_outputs = len(batch.outputs)
        if num_tokens > self._recording.capacity or batch.layers != self._recording.layers:
            self._recording = Recording(max(_MIN_CAPACITY, 2 * num_tokens), batch.layers)
            self._result = forward(None).buffer
        self._prepare(batch)
        for segment in self._recording.segments:
            _native.run(self._engine, segment.ops, num_outputs if segment.only_outputs else num_tokens)
            summed = segment.to_reduce
            if self._group is not None and summed is not None:
                num_rows = num_outputs if summed.only_outputs else num_tokens
                self._group.all_reduce(summed.buffer[:num_rows])
        if self._overflow is not None and (batch.positions % batch.block_size == 0).any():
            self._overflow.unload()  # not sooner, as the next token would fault its block's pages in again
        return self._result[:num_outputs]

    def wait_for_ranks(self) -> None:
        if self._group is not None:
            self._group.all_reduce(torch.zeros(1))

    def logits(self, hidden: Tensor, norm: Norm, head: PackedMatrix) -> Tensor:
        hidden = hidden.contiguous()
        num_rows = hidden.shape[0]
        if num_rows > self._logits.shape[0]:
            self._logits = torch.empty(2 * num_rows, head.num_outputs)
        _native.run(self._engine, pack_op(Kind.LINEAR, hidden, self._logits, matrix=head, norm=norm), num_rows)
        return self._logits[:num_rows]

    def lookup(self, layer: int, blocks: Sequence[int]) -> tuple[Tensor, Tensor]:
        layout = self._layout
        if not 0 <= layer < len(layout.layers):
            raise IndexError(f"there is no layer {layer}")
        if self._codec is not None:
            return decode_strips(self._codec, layer, self._pool[layout.blocks_of(layer, blocks)], self._num_lanes)
        # The op reads a token's KV by its position, so the batch is one row with a token for every slot.
        num_slots = len(layout.blocks_of(layer, blocks)) * layout.block_size
        row = Row(SequenceId(-1), 0, (0,) * num_slots, tuple(map(BlockId, blocks)))
        self._prepare(Batch.of([row], layout.block_size, layout.num_groups, layout.num_state_blocks))
        spec = layout.layers[layer]
        kv = torch.empty(num_slots, 2, spec.num_kv_heads, spec.head_dim)
        kv_layer = self._kv_layer(layer, spec)
        _native.run(self._engine, pack_op(Kind.LOOKUP, out=kv.flatten(1), layer=kv_layer), num_slots)
        return kv[:, 0].bfloat16(), kv[:, 1].bfloat16()

    def _add_rope(self, rope: RopeSpec) -> int:
        return _native.add_rope(self._engine, np.array(rope.frequencies, np.float32).data, rope.scale)

    def _shape(self, spec: AttentionSpec, group: int = 0) -> AttentionShape:
        max_positions = self._layout.shard.model.max_positions
        sparse_blocks, latest_blocks = (spec.sparse_tokens and self._layout.sparsity) or (0, 0)
        return AttentionShape(
            num_heads=spec.num_heads,
            num_kv_heads=spec.num_kv_heads,
            head_dim=spec.head_dim,
            rope=self._rope_ids[spec.rope],
            window=min(spec.window or max_positions, max_positions),  # a setting may be too large for an int32
            sink_tokens=min(spec.sink_tokens, max_positions),
            group=group,
            latent_width=spec.latent.width if spec.latent else 0,
            value_norm=spec.value_norm,
            sparse_blocks=sparse_blocks,
            latest_blocks=latest_blocks,
            score_divisor=spec.score_divisor,
        )

    def _kv_layer(self, layer: int, spec: AttentionSpec) -> KvLayer:
        place = self._layout.places[layer]
        # The pool gives the size, not the layout: calibration attaches an unquantized pool for a quantized layout.
        offset_bytes = self._pool.shape[1] * place.offset // self._layout.block_width
        statistics = self._codec.statistics[layer] if self._codec else None
        return KvLayer(self._shape(spec, place.group), offset_bytes, statistics, self._sketches.get(layer))

    def _prepare(self, batch: Batch) -> None:
        _native.prepare(
            self._engine,
            batch.token_ids.data,
            batch.positions.data,
            batch.row_starts.data,
            batch.tables.data,
            batch.outputs.data,
            batch.states.tobytes(),
            b"" if batch.adapters is None else batch.adapters.data,
            len(batch.tables),
            b"" if batch.sparse is None else batch.sparse.are_sparse.data,
            b"" if batch.sparse is None else batch.sparse.unsketched.tobytes(),
        )

    def _record_product(
        self, kind: Kind, x: Activation, matrix: PackedMatrix, out: Activation, gate: GateSpec = SILU
    ) -> None:
        assert x.buffer.shape[1] == matrix.num_inputs
        assert out.buffer.shape[1] == matrix.num_outputs
        adapted = self._record_low_rank(x, self._low_ranks[matrix]) if matrix in self._low_ranks else None
        self._recording.add(pack_op(kind, x.buffer, out.buffer, matrix=matrix, norm=x.norm, gate=gate, adapted=adapted))

    def _record_low_rank(self, x: Activation, low_rank: PackedLowRank) -> Adapted:
        """The result is written only in the rows of tokens that have an adapter."""
        narrow = self._recording.activation("low rank", low_rank.a.num_outputs).buffer
        self._recording.add(pack_op(Kind.BY_ADAPTER, x.buffer, narrow, matrix=low_rank.a, norm=x.norm))
        return Adapted(low_rank, narrow)

    def _record_embedding(self, name: str, embedding: Embedding[PackedMatrix]) -> Activation:
        table = embedding.table
        out = self._recording.activation(name, table.num_inputs)
        op = pack_op(Kind.EMBED, out=out.buffer, matrix=table, vocab_size=table.num_outputs, scale=embedding.scale)
        self._recording.add(op)
        return out

    def _record_angles(self, spec: AttentionSpec) -> None:
        if spec.rope not in self._recording.ropes:
            self._recording.ropes.add(spec.rope)
            self._recording.add(pack_op(Kind.ANGLES, layer=KvLayer(self._shape(spec))))
