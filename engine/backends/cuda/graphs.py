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

import torch
from torch import Tensor

from ...kv.keys import num_blocks_for
from ...kv.layout import KvLayout
from ..batch import Batch
from . import device
from .inputs import Inputs, Shape
from .tables import Tables

_NUM_ROWS = (1, 2, 4, 8, 16, 32, 48, *range(64, 513, 32))
_LENGTHS = (2048, 8192, 32768, 131072, 1 << 20)


class Graph(NamedTuple):
    inputs: Inputs
    captured: device.CapturedGraph

    def run(self, batch: Batch, tables: Tables) -> Tensor:
        self.inputs.fill(batch, tables)
        self.captured.replay()
        return self.captured.result[: len(batch.outputs)]


class Graphs:
    """Every graph is captured in the constructor, so no request ever waits for a capture."""

    def __init__(self, forward: Callable[[Inputs], Tensor], layout: KvLayout, max_batch: int, max_length: int) -> None:
        self._row_counts = sorted({min(count, max_batch) for count in _NUM_ROWS})
        self._widths = sorted({num_blocks_for(min(length, max_length), layout.block_size) for length in _LENGTHS})
        shapes = sorted((_decoding(count, width) for count in self._row_counts for width in self._widths), reverse=True)
        num_entries = layout.num_groups * max(shape.num_tables * shape.width for shape in shapes)
        table_memory = torch.zeros(num_entries, dtype=torch.int32, device=device.DEVICE)
        all_inputs = [Inputs(shape, layout.num_groups, layout.num_state_blocks, table_memory) for shape in shapes]
        captured = device.capture(partial(forward, inputs) for inputs in all_inputs)
        self._graphs = dict(zip(shapes, map(Graph, all_inputs, captured), strict=True))

    def find(self, batch: Batch) -> Graph | None:
        """The smallest graph that holds the batch, if any does."""
        needed = Shape.of(batch)
        if needed.num_chunks or batch.layers is not None:
            return None
        shape = _decoding(_round_up(needed.num_singles, self._row_counts), _round_up(needed.width, self._widths))
        return self._graphs.get(shape)


def _decoding(num_rows: int, width: int) -> Shape:
    return Shape(num_rows, num_singles=num_rows, num_chunks=0, most_chunk_tokens=0, num_outputs=num_rows, width=width)


def _round_up(size: int, ascending_sizes: list[int]) -> int:
    """A size that is larger than all of them stays as it is."""
    index = bisect_left(ascending_sizes, size)
    return ascending_sizes[index] if index < len(ascending_sizes) else size
