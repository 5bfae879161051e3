"""A plan's rows, flattened into the arrays that every backend starts from."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..step import Layers, Row

Indices = NDArray[np.int32]


@dataclass(frozen=True)
class Carried:
    """Tokens that the step before is still sampling on the device: token `targets[i]` is `sampled[sources[i]]`."""

    targets: list[int]
    sources: list[int]
    sampled: Tensor


@dataclass(frozen=True)
class Batch:
    """Nothing here depends on sample requests, so the ranks of a worker build the same batch."""

    token_ids: Indices  # [tokens]
    positions: Indices  # [tokens]
    row_starts: Indices  # [rows + 1]: row r has the tokens from row_starts[r] up to row_starts[r + 1]
    tables: Indices  # [groups of layers, rows, blocks]; what follows a row's last needed block is 0
    outputs: Indices  # the tokens whose final states are wanted: as many of each row's last as `num_outputs` says
    states: Indices  # [rows, `RunnerInfo.num_state_blocks`]
    adapters: Indices | None = None  # [rows], if any has one: each row's, counted from 1, or 0 for none
    carried: Carried | None = None  # only for a backend that runs at a depth above 1
    layers: Layers | None = None  # only for a pipeline's stage
    residuals: Tensor | None = None  # [tokens, width]: what the stage before left, if there is one

    @classmethod
    def of(cls, rows: Sequence[Row], block_size: int, num_groups: int = 1, num_state_blocks: int = 0) -> Self:
        ends = [row.start + len(row.token_ids) for row in rows]
        row_starts = [0, *accumulate(len(row.token_ids) for row in rows)]
        tables = np.zeros((len(rows), -(-max(ends) // block_size) * num_groups), np.int32)
        token_ids: list[int] = []
        positions: list[int] = []
        outputs: list[int] = []
        for index, (row, end) in enumerate(zip(rows, ends, strict=True)):
            num_blocks = -(-end // block_size) * num_groups
            blocks = row.blocks[num_state_blocks : num_state_blocks + num_blocks]
            assert row.token_ids and len(blocks) == num_blocks, "a row needs tokens, and blocks for all of them"
            tables[index, :num_blocks] = blocks
            token_ids += row.token_ids
            positions += range(row.start, end)
            outputs += range(len(token_ids) - num_outputs(row), len(token_ids))
        by_group = np.ascontiguousarray(tables.reshape(len(rows), -1, num_groups).transpose(2, 0, 1))
        states = np.array([row.blocks[:num_state_blocks] for row in rows], np.int32)
        return cls(_array(token_ids), _array(positions), _array(row_starts), by_group, _array(outputs), states)

    @property
    def token_adapters(self) -> Indices:
        if self.adapters is None:
            return np.zeros_like(self.token_ids)
        return np.repeat(self.adapters, np.diff(self.row_starts))


def num_outputs(row: Row) -> int:
    """How many of a row's last tokens are in `Batch.outputs`."""
    passes_on_residuals = row.stage is not None and not row.stage.layers.are_last
    return len(row.token_ids) if row.score_ids or passes_on_residuals else 1


def _array(values: list[int]) -> Indices:
    return np.array(values, np.int32)
