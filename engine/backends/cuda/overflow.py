"""Attention for a row whose context has outgrown the pool. One layer of it is taken in pieces, with a running softmax.

    staged     the host gathers a piece into pinned memory while the GPU takes in the one before, and attends to it
    on host    the native kernels attend to the pieces where they lie, and only the query and the softmax cross the bus

A chunk is always staged, as its tokens share the copy. A single token goes whichever way has lately been quicker.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ...kv.layout import KvLayout
from ...model.spec import AttentionSpec
from ..batch import Batch, Indices
from ..layer_kv import KvView, LayerKv
from ..overflow import Overflow
from . import device, paged
from .inputs import Rows
from .quantized import Coding

if TYPE_CHECKING:
    from ..cpu.host_attention import HostAttention

_PIECE_BYTES = 16 << 20
_NUM_PIECES_AHEAD = 2  # that may wait in pinned memory
_RETRY_DISCOUNT = 0.999  # the slower way looks this much quicker each time that it is passed over


class Way(Enum):
    STAGED = auto()
    ON_HOST = auto()


class Rates:
    """What a key has lately cost a single token, each way. One that has not been tried looks free."""

    def __init__(self) -> None:
        self._key_s = dict.fromkeys(Way, 0.0)

    def choose(self) -> Way:
        quicker, slower = sorted(Way, key=self._key_s.__getitem__)
        self._key_s[slower] *= _RETRY_DISCOUNT
        return quicker

    def observe(self, way: Way, key_s: float) -> None:
        """A slow run counts only half, as it may have met a compilation or a busy host."""
        before_s = self._key_s[way] or key_s
        self._key_s[way] = min(key_s, (before_s + key_s) / 2)


@dataclass(frozen=True)
class LongRow:
    tokens: slice  # its place in the batch
    length: int
    table: Indices
    alone: Rows  # as if the batch had no other

    @classmethod
    def of(cls, batch: Batch, index: int) -> "LongRow":
        count, length = batch.counts.item(index), batch.lengths.item(index)
        starts, lengths = (device.upload(np.array(values, np.int32)) for values in ([0, count], [length]))
        unused = lengths[:, None]
        alone = Rows(slice(count), count, starts, lengths, length_sums=unused, tables=unused)
        table = np.array(batch.entries(index, 0)[:: batch.num_groups], np.int32)
        return cls(slice(batch.row_starts.item(index), batch.row_starts.item(index + 1)), length, table, alone)


class OverflowAttention:
    def __init__(self, layout: KvLayout, overflow: Overflow, num_in_pool: int, invariant: bool) -> None:
        self.rates = Rates()
        self._block_size = layout.block_size
        self._first_index = overflow.plan.first_index
        self._num_in_pool = num_in_pool
        self._invariant = invariant
        self._multiple = paged.piece_multiple(layout.block_size)
        widest_bytes = max(map(layout.layer_bytes, layout.layers))
        self._piece_tokens = max(1, _PIECE_BYTES // widest_bytes // self._multiple) * self._multiple
        self._on_host = None if invariant else _host_attention(layout, overflow)
        self._uploads: deque[Callable[[], None]] = deque()  # each waits for a piece to have left pinned memory

    def attend(
        self,
        row: LongRow,
        layer: int,
        spec: AttentionSpec,
        kv: LayerKv,
        queries: Tensor,
        coding: Coding | None,
        sink_logits: Tensor | None,
    ) -> Tensor:
        """`queries` are the row's own. The device must be idle, as it is after a write to the overflow."""

        def stage(softmax: paged.Softmax, *ranges: range) -> Tensor:
            for positions in ranges:
                for start in positions[:: self._piece_tokens]:
                    piece = paged.Piece(start, min(start + self._piece_tokens, positions.stop), softmax)
                    staged = self._gather(kv, row.table[start // self._block_size : -(-piece.end // self._block_size)])
                    own_coding = coding and coding.over(staged)
                    keys, values = staged.data[:, 0], staged.data[:, -1]
                    attended = paged.attend(
                        queries, keys, values, row.alone, spec, own_coding, sink_logits, self._invariant, piece=piece
                    )
            return attended.flatten(1)

        no_keys = paged.Softmax.of_no_keys(len(queries) * spec.num_heads, spec.value_dim)
        middle = self._wholly_on_host(row)
        if self._on_host is None or len(queries) > 1 or spec.window or not middle:
            return stage(no_keys, range(row.length))

        way = self.rates.choose()
        began_s = time.perf_counter()
        if way is Way.STAGED:
            attended = stage(no_keys, range(row.length))
        else:
            blocks = row.table[middle.start // self._block_size : middle.stop // self._block_size] - self._num_in_pool
            mean, log_totals = self._on_host.attend(layer, spec, queries[0].float().cpu(), blocks)
            peaks_and_totals = torch.stack([log_totals, torch.ones_like(log_totals)], dim=1)
            softmax = paged.Softmax(device.upload(mean.numpy()), device.upload(peaks_and_totals.numpy()))
            attended = stage(softmax, range(middle.start), range(middle.stop, row.length))
        device.mark()()
        self.rates.observe(way, (time.perf_counter() - began_s) / row.length)
        return attended

    def _wholly_on_host(self, row: LongRow) -> range:
        """The positions of whole pieces in the overflow, short of the last token."""
        start = -(-self._first_index * self._block_size // self._multiple) * self._multiple
        return range(start, (row.length - 1) // self._multiple * self._multiple)

    def _gather(self, kv: LayerKv, blocks: Indices) -> KvView:
        """Queue a copy of the blocks, in which those of the pool come first."""
        assert kv.in_overflow is not None
        staged = kv.in_pool.new_empty(len(blocks), self._block_size)
        num_near = int(np.count_nonzero(blocks < self._num_in_pool))
        if num_near:
            staged[:num_near] = kv.in_pool[device.upload(blocks[:num_near])]
        if num_near == len(blocks):
            return staged

        if len(self._uploads) == _NUM_PIECES_AHEAD:
            self._uploads.popleft()()
        far = torch.from_numpy(blocks[num_near:] - self._num_in_pool)
        for target, source in zip(staged[num_near:], kv.in_overflow, strict=True):
            target.copy_(torch.index_select(source, 0, far, out=device.pinned_like(target)), non_blocking=True)
        self._uploads.append(device.mark())
        kv.unload()
        return staged


def _host_attention(layout: KvLayout, overflow: Overflow) -> "HostAttention | None":
    """None unless the native kernels are built, and can read these blocks in place."""
    if overflow.is_on_disk or layout.quantized or layout.dtype != "bfloat16":
        return None
    try:
        from ..cpu.host_attention import HostAttention
    except ImportError:
        return None
    return HostAttention(layout, overflow, torch.get_num_threads())
