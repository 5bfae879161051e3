"""The rows that the usual attention cannot take: those that reach into the overflow, and those that are sparse.

A step with any runs without a graph. Its first group's attention is put together from three kinds of row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ...kv.layout import KvLayout
from ...model.spec import AttentionSpec
from ..batch import Batch
from ..layer_kv import LayerKv
from ..overflow import Overflow
from ..sparse import SparseAttention, SparseStep
from . import device, sketches
from .inputs import GroupInputs, stage
from .overflow import LongRow, OverflowAttention
from .quantized import Coding


@dataclass(frozen=True)
class _ExactRows:
    short: GroupInputs | None  # those in the pool, as a batch of their own
    short_tokens: Tensor
    overflowing: list[LongRow]


@dataclass(frozen=True)
class LongStep:
    overflows: bool
    in_exact_layers: _ExactRows
    in_sparse_layers: _ExactRows
    sparse: SparseStep | None


class LongRows:
    def __init__(self, layout: KvLayout, num_in_pool: int, overflow: Overflow | None, invariant: bool) -> None:
        self.overflow = OverflowAttention(layout, overflow, num_in_pool, invariant) if overflow else None
        self._longest_in_pool = overflow.plan.first_index * layout.block_size if overflow else np.inf
        num_blocks = num_in_pool + (overflow.plan.num_blocks if overflow else 0)
        self._sparse = SparseAttention(layout, num_blocks, device.DEVICE, sketches.score) if layout.sparsity else None

    def prepare(self, batch: Batch) -> LongStep | None:
        """None if the batch has no such row."""
        overflows = batch.lengths > self._longest_in_pool
        if batch.sparse is None and not overflows.any():
            return None
        all_rows = _exact_rows(batch, np.ones_like(overflows), overflows)
        if batch.sparse is None or self._sparse is None:
            return LongStep(True, all_rows, all_rows, None)
        others = _exact_rows(batch, batch.sparse.are_sparse == 0, overflows)
        return LongStep(bool(overflows.any()), all_rows, others, self._sparse.prepare(batch, batch.sparse))

    def attend(
        self,
        step: LongStep,
        layer: int,
        spec: AttentionSpec,
        kv: LayerKv,
        queries: Tensor,
        coding: Coding | None,
        sink_logits: Tensor | None,
        attend_in_pool: Callable[[GroupInputs, Tensor], Tensor],
    ) -> Tensor:
        attended = queries.new_empty(len(queries), spec.num_heads * spec.value_dim)
        exact = step.in_sparse_layers if spec.sparse_tokens else step.in_exact_layers
        for row in exact.overflowing:
            assert self.overflow is not None
            attended[row.tokens] = self.overflow.attend(row, layer, spec, kv, queries[row.tokens], coding, sink_logits)
        if exact.short is not None:
            attended[exact.short_tokens] = attend_in_pool(exact.short, queries[exact.short_tokens])
        if spec.sparse_tokens and self._sparse and step.sparse:
            attended[step.sparse.tokens] = self._sparse.attend(step.sparse, layer, spec, kv, queries, sink_logits)
        return attended


def _exact_rows(batch: Batch, are_exact: NDArray[np.bool_], overflows: NDArray[np.bool_]) -> _ExactRows:
    are_short = are_exact & ~overflows
    short = None
    if are_short.any():
        rows = list(compress(batch.rows, are_short))
        short = stage(Batch.of(rows, batch.block_size, batch.num_groups, batch.states.shape[1])).groups[0]
    overflowing = [LongRow.of(batch, index) for index in np.flatnonzero(are_exact & overflows).tolist()]
    return _ExactRows(short, device.upload(batch.tokens_of(are_short)), overflowing)
