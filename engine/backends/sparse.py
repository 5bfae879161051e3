"""Sparse attention in plain torch, by the rule in kv/sparse.py. The GPU's backend brings only its own `Score`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..kv.layout import KvLayout
from ..model.spec import AttentionSpec
from .batch import Batch, SparseRows
from .layer_kv import LayerKv

# These bound the memory that is taken at once.
_TOKENS_PER_SLICE = 16
_KEYS_PER_SLICE = 4096


@dataclass(frozen=True)
class SparseStep:
    """A batch's sparse tokens."""

    tokens: Tensor  # their places in the batch
    positions: Tensor
    rows: Tensor
    tables: Tensor  # [all the batch's rows, blocks]
    unsketched: Tensor


class Sketches(NamedTuple):
    """One layer's."""

    levels: Tensor  # [block, KV head, lowest or step, dim] in bfloat16. A code stands for lowest + code * step
    codes: Tensor  # [block, KV head, slot, byte]. A byte has four neighbouring dims, the first in its low bits

    def make(self, blocks: Tensor, keys: Tensor) -> None:
        """From those blocks' [block, slot, KV head, dim]."""
        keys = keys.float().transpose(1, 2)
        low, high = keys.aminmax(dim=2, keepdim=True)
        step = (high - low) / 4
        self.levels[blocks] = torch.cat([low + step / 2, step], dim=2).bfloat16()
        codes = ((keys - low) / step.clamp(min=1e-30)).clamp(max=3).to(torch.uint8)
        quads = torch.unflatten(functional.pad(codes, (0, -codes.shape[-1] % 4)), -1, (-1, 4))
        self.codes[blocks] = quads.bitwise_left_shift(_shifts(codes)).sum(-1, dtype=torch.uint8)


Score = Callable[[Tensor, Sketches, Tensor], Tensor]


def score(queries: Tensor, sketches: Sketches, tables: Tensor) -> Tensor:
    """[token, KV head, query, block], for queries of [token, KV head, query, dim] and tables of [token, block]."""
    lowest, step = sketches.levels[tables].float().unbind(3)
    codes = sketches.codes[tables]
    codes = (codes[..., None].bitwise_right_shift(_shifts(codes)) & 3).flatten(-2)[..., : queries.shape[-1]]
    keys = lowest[:, :, :, None] + codes * step[:, :, :, None]
    return torch.einsum("thqd,tbhsd->thqbs", queries, keys).amax(-1)


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(0, 8, 2, dtype=torch.uint8, device=like.device)


class SparseAttention:
    def __init__(self, layout: KvLayout, num_blocks: int, device: str, score: Score = score) -> None:
        assert layout.sparsity is not None
        self._sparsity = layout.sparsity
        self._block_size = layout.block_size
        self._device = device
        self._score = score
        self._sketches: dict[int, Sketches] = {}  # by layer
        for layer in layout.sketched_layers:
            _, num_kv_heads, head_dim = layout.layers[layer].kv_shape
            levels = torch.zeros(num_blocks, num_kv_heads, 2, head_dim, dtype=torch.bfloat16, device=device)
            codes = levels.new_zeros(num_blocks, num_kv_heads, layout.block_size, -(-head_dim // 4), dtype=torch.uint8)
            self._sketches[layer] = Sketches(levels, codes)

    def prepare(self, batch: Batch, sparse: SparseRows) -> SparseStep:
        tokens = batch.tokens_of(sparse.are_sparse.astype(bool))
        rows = np.arange(len(batch.rows)).repeat(batch.counts)[tokens]
        arrays = (tokens, batch.positions[tokens], rows, batch.tables[0], sparse.unsketched)
        return SparseStep(*(torch.from_numpy(array).to(self._device, torch.long) for array in arrays))

    def attend(
        self, step: SparseStep, layer: int, spec: AttentionSpec, kv: LayerKv, queries: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """`queries` is the whole batch's [tokens, heads, dim]. The result has only the sparse tokens."""
        sketches = self._sketches[layer]
        for blocks in torch.split(step.unsketched, max(1, _KEYS_PER_SLICE // self._block_size)):
            sketches.make(blocks, kv[blocks, 0].data)

        attended = []
        slices = (torch.split(each, _TOKENS_PER_SLICE) for each in (step.tokens, step.positions, step.rows))
        for tokens, positions, rows in zip(*slices, strict=True):
            grouped = queries[tokens].float().view(len(tokens), spec.num_kv_heads, -1, spec.head_dim)
            blocks = self._choose(grouped, sketches, step.tables[rows], positions)
            attended.append(self._attend_to(grouped, kv, blocks, positions, spec, sinks))
        return torch.cat(attended).to(queries.dtype)

    def _choose(self, queries: Tensor, sketches: Sketches, tables: Tensor, positions: Tensor) -> Tensor:
        """[token, KV head, its blocks in their order]."""
        indices = torch.arange(tables.shape[1], device=self._device)
        age = (positions // self._block_size)[:, None, None] - indices
        scores = self._score(queries, sketches, tables).masked_fill_((age <= 0)[:, :, None], -torch.inf)
        is_fixed = (indices == 0) | ((age >= 0) & (age < self._sparsity.num_latest))
        merits = (scores - scores.amax(-1, keepdim=True)).amax(2).masked_fill_(is_fixed, torch.inf)
        by_merit = merits.argsort(stable=True)  # so that the later of two equals is taken
        chosen = by_merit[..., -self._sparsity.num_blocks :].sort().values
        return tables[:, None].take_along_dim(chosen, -1)

    def _attend_to(
        self, queries: Tensor, kv: LayerKv, blocks: Tensor, positions: Tensor, spec: AttentionSpec, sinks: Tensor | None
    ) -> Tensor:
        num_tokens, num_kv_heads, num_blocks = blocks.shape
        heads = torch.arange(num_kv_heads, device=self._device)[:, None].expand_as(blocks)
        stored = kv[blocks.flatten(), :, :, heads.flatten()].data.float()
        stored = stored.transpose(0, 1).reshape(
            -1, num_tokens, num_kv_heads, num_blocks * self._block_size, spec.head_dim
        )

        last = (num_blocks - 1) * self._block_size + positions % self._block_size
        is_unwritten = (torch.arange(stored.shape[3], device=self._device) > last[:, None])[:, None]
        keys, values = stored[0], stored[-1, ..., : spec.value_dim].masked_fill(is_unwritten[..., None], 0)
        scores = (queries @ keys.mT / spec.score_divisor).masked_fill_(is_unwritten[:, :, None], -torch.inf)
        log_totals = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            log_totals = torch.logaddexp(log_totals, sinks.float().view(num_kv_heads, -1, 1))
        return ((scores - log_totals).exp() @ values).flatten(1)
