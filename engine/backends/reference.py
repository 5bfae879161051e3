"""Every operation in plain torch, on any device: the oracle for the other backends, and the fallback.

Its results depend, within rounding, on how tokens are batched. views.py has the layout of its blocks.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from ..kv.layout import KvLayout
from ..model.spec import SILU, AttentionSpec, GateSpec, RopeSpec
from ..placement import RankGroup
from .base import Embedding, Experts, LowRank, Norm, QkNorms, Recurrence, Weight
from .batch import Batch
from .codec import Codec
from .coded import widened
from .layer_kv import KvView, LayerKv
from .overflow import Overflow
from .recurrence import recur
from .rotary import Rotary
from .routing import route
from .sparse import SparseAttention, SparseStep
from .views import states_view


@dataclass(frozen=True)
class _Rotation:
    cos: Tensor  # [tokens, 1, pairs]
    sin: Tensor

    def apply(self, heads: Tensor) -> Tensor:
        """It rotates a head's last dims, which are all of them unless a latent comes first."""
        num_pairs = self.cos.shape[-1]
        latent, low, high = heads.float().tensor_split([heads.shape[-1] - 2 * num_pairs, -num_pairs], dim=-1)
        rotated = torch.cat([latent, low * self.cos - high * self.sin, high * self.cos + low * self.sin], dim=-1)
        return rotated.to(heads.dtype)


@dataclass(frozen=True)
class _Row:
    tokens: slice  # its place in the batch
    start: int  # the position of its first token
    blocks: Tensor  # [groups, positions]: the block and the slot of each position, up to its last token
    slots: Tensor
    state_blocks: Tensor


@dataclass(frozen=True)
class _Step:
    token_ids: Tensor
    positions: Tensor
    outputs: Tensor
    rows: list[_Row]
    blocks: Tensor  # [groups, tokens]: where each token's KV goes
    slots: Tensor
    rotations: dict[RopeSpec, _Rotation]
    sparse: SparseStep | None


class ReferenceBackend:
    name = "reference"

    def __init__(self, layout: KvLayout, device: str, group: RankGroup | None) -> None:
        self.kv_format = f"reference 1 {device}"
        self._layout = layout
        self.weight_dtype: torch.dtype = getattr(torch, layout.dtype)
        self.residual_dtype = self.weight_dtype
        self.device = device
        self._group = group
        self._rotaries = {rope: Rotary(rope, device) for rope in layout.shard.ropes}
        self._pool = torch.empty(0)
        self._kv: list[LayerKv] = []
        self._sparse: SparseAttention | None = None
        self._codec: Codec | None = None
        self._low_ranks: dict[Weight, LowRank] = {}
        self._adapters = torch.empty(0)  # of each token that the step under way still has

    def vector(self, weight: Tensor) -> Tensor:
        return weight.to(self.device)

    def matrix(self, weight: Weight, gated: bool = False) -> Weight:
        return weight.to(self.device)

    def attach(self, pool: Tensor, codec: Codec | None) -> None:
        self._pool = pool
        self._codec = codec
        self.attach_overflow(None)

    def attach_overflow(self, overflow: Overflow | None) -> None:
        layout = self._layout
        self._kv = [LayerKv(layout, self._codec, layer, self._pool, overflow) for layer in range(len(layout.layers))]
        if layout.sparsity:
            num_blocks = len(self._pool) + (overflow.plan.num_blocks if overflow else 0)
            self._sparse = SparseAttention(layout, num_blocks, self.device)

    def adapt(self, low_ranks: Mapping[Weight, LowRank]) -> None:
        self._low_ranks = {matrix: low_rank.to(self.device) for matrix, low_rank in low_ranks.items()}

    def embed(self, step: _Step, embedding: Embedding[Weight]) -> Tensor:
        return embedding.table.rows(step.token_ids, self.weight_dtype) * embedding.scale

    embed_aside = embed

    def resume(self, step: _Step, residuals: Tensor) -> Tensor:
        return residuals[: len(step.token_ids)].clone()

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        normalized = functional.rms_norm(x.float(), norm.weight.shape, eps=norm.eps)
        return (normalized.to(norm.weight.dtype) * norm.weight).to(x.dtype)

    def linear(self, x: Tensor, matrix: Weight) -> Tensor:
        result = functional.linear(x, widened(matrix.data, x.dtype), matrix.bias)
        if low_rank := self._low_ranks.get(matrix):
            for adapter in set(self._adapters.tolist()):
                tokens = self._adapters == adapter
                narrow = self.linear(x[tokens], low_rank.a.of_expert(adapter))
                result[tokens] += self.linear(narrow, low_rank.b.of_expert(adapter))
        return result

    def gated_linear(self, x: Tensor, matrix: Weight, gate: GateSpec) -> Tensor:
        gates, ups = self.linear(x, matrix).chunk(2, dim=-1)
        return self.multiply(ups, gates, gate)

    def linear_by_head(self, x: Tensor, matrices: Weight) -> Tensor:
        heads = x.reshape(len(x), matrices.data.shape[0], -1)
        return torch.einsum("thi,hoi->tho", heads, widened(matrices.data, x.dtype)).flatten(1)

    def multiply(self, x: Tensor, gates: Tensor, gate: GateSpec | None) -> Tensor:
        if gate is None:
            return x * gates.sigmoid()
        if gate == SILU:
            return functional.silu(gates) * x
        gates = gates.float().clamp(max=gate.limit)
        ups = x.float().clamp(-gate.limit, gate.limit) + gate.up_offset
        return (gates * torch.sigmoid(gate.slope * gates + gate.cubic * gates**3) * ups).to(x.dtype)

    def mix_experts(self, x: Tensor, experts: Experts[Weight], router_x: Tensor) -> Tensor:
        choices = route(router_x, experts, self.linear)
        mixed = torch.zeros_like(x, dtype=torch.float32)
        for expert in sorted(set(choices.experts.flatten().tolist())):
            tokens, places = torch.where(choices.experts == expert)
            gated = self.gated_linear(x[tokens], experts.gate_up.of_expert(expert), experts.spec.mlp.gate)
            mixed[tokens] += self.linear(gated, experts.down.of_expert(expert)) * choices.weights[tokens, places, None]
        return mixed.to(x.dtype)

    def sum_over_ranks(self, x: Tensor) -> Tensor:
        if self._group is not None:
            self._group.all_reduce(x)
        return x

    def add(self, residual: Tensor, x: Tensor, scale: float = 1.0) -> Tensor:
        return residual.add(x, alpha=scale)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Weight) -> Tensor:
        return self.add(residual, self.sum_over_ranks(self.linear(x, matrix)))

    def rotate_and_append(
        self, step: _Step, layer: int, spec: AttentionSpec, qkv: Tensor, norms: QkNorms | None
    ) -> Tensor:
        heads = qkv.view(len(qkv), -1, spec.head_dim)
        queries, keys, values = heads.tensor_split([spec.num_heads, spec.num_heads + spec.num_kv_heads], dim=1)
        if norms is not None:
            queries = self.norm(queries, norms.query)
            keys = self.norm(keys, norms.key)
            if spec.value_norm:
                values = self.norm(values, Norm(torch.ones_like(norms.key.weight), norms.key.eps))
        rotation = step.rotations[spec.rope]
        kv = torch.stack([rotation.apply(keys), values], dim=1)
        stored = KvView(kv, None)
        if self._codec is not None:
            codes, scales = self._codec.encode(layer, step.positions, kv)
            stored = KvView(self._codec.pack(codes), scales)
        self._kv[layer][step.blocks[self._layout.places[layer].group], :, step.slots] = stored
        return rotation.apply(queries)

    def rotate(self, step: _Step, spec: AttentionSpec, queries: Tensor, norm: Norm | None) -> Tensor:
        heads = queries.view(len(queries), -1, spec.head_dim)
        return step.rotations[spec.rope].apply(heads if norm is None else self.norm(heads, norm))

    def append_latent(self, step: _Step, layer: int, spec: AttentionSpec, latents: Tensor, norm: Norm) -> None:
        latent, rotary_dims = latents.tensor_split([spec.value_dim], dim=1)
        keys = self.rotate(step, spec, torch.cat([self.norm(latent, norm), rotary_dims], dim=1), None)
        self._kv[layer][step.blocks[self._layout.places[layer].group], 0, step.slots] = KvView(keys, None)

    def recur(self, step: _Step, layer: int, recurrence: Recurrence, projections: Tensor, factors: Tensor) -> Tensor:
        pool = states_view(self._pool, self._layout)
        heads = self._layout.first_head_state(layer) + torch.arange(recurrence.spec.num_value_heads, device=self.device)
        results = []
        for row in step.rows:
            where = row.state_blocks[heads // pool.shape[1]], heads % pool.shape[1]
            states = pool[where] if row.start else torch.zeros_like(pool[where])
            result, pool[where] = recur(recurrence, projections[row.tokens], factors[row.tokens], states)
            results.append(result)
        return torch.cat(results)

    def attend(
        self, step: _Step, layer: int, spec: AttentionSpec, queries: Tensor, sink_logits: Tensor | None
    ) -> Tensor:
        attended = [self._attend_row(row, layer, spec, queries[row.tokens], sink_logits) for row in step.rows]
        result = torch.cat(attended).flatten(1)
        if spec.sparse_tokens and self._sparse and step.sparse:
            kv = self._kv[layer]
            result[step.sparse.tokens] = self._sparse.attend(step.sparse, layer, spec, kv, queries, sink_logits)
        return result

    def keep_outputs(self, step: _Step, residual: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        self._adapters = self._adapters[step.outputs]
        return residual[step.outputs], x[step.outputs]

    def snapshot(self, x: Tensor) -> Tensor:
        return x.cpu()

    def run(self, forward: Callable[[_Step], Tensor], batch: Batch) -> Tensor:
        self._adapters = torch.from_numpy(batch.token_adapters).to(self.device)
        return forward(self._prepare(batch))

    def wait_for_ranks(self) -> None:
        if self._group is not None:
            self._group.all_reduce(torch.zeros(1, device=self.device))

    def logits(self, hidden: Tensor, norm: Norm, head: Weight) -> Tensor:
        return self.linear(self.norm(hidden, norm), head).float()

    def lookup(self, layer: int, blocks: Sequence[int]) -> tuple[Tensor, Tensor]:
        if self._codec is not None:
            return self._codec.lookup(layer, self._pool, blocks)
        kv = self._kv[layer].in_pool.data[self._layout.blocks_of(layer, blocks)]
        return kv[:, 0].flatten(0, 1), kv[:, -1].flatten(0, 1)

    def _prepare(self, batch: Batch) -> _Step:
        token_ids, positions, tables, outputs, states = (
            torch.from_numpy(array).to(self.device, torch.long)
            for array in (batch.token_ids, batch.positions, batch.tables, batch.outputs, batch.states)
        )
        block_size = self._layout.block_size
        rows = []
        for table, state, (first, end) in zip(
            tables.unbind(1), states, pairwise(batch.row_starts.tolist()), strict=True
        ):
            start = int(batch.positions[first])
            context = torch.arange(start + end - first, device=self.device)
            rows.append(_Row(slice(first, end), start, table[:, context // block_size], context % block_size, state))
        blocks = torch.cat([row.blocks[:, row.start :] for row in rows], dim=1)
        rotations = {}
        for rope, rotary in self._rotaries.items():
            rotations[rope] = _Rotation(*rotary.table(positions)[:, None].chunk(2, dim=-1))
        sparse = self._sparse.prepare(batch, batch.sparse) if self._sparse and batch.sparse else None
        return _Step(token_ids, positions, outputs, rows, blocks, positions % block_size, rotations, sparse)

    def _read(self, layer: int, row: _Row, positions: Tensor) -> tuple[Tensor, ...]:
        """The keys, and the values, at some of a row's positions."""
        kv = self._kv[layer][row.blocks[self._layout.places[layer].group, positions], :, row.slots[positions]]
        if self._codec is None or kv.scales is None:
            return kv.data[:, 0], kv.data[:, -1]
        decoded = self._codec.decode(layer, positions, self._codec.unpack(kv.data), kv.scales)
        return tuple(part.to(self.residual_dtype) for part in decoded)

    def _attend_row(
        self, row: _Row, layer: int, spec: AttentionSpec, queries: Tensor, sink_logits: Tensor | None
    ) -> Tensor:
        end = row.start + len(queries)
        window = min(spec.window or end, end)
        num_sinks = min(spec.sink_tokens, end)
        window_start = max(0, row.start + 1 - window)  # of the row's first token
        positions = torch.arange(end, device=self.device)
        seen = torch.cat([positions[: min(num_sinks, window_start)], positions[window_start:]])
        keys, values = self._read(layer, row, seen)
        distance = positions[row.start :, None] - seen
        mask = (distance >= 0) & ((distance < window) | (seen < num_sinks))
        if sink_logits is not None:  # one more key and value of zeros, whose whole score comes from the mask
            keys, values = (functional.pad(part, (0, 0, 0, 0, 0, 1)) for part in (keys, values))
            of_keys = torch.where(mask, 0.0, -torch.inf).expand(spec.num_heads, -1, -1)
            of_sinks = sink_logits[:, None, None].expand(-1, len(queries), 1)
            mask = torch.cat([of_keys, of_sinks], dim=-1).to(queries.dtype)
        attended = functional.scaled_dot_product_attention(
            queries.transpose(0, 1)[None],
            keys.transpose(0, 1)[None],
            values.transpose(0, 1)[None],
            attn_mask=mask,
            scale=spec.score_scale,
            enable_gqa=True,
        )
        return attended[0, ..., : spec.value_dim].transpose(0, 1)
