"""CUDA graphs for whole steps, which would otherwise wait for Python to launch some 400 kernels.

A graph has a fixed shape, and reads its inputs from a buffer of its own. A batch takes the smallest graph that holds
it, and inputs.py pads it. No operation mixes tokens of different rows, so even a NaN that padding finds stays in a
result that is thrown away. Attention is captured with the rest: it reads each row's bounds on the device, and a row
without tokens costs it only programs that return at once.

Widths come in several sizes because attention splits the keys among programs by the table's width. It does so by the
number of rows too, which is why a step with few singles has graphs of its own.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product, starmap
from typing import NamedTuple

import torch
from torch import Tensor

from ...kv.keys import num_blocks_for
from ...kv.layout import KvLayout
from ..batch import Batch
from . import device
from .inputs import Inputs, Shape
from .tables import Tables

# For steps that only decode.
_NUM_ROWS = (1, 2, 4, 8, 16, 32, 48, *range(64, 513, 32))
_LENGTHS = (2048, 8192, 32768, 131072, 1 << 20)
# For steps with chunks. Large matrix products take their tokens 128 at a time, so this padding costs them little.
_MIXED_TOKENS = (32, 64, *range(128, 2561, 128))
_MIXED_SINGLES = (16, 512)
_MIXED_LENGTHS = (8192, 1 << 20)
_MAX_CHUNKS = 8


class GraphLimits(NamedTuple):
    """Of the steps that a worker plans."""

    max_batch: int
    chunk_tokens: int
    max_length: int

    @property
    def most_tokens(self) -> int:
        return self.max_batch - 1 + self.chunk_tokens


class Graph(NamedTuple):
    inputs: Inputs
    captured: device.CapturedGraph

    def run(self, batch: Batch, tables: Tables) -> Tensor:
        self.inputs.fill(batch, tables)
        self.captured.replay()
        return self.captured.result[: len(batch.outputs)]


class _DecodingShapes:
    def __init__(self, limits: GraphLimits, block_size: int) -> None:
        self._row_counts = _up_to(limits.max_batch, _NUM_ROWS)
        self._widths = _widths(limits.max_length, _LENGTHS, block_size)

    def __iter__(self) -> Iterator[Shape]:
        return starmap(self._shape, product(self._row_counts, self._widths))

    def round_up(self, needed: Shape) -> Shape:
        return self._shape(_round_up(needed.num_singles, self._row_counts), _round_up(needed.width, self._widths))

    def _shape(self, num_rows: int, width: int) -> Shape:
        return Shape(num_rows, num_rows, num_chunks=0, most_chunk_tokens=0, num_outputs=num_rows, width=width)


class _MixedShapes:
    def __init__(self, limits: GraphLimits, block_size: int) -> None:
        self._token_counts = _up_to(limits.most_tokens, _MIXED_TOKENS) if limits.chunk_tokens > 1 else []
        self._single_counts = _up_to(limits.max_batch, _MIXED_SINGLES)
        self._widths = _widths(limits.max_length, _MIXED_LENGTHS, block_size)
        self._num_chunks = min(limits.max_batch, _MAX_CHUNKS)

    def __iter__(self) -> Iterator[Shape]:
        return starmap(self._shape, product(self._token_counts, self._single_counts, self._widths))

    def round_up(self, needed: Shape) -> Shape | None:
        has_scored_row = needed.num_outputs > needed.num_singles + needed.num_chunks
        if has_scored_row or needed.num_chunks > self._num_chunks:
            return None
        num_tokens = _round_up(needed.num_tokens, self._token_counts)
        num_singles = _round_up(needed.num_singles, self._single_counts)
        return self._shape(num_tokens, num_singles, _round_up(needed.width, self._widths))

    def _shape(self, num_tokens: int, num_singles: int, width: int) -> Shape:
        num_singles = min(num_singles, num_tokens)
        num_outputs = min(num_singles + self._num_chunks, num_tokens - 1)  # some chunk has a token that is no output
        return Shape(num_tokens, num_singles, self._num_chunks, num_tokens, num_outputs, width, parts_overlap=True)


class Graphs:
    """Every graph is captured in the constructor, so no request ever waits for a capture."""

    def __init__(self, forward: Callable[[Inputs], Tensor], layout: KvLayout, limits: GraphLimits) -> None:
        self._decoding = _DecodingShapes(limits, layout.block_size)
        self._mixed = _MixedShapes(limits, layout.block_size)
        largest_first = sorted({*self._decoding, *self._mixed}, reverse=True)
        num_entries = layout.num_groups * max(shape.num_tables * shape.width for shape in largest_first)
        table_memory = torch.zeros(num_entries, dtype=torch.int32, device=device.DEVICE)
        inputs = [Inputs(shape, layout.num_groups, layout.num_state_blocks, table_memory) for shape in largest_first]
        captured = device.capture(partial(forward, each) for each in inputs)
        self._graphs = dict(zip(largest_first, map(Graph, inputs, captured), strict=True))

    def find(self, batch: Batch) -> Graph | None:
        """The smallest graph that holds the batch, if any does."""
        if batch.layers is not None:
            return None
        needed = Shape.of(batch)
        shape = (self._mixed if needed.num_chunks else self._decoding).round_up(needed)
        return None if shape is None else self._graphs.get(shape)


def _up_to(limit: int, sizes: Iterable[int]) -> list[int]:
    return sorted({min(size, limit) for size in sizes})


def _widths(max_length: int, lengths: Iterable[int], block_size: int) -> list[int]:
    return sorted({num_blocks_for(length, block_size) for length in _up_to(max_length, lengths)})


def _round_up(size: int, ascending_sizes: list[int]) -> int:
    """A size that is larger than all of them stays as it is, and so finds no graph."""
    index = bisect_left(ascending_sizes, size)
    return ascending_sizes[index] if index < len(ascending_sizes) else size
