"""A batch on the device. All its arrays but the tables travel in one buffer, whose layout depends only on a shape.

The rows are attended to in two parts, as they want different tiles:

    tokens   | singles: the leading rows of one token | chunks: all the other rows | padding |

A shape may be larger than its batch. A padding token is token 0 at position 0, and writes no KV. A padding row has no
state, and sees at most one slot of block 0.

A graph cannot know where the singles end, so there the parts *overlap*. The singles take as many tokens as there could
be of them, the chunks take all, and each part's `starts` say which are really its own:

    singles  | own         | - - - - - |
    chunks   | - - - - - - | own                     | - - - - - |
"""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..batch import Batch, Indices
from . import device
from .tables import PADDING_SEAT, Tables

_NOWHERE = -1  # the block of a padding token, or of a padding row's state
_ALIGNMENT = 4  # in int32s: Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes

_T = TypeVar("_T")
_Array = TypeVar("_Array", Indices, Tensor)


class Shape(NamedTuple):
    """How much `Inputs` have room for."""

    num_tokens: int
    num_singles: int
    num_chunks: int
    most_chunk_tokens: int
    num_outputs: int
    width: int  # of the tables
    parts_overlap: bool = False

    @classmethod
    def of(cls, batch: Batch) -> Self:
        num_singles = count_singles(batch)
        return cls(
            num_tokens=len(batch.token_ids),
            num_singles=num_singles,
            num_chunks=len(batch.rows) - num_singles,
            most_chunk_tokens=max(batch.counts[num_singles:].tolist(), default=0),
            num_outputs=len(batch.outputs),
            width=int(batch.widths.max()),
        )

    @property
    def first_chunk_token(self) -> int:
        return 0 if self.parts_overlap else self.num_singles

    @property
    def first_chunk_table(self) -> int:
        return _aligned(self.num_singles)

    @property
    def num_tables(self) -> int:
        return self.first_chunk_table + _aligned(self.num_chunks)


@dataclass(frozen=True)
class Rows:
    """One part, which may be empty. The tensors are int32."""

    tokens: slice  # its place in the batch
    most_tokens: int  # in any one row
    starts: Tensor  # [rows + 1]: each row's first token, counted within `tokens`
    lengths: Tensor  # [rows]: the context, new tokens included
    length_sums: Tensor  # [rows + 1]
    tables: Tensor  # [rows, blocks]


@dataclass(frozen=True)
class GroupInputs:
    """What one group of layers needs to find its KV."""

    blocks: Tensor  # where each token's KV goes; negative for nowhere
    singles: Rows
    chunks: Rows


class Overlap(NamedTuple):
    """Which tokens are whose, where the parts overlap. Each is [tokens, 1]."""

    is_single: Tensor
    is_padding: Tensor

    def join(self, singles: Tensor, chunks: Tensor) -> Tensor:
        """Both parts' results, in place of the chunks'. Padding gets zeros, so that it all chooses the same experts."""
        leading = chunks[: len(singles)]
        torch.where(self.is_single, singles, leading, out=leading)
        return chunks.masked_fill_(self.is_padding, 0)


class _Buffer(NamedTuple, Generic[_T]):
    """The size of each array in the buffer, or a view of each."""

    token_ids: _T
    positions: _T
    adapters: _T
    carried: _T  # the targets, then the sources
    blocks: _T
    outputs: _T
    row_starts: _T
    states: _T
    seats: _T
    single_starts: _T
    single_lengths: _T
    single_sums: _T
    chunk_starts: _T
    chunk_lengths: _T
    chunk_sums: _T


class Inputs:
    """Tensors of one shape, which `fill` gives the values of one batch after another. They begin as all padding."""

    def __init__(self, shape: Shape, num_groups: int, num_state_blocks: int, table_memory: Tensor | None) -> None:
        """Inputs that are never in use at once may share `table_memory`, which is flat and begins as zeros."""
        self._shape = shape
        sizes = _sizes(shape, num_groups, num_state_blocks)
        self._packed = np.zeros(sum(_aligned(math.prod(size)) for size in sizes), np.int32)
        self._on_host = _views(self._packed, sizes)
        self._pad()
        self._padding = self._packed.copy()
        self._buffer = device.upload(self._packed)
        views = _views(self._buffer, sizes)

        table_sizes = (num_groups, shape.num_tables, shape.width)
        if table_memory is None:
            table_memory = self._buffer.new_empty(math.prod(table_sizes))
        self._tables = table_memory[: math.prod(table_sizes)].view(table_sizes)
        self._seats = views.seats
        self._carried = views.carried

        self.token_ids = views.token_ids
        self.positions = views.positions
        self.adapters = views.adapters  # of each token
        self.row_starts = views.row_starts
        self.states = views.states  # [rows, blocks]; negative for a row that is to write none
        self.outputs = None if shape.num_outputs == shape.num_tokens else views.outputs  # None is all of the tokens
        self.groups = [self._group(views, group) for group in range(num_groups)]

    def fill(self, batch: Batch, tables: Tables) -> None:
        """The stream's order keeps these values from overwriting those of a step that has not run yet."""
        seats = tables.update(batch, self._shape.width)
        self._packed[:] = self._padding
        self._write_tokens(batch, tables.look_up(seats.repeat(batch.counts), batch.positions // batch.block_size))
        self._write_rows(batch, seats)
        device.upload(self._packed, into=self._buffer)
        tables.gather(self._seats, into=self._tables)
        if batch.carried is not None:
            targets, sources = self._carried[:, : len(batch.carried.targets)].unbind()
            self.token_ids.index_put_((targets,), batch.carried.sampled.index_select(0, sources).int())

    def find_overlap(self) -> Overlap | None:
        """It reads no value, so a graph can capture it."""
        if not self._shape.parts_overlap:
            return None
        tokens = torch.arange(self._shape.num_tokens, device=self._buffer.device)[:, None]
        starts = self.groups[0].chunks.starts
        return Overlap(tokens[: self._shape.num_singles] < starts[0], tokens >= starts[-1])

    def _group(self, views: _Buffer[Tensor], group: int) -> GroupInputs:
        shape = self._shape
        singles = Rows(
            tokens=slice(shape.num_singles),
            most_tokens=1,
            starts=views.single_starts,
            lengths=views.single_lengths,
            length_sums=views.single_sums,
            tables=self._tables[group, : shape.num_singles],
        )
        chunks = Rows(
            tokens=slice(shape.first_chunk_token, None),
            most_tokens=shape.most_chunk_tokens,
            starts=views.chunk_starts,
            lengths=views.chunk_lengths,
            length_sums=views.chunk_sums,
            tables=self._tables[group, shape.first_chunk_table :][: shape.num_chunks],
        )
        return GroupInputs(views.blocks[group, : shape.num_tokens], singles, chunks)

    def _pad(self) -> None:
        host = self._on_host
        host.blocks[:] = host.states[:] = _NOWHERE
        host.seats[:] = PADDING_SEAT
        host.single_starts[:] = host.single_sums[:] = np.arange(len(host.single_starts))
        host.chunk_sums[:] = np.arange(len(host.chunk_sums))
        host.single_lengths[:] = host.chunk_lengths[:] = 1

    def _write_tokens(self, batch: Batch, blocks: Indices) -> None:
        host = self._on_host
        num_tokens = len(batch.token_ids)
        host.token_ids[:num_tokens] = batch.token_ids
        host.positions[:num_tokens] = batch.positions
        host.blocks[:, :num_tokens] = blocks
        host.outputs[: len(batch.outputs)] = batch.outputs
        if batch.adapters is not None:
            host.adapters[:num_tokens] = batch.token_adapters
        if batch.carried is not None:
            host.carried[:, : len(batch.carried.targets)] = batch.carried.targets, batch.carried.sources

    def _write_rows(self, batch: Batch, seats: Indices) -> None:
        host = self._on_host
        _write_starts(host.row_starts, batch.row_starts)
        host.states[: len(seats)] = batch.states

        num_singles = count_singles(batch)
        host.seats[:num_singles] = seats[:num_singles]
        host.single_lengths[:num_singles] = batch.lengths[:num_singles]
        host.single_lengths.cumsum(out=host.single_sums[1:])

        num_chunks = len(seats) - num_singles
        if num_chunks:
            host.seats[self._shape.first_chunk_table :][:num_chunks] = seats[num_singles:]
            host.chunk_lengths[:num_chunks] = batch.lengths[num_singles:]
            host.chunk_lengths.cumsum(out=host.chunk_sums[1:])
            _write_starts(host.chunk_starts, batch.row_starts[num_singles:] - self._shape.first_chunk_token)
            _write_starts(host.single_starts, batch.row_starts[: num_singles + 1])


def count_singles(batch: Batch) -> int:
    """Row r starts at token r exactly when every row before it has one token."""
    if len(batch.token_ids) == len(batch.rows):
        return len(batch.rows)
    return int(np.count_nonzero(batch.row_starts == np.arange(len(batch.row_starts)))) - 1


def stage(batch: Batch, tables: Tables | None = None) -> Inputs:
    """Queue the upload of a batch, with no padding. Without `tables` that earlier steps have filled, all of it."""
    inputs = Inputs(Shape.of(batch), batch.num_groups, batch.states.shape[1], table_memory=None)
    inputs.fill(batch, tables or Tables(batch.num_groups))
    return inputs


def _sizes(shape: Shape, num_groups: int, num_state_blocks: int) -> _Buffer[tuple[int, ...]]:
    num_rows = shape.num_singles + shape.num_chunks
    return _Buffer(
        token_ids=(shape.num_tokens,),
        positions=(shape.num_tokens,),
        adapters=(shape.num_tokens,),
        carried=(2, _aligned(num_rows)),
        blocks=(num_groups, _aligned(shape.num_tokens)),
        outputs=(shape.num_outputs,),
        row_starts=(num_rows + 1,),
        states=(num_rows, num_state_blocks),
        seats=(shape.num_tables,),
        single_starts=(shape.num_singles + 1,),
        single_lengths=(shape.num_singles,),
        single_sums=(shape.num_singles + 1,),
        chunk_starts=(shape.num_chunks + 1,),
        chunk_lengths=(shape.num_chunks,),
        chunk_sums=(shape.num_chunks + 1,),
    )


def _views(buffer: _Array, sizes: _Buffer[tuple[int, ...]]) -> _Buffer[_Array]:
    starts = accumulate((_aligned(math.prod(size)) for size in sizes), initial=0)
    views = [buffer[at : at + math.prod(size)].reshape(size) for size, at in zip(sizes, starts, strict=False)]
    return _Buffer(*views)


def _write_starts(target: Indices, starts: Indices) -> None:
    """The rows after these have no tokens."""
    target[: len(starts)] = starts
    target[len(starts) :] = starts[-1]


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
