"""A batch on the device. All its arrays travel in one buffer, whose layout depends only on the batch's shape.

The rows are attended to in two parts, as they want different tiles:

    tokens   | singles: the leading rows of one token | chunks: all the other rows |
"""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice

import numpy as np
from torch import Tensor

from ..batch import Batch, Indices
from . import device

_NOWHERE = -1  # the block of a padding token
_ALIGNMENT = 4  # in int32s: Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes


@dataclass(frozen=True)
class Rows:
    """One part, which may be empty. The tensors are int32."""

    tokens: slice  # its place in the batch
    most_tokens: int  # in any one row
    starts: Tensor  # [rows + 1]: each row's first token, counted within the part
    lengths: Tensor  # [rows]: the context, new tokens included
    length_sums: Tensor  # [rows + 1]
    tables: Tensor  # [rows, blocks]


@dataclass(frozen=True)
class GroupInputs:
    """What one group of layers needs to find its KV."""

    blocks: Tensor  # where each token's KV goes; negative for nowhere
    singles: Rows
    chunks: Rows


@dataclass(frozen=True)
class Inputs:
    buffer: Tensor  # every other tensor is a view of it
    token_ids: Tensor
    positions: Tensor
    outputs: Tensor
    row_starts: Tensor
    states: Tensor  # [rows, blocks]; negative for a row that is to write none
    adapters: Tensor  # of each token
    groups: list[GroupInputs]


def count_singles(batch: Batch) -> int:
    """Row r starts at token r exactly when every row before it has one token."""
    return int(np.count_nonzero(batch.row_starts == np.arange(len(batch.row_starts)))) - 1


def stage(batch: Batch, block_size: int, num_padding: int = 0, into: Tensor | None = None) -> Inputs:
    """Queue the upload of a batch, of which the last `num_padding` tokens are to write no KV."""
    counts = np.diff(batch.row_starts)
    lengths = batch.positions[batch.row_starts[1:] - 1] + 1
    row_of_token = np.repeat(np.arange(len(counts)), counts)
    all_blocks = batch.tables[:, row_of_token, batch.positions // block_size]
    all_blocks[:, len(row_of_token) - num_padding :] = _NOWHERE

    states = batch.states.copy()
    states[len(states) - num_padding :] = _NOWHERE

    num_singles = count_singles(batch)
    singles, chunks = slice(num_singles), slice(num_singles, None)  # of the rows, and equally of the tokens
    arrays = [batch.token_ids, batch.positions, batch.outputs, batch.row_starts, states, batch.token_adapters]
    for rows in (singles, chunks):
        arrays += [_sums(counts[rows]), lengths[rows], _sums(lengths[rows])]
    for blocks, tables in zip(all_blocks, batch.tables, strict=True):
        arrays += [blocks, tables[singles], tables[chunks]]
    buffer, views = _upload(arrays, into)

    uploaded = iter(views)
    token_ids, positions, outputs, row_starts, state_blocks, adapters = islice(uploaded, 6)
    single_rows = partial(Rows, singles, 1, next(uploaded), next(uploaded), next(uploaded))
    chunk_rows = partial(Rows, chunks, int(counts.max()), next(uploaded), next(uploaded), next(uploaded))
    groups = [GroupInputs(next(uploaded), single_rows(next(uploaded)), chunk_rows(next(uploaded))) for _ in all_blocks]

    carried = batch.carried
    if carried is not None:
        targets, sources = device.upload(np.array([carried.targets, carried.sources], np.int64))
        token_ids[targets] = carried.sampled[sources].int()
    return Inputs(buffer, token_ids, positions, outputs, row_starts, state_blocks, adapters, groups)


def _sums(counts: Indices) -> Indices:
    return np.concatenate([[0], counts]).cumsum(dtype=np.int32)


def _upload(arrays: list[Indices], into: Tensor | None) -> tuple[Tensor, list[Tensor]]:
    """The one buffer on the device, and a view of it for each array."""
    padded_sizes = [array.size + -array.size % _ALIGNMENT for array in arrays]
    *starts, size = accumulate(padded_sizes, initial=0)
    packed = np.zeros(size, np.int32)
    for start, array in zip(starts, arrays, strict=True):
        packed[start : start + array.size] = array.ravel()
    buffer = device.upload(packed, into)
    return buffer, [buffer[at : at + array.size].view(array.shape) for at, array in zip(starts, arrays, strict=True)]
