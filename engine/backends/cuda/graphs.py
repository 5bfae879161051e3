"""CUDA graphs for steps that only decode, which would otherwise wait for Python to launch some 300 kernels.

A graph has a fixed number of rows and a fixed width of block table, and reads its inputs from a buffer of its own.
A batch takes the smallest graph that holds it. A padding row is token 0 at position 0: it reads one slot of block 0,
writes no KV or state, and no operation mixes rows, so even a NaN that it finds stays in a result that is
thrown away.

Widths come in several sizes because attention splits the keys among programs by the table's width.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ...kv.layout import KvLayout
from ..batch import Batch
from . import device
from .inputs import Inputs, stage

_NUM_ROWS = (1, 2, 4, 8, 16, 32, 48, *range(64, 513, 32))
_LENGTHS = (2048, 8192, 32768, 131072, 1 << 20)


class _Shape(NamedTuple):
    num_rows: int
    table_width: int


class Graphs:
    """Every graph is captured in the constructor, so no request ever waits for a capture."""

    def __init__(self, forward: Callable[[Inputs], Tensor], layout: KvLayout, max_batch: int, max_length: int) -> None:
        self._block_size = block_size = layout.block_size
        self._row_counts = sorted({min(count, max_batch) for count in _NUM_ROWS})
        self._widths = sorted({-(-min(length, max_length) // block_size) for length in _LENGTHS})
        largest_first = [_Shape(count, width) for count in self._row_counts[::-1] for width in self._widths[::-1]]
        empty = _empty_batch(layout)
        self._inputs = {shape: self._stage(empty, shape, into=None) for shape in largest_first}
        captured = device.capture(partial(forward, inputs) for inputs in self._inputs.values())
        self._captured = dict(zip(largest_first, captured, strict=True))

    def holds(self, batch: Batch) -> bool:
        _, num_rows, width = batch.tables.shape
        only_decodes = len(batch.token_ids) == num_rows and batch.layers is None
        return bool(only_decodes and num_rows <= self._row_counts[-1] and width <= self._widths[-1])

    def run(self, batch: Batch) -> Tensor:
        """The stream's order keeps this step's inputs from overwriting those of a step that has not run yet."""
        _, num_rows, width = batch.tables.shape
        shape = _Shape(_round_up(num_rows, self._row_counts), _round_up(width, self._widths))
        self._stage(batch, shape, into=self._inputs[shape].buffer)
        graph = self._captured[shape]
        graph.replay()
        return graph.result[:num_rows]

    def _stage(self, batch: Batch, shape: _Shape, into: Tensor | None) -> Inputs:
        """Pad a batch to a graph's shape, and queue its upload."""
        _, num_rows, width = batch.tables.shape
        token_ids, positions, adapters = np.zeros((3, shape.num_rows), np.int32)
        token_ids[:num_rows] = batch.token_ids
        positions[:num_rows] = batch.positions
        adapters[:num_rows] = batch.token_adapters
        tables = np.zeros((len(batch.tables), *shape), np.int32)
        tables[:, :num_rows, :width] = batch.tables
        states = np.zeros((shape.num_rows, batch.states.shape[1]), np.int32)
        states[:num_rows] = batch.states
        row_starts = np.arange(shape.num_rows + 1, dtype=np.int32)
        padded = Batch(token_ids, positions, row_starts, tables, row_starts[:-1], states, adapters, batch.carried)
        return stage(padded, self._block_size, num_padding=shape.num_rows - num_rows, into=into)


def _round_up(size: int, ascending_sizes: list[int]) -> int:
    return ascending_sizes[bisect_left(ascending_sizes, size)]


def _empty_batch(layout: KvLayout) -> Batch:
    nothing = np.zeros(0, np.int32)
    tables = nothing.reshape(layout.num_groups, 0, 0)
    states = nothing.reshape(0, layout.num_state_blocks)
    return Batch(nothing, nothing, row_starts=np.zeros(1, np.int32), tables=tables, outputs=nothing, states=states)
