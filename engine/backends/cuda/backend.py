"""The decoder's operations on a GPU: cuBLAS for the products, Triton between them, and the chosen attention.

Nothing here waits for the device or reads a tensor's values, so a step can be captured in a graph, or queued while the
one before it runs. Results depend, within rounding, on how tokens are batched, unless the attention is an invariant
one. ../views.py has the layout of blocks. The exception is a step with the rows of long_rows.py, which does wait.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...kv.layout import KvLayout
from ...model.spec import AttentionSpec, GateSpec, RopeSpec
from ...placement import RankGroup
from ..base import Embedding, Experts, LowRank, Norm, QkNorms, Recurrence, Weight
from ..batch import Batch
from ..codec import Codec
from ..coded import Coded
from ..layer_kv import KvView, LayerKv
from ..overflow import Overflow
from ..rotary import Rotary
from ..routing import route
from ..views import states_view
from . import delta_net, device, grouped, kernels, paged, quantized, warming
from .attention import AttentionKernels
from .graphs import GraphLimits, Graphs
from .inputs import GroupInputs, Inputs, Overlap, count_singles, stage
from .long_rows import LongRows, LongStep
from .products import FastProducts, InvariantProducts, Products
from .tables import Tables
from .tiles import Tuner
from .weight_memory import SharedWeights


@dataclass(frozen=True)
class _Step:
    inputs: Inputs
    rotations: dict[RopeSpec, Tensor]  # each is [tokens, cosines then sines] in float32
    overlap: Overlap | None
    long: LongStep | None


class CudaBackend:
    def __init__(
        self,
        layout: KvLayout,
        attention: AttentionKernels,
        group: RankGroup | None,
        shared_weights: SharedWeights | None = None,
    ) -> None:
        kind = f"{attention.name}, invariant" if attention.invariant else attention.name
        self.name = f"cuda ({kind})"
        self.kv_format = f"cuda 1 {kind}"
        self.weight_dtype: torch.dtype = getattr(torch, layout.dtype)
        self.residual_dtype = self.weight_dtype
        self.device = device.DEVICE
        self.tuner = Tuner()
        self._layout = layout
        self._attention = attention
        self._products: Products = InvariantProducts(self.tuner) if attention.invariant else FastProducts(self.tuner)
        self._group = group
        self._shared_weights = shared_weights
        self._rotaries = {rope: Rotary(rope, device.DEVICE) for rope in layout.shard.ropes}
        self._pool = torch.empty(0)
        self._tables = Tables(layout.num_groups)
        self._codec: Codec | None = None
        self._kv: list[LayerKv] = []
        self.long_rows: LongRows | None = None  # if there can be any
        self._codings: list[quantized.Coding] = []  # for each layer, if KV is quantized
        self._low_ranks: dict[Weight, LowRank] = {}
        self._by_adapter: grouped.Groups | None = None  # the tokens that the step under way still has
        self._graphs: Graphs | None = None
        self._capture: Callable[[], Graphs] | None = None

    def vector(self, weight: Tensor) -> Tensor:
        return weight.to(device.DEVICE)

    def matrix(self, weight: Weight, gated: bool = False) -> Weight:
        if self._shared_weights is not None:
            keep, data = self._shared_weights.keep, weight.data
            weight = Weight(data.with_outputs(keep) if isinstance(data, Coded) else keep(data), weight.bias)
        return weight.to(device.DEVICE)

    def attach(self, pool: Tensor, codec: Codec | None) -> None:
        self._pool = pool
        self._tables = Tables(self._layout.num_groups)
        self._codings = []  # this frees the last pool's rope tables before new ones are made
        self._codec = codec
        self.attach_overflow(None)
        if codec is not None:
            self._codings = self._make_codings(codec)
        self.drop_graphs()  # they hold the address of the last pool

    def attach_overflow(self, overflow: Overflow | None) -> None:
        layout = self._layout
        self._kv = [LayerKv(layout, self._codec, layer, self._pool, overflow) for layer in range(len(layout.layers))]
        self.long_rows = None  # this frees the last sketches before new ones are made
        if overflow or layout.sparsity:
            self.long_rows = LongRows(layout, len(self._pool), overflow, self._attention.invariant)

    def adapt(self, low_ranks: Mapping[Weight, LowRank]) -> None:
        """It captures any graphs again, so a group's ranks must all call at once."""
        self._graphs = None
        self._low_ranks = {matrix: low_rank.to(device.DEVICE) for matrix, low_rank in low_ranks.items()}
        if self._capture is not None:
            self._graphs = self._capture()

    def capture(self, forward: Callable[[_Step], Tensor], max_batch: int, chunk_tokens: int, max_length: int) -> None:
        """From now on, replay graphs for the steps that they hold. A group's ranks must all call at once."""
        limits = GraphLimits(max_batch, chunk_tokens, max_length)
        self.warm_attention(limits)
        self._capture = partial(Graphs, lambda inputs: forward(self._prepare(inputs)), self._layout, limits)
        self._graphs = self._capture()

    def warm_attention(self, limits: GraphLimits) -> None:
        """Have it compile whatever a step within these limits may call for, from a graph or not."""
        if not self._attention.compiles_by_batch:
            return
        assert self._attention.chunks is not None
        keys, values = self._kv[0].in_pool.data.unbind(1)  # such an attention takes only layers that are alike
        for rows in warming.empty_chunks(limits):
            for spec in dict.fromkeys(self._layout.layers):
                queries = keys.new_empty(rows.most_tokens, spec.num_heads, spec.head_dim)
                self._attention.chunks(queries, keys, values, rows, spec)

    def drop_graphs(self) -> None:
        self._graphs = self._capture = None

    def embed(self, step: _Step, embedding: Embedding[Weight]) -> Tensor:
        embedded = embedding.table.rows(step.inputs.token_ids, self.weight_dtype)
        return embedded if embedding.scale == 1 else embedded.mul_(embedding.scale)

    embed_aside = embed

    def resume(self, step: _Step, residuals: Tensor) -> Tensor:
        return residuals[: len(step.inputs.token_ids)].clone()

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return kernels.rms_norm(x, norm.weight, norm.eps)

    def linear(self, x: Tensor, matrix: Weight) -> Tensor:
        result = self._products.linear(x, matrix)
        if low_rank := self._low_ranks.get(matrix):
            assert self._by_adapter is not None
            narrow = self._products.linear(x, low_rank.a, self._by_adapter)
            result += self._products.linear(narrow, low_rank.b, self._by_adapter)
        return result

    def gated_linear(self, x: Tensor, matrix: Weight, gate: GateSpec) -> Tensor:
        return kernels.gate(self.linear(x, matrix), gate)

    def linear_by_head(self, x: Tensor, matrices: Weight) -> Tensor:
        return self._products.by_head(x, matrices)

    def multiply(self, x: Tensor, gates: Tensor, gate: GateSpec | None) -> Tensor:
        if gate is None:
            return x.mul_(gates.sigmoid())
        return kernels.gate(torch.cat([gates.expand_as(x), x], dim=1), gate)

    def mix_experts(self, x: Tensor, experts: Experts[Weight], router_x: Tensor) -> Tensor:
        choices = route(router_x, experts, self._products.linear)
        groups = grouped.group(choices.experts, experts.spec.num_experts)
        gated = kernels.gate(self._products.linear(x, experts.gate_up, groups), experts.spec.mlp.gate)
        results = self._products.linear(gated, experts.down, groups)
        return self._products.weighted_sum(results.view(*choices.weights.shape, -1), choices.weights)

    def sum_over_ranks(self, x: Tensor) -> Tensor:
        return x if self._group is None else self._products.sum_over(self._group, x)

    def add(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> Tensor:
        return residual.add_(x, alpha=scale)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Weight) -> Tensor:
        if self._group is None and matrix not in self._low_ranks:
            return self._products.add_linear(residual, x, matrix)
        return self.add(residual, self.sum_over_ranks(self.linear(x, matrix)))

    def rotate_and_append(
        self, step: _Step, layer: int, spec: AttentionSpec, qkv: Tensor, norms: QkNorms | None
    ) -> Tensor:
        positions = step.inputs.positions
        rotation = step.rotations[spec.rope]
        if not self._codings:
            with self._writing(step, layer) as (target, blocks):
                keys, values = target.data.unbind(1)
                return kernels.rotate_and_append(qkv, norms, rotation, keys, values, blocks, positions, spec.value_norm)
        # Each token goes first to an unquantized block of its own, of one slot.
        kv = qkv.new_empty(len(qkv), 2, spec.num_kv_heads, spec.head_dim)
        keys, values = kv[:, :1], kv[:, 1:]
        own_blocks = torch.arange(len(qkv), dtype=torch.int32, device=qkv.device)
        queries = kernels.rotate_and_append(qkv, norms, rotation, keys, values, own_blocks, positions, spec.value_norm)
        with self._writing(step, layer) as (target, blocks):
            quantized.append(kv, rotation, target.data, self._codings[layer].over(target), blocks, positions)
        return queries

    @contextmanager
    def _writing(self, step: _Step, layer: int) -> Iterator[tuple[KvView, Tensor]]:
        """Where a kernel is to write, and each token's block there. No kernel can reach the overflow."""
        kv = self._kv[layer]
        group = self._layout.places[layer].group
        blocks = step.inputs.groups[group].blocks
        if step.long is None or not step.long.overflows or group:
            yield kv.in_pool, blocks
            return
        written = kv.in_pool.new_empty(len(blocks), block_size=1)
        yield written, torch.arange(len(blocks), dtype=torch.int32, device=blocks.device)
        kv[blocks, :, step.inputs.positions % self._layout.block_size] = written[:, :, 0]

    def rotate(self, step: _Step, spec: AttentionSpec, queries: Tensor, norm: Norm | None) -> Tensor:
        return kernels.rotate(queries.view(len(queries), -1, spec.head_dim), norm, step.rotations[spec.rope])

    def append_latent(self, step: _Step, layer: int, spec: AttentionSpec, latents: Tensor, norm: Norm) -> None:
        with self._writing(step, layer) as (target, blocks):
            keys = target.data[:, 0]
            kernels.append_latent(latents, norm, step.rotations[spec.rope], keys, blocks, step.inputs.positions)

    def recur(self, step: _Step, layer: int, recurrence: Recurrence, projections: Tensor, factors: Tensor) -> Tensor:
        states = states_view(self._pool, self._layout)
        first_head = self._layout.first_head_state(layer)
        return delta_net.recur(projections, factors, recurrence, states, first_head, step.inputs)

    def attend(
        self, step: _Step, layer: int, spec: AttentionSpec, queries: Tensor, sink_logits: Tensor | None
    ) -> Tensor:
        group = self._layout.places[layer].group
        coding = self._codings[layer] if self._codings else None
        in_pool = partial(self._attend_in_pool, layer, spec, coding, sink_logits, step.overlap)
        if self.long_rows is None or step.long is None or group:
            return in_pool(step.inputs.groups[group], queries)
        return self.long_rows.attend(step.long, layer, spec, self._kv[layer], queries, coding, sink_logits, in_pool)

    def _attend_in_pool(
        self,
        layer: int,
        spec: AttentionSpec,
        coding: quantized.Coding | None,
        sink_logits: Tensor | None,
        overlap: Overlap | None,
        inputs: GroupInputs,
        queries: Tensor,
    ) -> Tensor:
        with_triton = partial(
            paged.attend, coding=coding, sink_logits=sink_logits, invariant=self._attention.invariant, tuner=self.tuner
        )
        attend_singles = self._attention.singles or with_triton
        attend_chunks = self._attention.chunks or with_triton
        kv = self._kv[layer].in_pool.data
        attended = []
        for attend, rows in ((attend_singles, inputs.singles), (attend_chunks, inputs.chunks)):
            if len(rows.lengths):
                attended.append(attend(queries[rows.tokens], kv[:, 0], kv[:, -1], rows, spec).flatten(1))
        if overlap is not None:
            return overlap.join(*attended)
        return torch.cat(attended) if len(attended) > 1 else attended[0]

    def keep_outputs(self, step: _Step, residual: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        outputs = step.inputs.outputs
        if outputs is None:
            return residual, x
        self._group_by_adapter(step.inputs.adapters[outputs])
        return residual[outputs], x[outputs]

    def snapshot(self, x: Tensor) -> Tensor:
        return x.cpu()  # this waits for the device, but only calibration calls it

    def run(self, forward: Callable[[_Step], Tensor], batch: Batch, from_graph: bool = True) -> Tensor:
        if self._attention.reads_past_end:
            self._clear_past_ends(batch)
        long = self.long_rows.prepare(batch) if self.long_rows else None
        if from_graph and long is None and self._graphs is not None and (graph := self._graphs.find(batch)):
            return graph.run(batch, self._tables)
        return forward(self._prepare(stage(batch, self._tables), long))

    def wait_for_ranks(self) -> None:
        if self._group is not None:
            self._group.all_reduce(torch.zeros(1, device=device.DEVICE))

    def logits(self, hidden: Tensor, norm: Norm, head: Weight) -> Tensor:
        return self.linear(self.norm(hidden, norm), head).float()

    def lookup(self, layer: int, blocks: Sequence[int]) -> tuple[Tensor, Tensor]:
        if self._codings:
            return self._codings[layer].codec.lookup(layer, self._pool, blocks)
        kv = self._kv[layer].in_pool.data[self._layout.blocks_of(layer, blocks)]
        return kv[:, 0].flatten(0, 1), kv[:, -1].flatten(0, 1)

    def _make_codings(self, codec: Codec) -> list[quantized.Coding]:
        layout = self._layout
        _, scales = codec.views(self._pool)
        positions = torch.arange(layout.shard.model.max_positions, device=device.DEVICE)
        rope_tables = {rope: rotary.table(positions).to(self.weight_dtype) for rope, rotary in self._rotaries.items()}
        return [
            quantized.Coding(codec, scales[:, place.depth], statistics, rope_tables[spec.rope])
            for spec, place, statistics in zip(layout.layers, layout.places, codec.statistics, strict=True)
        ]

    def _prepare(self, inputs: Inputs, long: LongStep | None = None) -> _Step:
        self._group_by_adapter(inputs.adapters)
        rotations = {rope: rotary.table(inputs.positions) for rope, rotary in self._rotaries.items()}
        return _Step(inputs, rotations, inputs.find_overlap(), long)

    def _group_by_adapter(self, adapters: Tensor) -> None:
        if self._low_ranks:
            num_adapters = next(iter(self._low_ranks.values())).a.data.shape[0]
            self._by_adapter = grouped.group(adapters.long(), num_adapters)

    def _clear_past_ends(self, batch: Batch) -> None:
        """Zero the unused values of each chunk's last block. That block is being written, so nobody shares it."""
        # In the layers of earlier stages, those slots are in use.
        layers = slice(None) if batch.layers is None else slice(batch.layers.start, batch.layers.stop)
        layout = self._layout
        for row in range(count_singles(batch), len(batch.rows)):
            index, slot = divmod(batch.lengths.item(row) - 1, layout.block_size)
            (block,) = batch.entries(row, index)  # the attention that needs this takes no model with several groups
            if block >= len(self._pool):  # Triton attends to that row
                continue
            kv = self._pool[block].view(self.weight_dtype).view(layout.block_depth, 2, layout.block_size, -1)
            kv[layers, 1, slot + 1 :].zero_()
