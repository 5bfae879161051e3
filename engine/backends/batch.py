"""A plan's rows, flattened into the arrays that every backend starts from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..step import BlockId, Layers, Row

Indices = NDArray[np.int32]


@dataclass(frozen=True)
class Carried:
    """Tokens that the step before is still sampling on the device: token `targets[i]` is `sampled[sources[i]]`."""

    targets: Indices
    sources: Indices
    sampled: Tensor


@dataclass(frozen=True)
class SparseRows:
    """The rows that attend sparsely."""

    are_sparse: Indices  # [rows]
    unsketched: Indices  # the full blocks of theirs whose sketches each layer is to make, once it has written its KV

    @classmethod
    def of(cls, batch: "Batch") -> Self | None:
        are_sparse = np.zeros(len(batch.rows), np.int32)
        unsketched: set[BlockId] = set()
        for index, row in enumerate(batch.rows):
            if row.sparse is not None and row.start >= row.sparse.first_position:
                are_sparse[index] = True
                unsketched.update(batch.entries(index, row.sparse.num_sketched)[:: batch.num_groups][:-1])
        return cls(are_sparse, _array(sorted(unsketched))) if are_sparse.any() else None


@dataclass(frozen=True)
class Batch:
    """Nothing here depends on sample requests, so the ranks of a worker build the same batch."""

    rows: Sequence[Row]
    block_size: int
    num_groups: int  # of layers
    token_ids: Indices  # [tokens]
    positions: Indices  # [tokens]
    row_starts: Indices  # [rows + 1]: row r has the tokens from row_starts[r] up to row_starts[r + 1]
    counts: Indices  # [rows]: how many those are
    lengths: Indices  # [rows]: the context, new tokens included
    widths: Indices  # [rows]: how many blocks of each group that takes
    outputs: Indices  # the tokens whose final states are wanted: some of each row's last
    output_counts: list[int]  # how many each row has among those
    states: Indices  # [rows, `RunnerInfo.num_state_blocks`]
    adapters: Indices | None = None  # [rows], if any has one: each row's, counted from 1, or 0 for none
    carried: Carried | None = None  # only for a backend that runs at a depth above 1
    layers: Layers | None = None  # only for a pipeline's stage
    sparse: SparseRows | None = None

    @classmethod
    def of(cls, rows: Sequence[Row], block_size: int, num_groups: int = 1, num_state_blocks: int = 0) -> Self:
        """It takes no longer for long contexts than for short ones."""
        counts = [len(row.token_ids) for row in rows]
        assert all(counts), "a row needs tokens"
        row_starts = _array([0, *accumulate(counts)])
        count_array = row_starts[1:] - row_starts[:-1]
        lengths = _array([row.start for row in rows]) + count_array
        output_counts = [len(row.token_ids) if row.score_ids else 1 for row in rows]
        states = np.empty((len(rows), num_state_blocks), np.int32)
        if num_state_blocks:
            states[:] = [row.blocks[:num_state_blocks] for row in rows]
        return cls(
            rows=rows,
            block_size=block_size,
            num_groups=num_groups,
            token_ids=_array([token_id for row in rows for token_id in row.token_ids]),
            positions=_runs_up_to(lengths, counts),
            row_starts=row_starts,
            counts=count_array,
            lengths=lengths,
            widths=(lengths + (block_size - 1)) // block_size,
            outputs=_runs_up_to(row_starts[1:], output_counts),
            output_counts=output_counts,
            states=states,
        )

    def with_all_outputs(self) -> Self:
        """For a stage that passes on the residual of every token."""
        outputs = np.arange(len(self.token_ids), dtype=np.int32)
        return replace(self, outputs=outputs, output_counts=self.counts.tolist())

    def entries(self, row: int, first: int) -> tuple[BlockId, ...]:
        """A row's table from index `first` up to its width, with each group's block in turn."""
        num_state_blocks = self.states.shape[1]
        end = num_state_blocks + self.widths.item(row) * self.num_groups
        blocks = self.rows[row].blocks
        assert len(blocks) >= end, "a row needs blocks for all of its tokens"
        return blocks[num_state_blocks + first * self.num_groups : end]

    @cached_property
    def tables(self) -> Indices:
        """[groups, rows, blocks], built whole. What follows a row's last needed block is 0."""
        all_entries = [self.entries(row, 0) for row in range(len(self.rows))]
        tables = np.zeros((len(self.rows), max(map(len, all_entries))), np.int32)
        for row, entries in enumerate(all_entries):
            tables[row, : len(entries)] = entries
        return np.ascontiguousarray(tables.reshape(len(tables), -1, self.num_groups).transpose(2, 0, 1))

    def tokens_of(self, rows: NDArray[np.bool_]) -> NDArray[np.intp]:
        return np.flatnonzero(rows.repeat(self.counts))

    @property
    def token_adapters(self) -> Indices:
        if self.adapters is None:
            return np.zeros_like(self.token_ids)
        return self.adapters.repeat(self.counts)


def _runs_up_to(ends: Indices, counts: list[int]) -> Indices:
    """One after another, the `counts[i]` numbers that come just before `ends[i]`."""
    total = sum(counts)
    if total == len(counts):  # as in every step that only decodes
        return ends - 1
    return np.arange(total, dtype=np.int32) + (ends - _array(list(accumulate(counts)))).repeat(counts)


def _array(values: Sequence[int]) -> Indices:
    return np.fromiter(values, np.int32, len(values))
