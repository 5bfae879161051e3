"""Keeps the residual stream between two stages of a pipeline in blocks of the pool, so that links move it as KV.

Its bytes are copied and never rounded, so a cut between layers changes no bit.
"""

import numpy as np
import torch
from torch import Tensor

from ..backends.cuda import device
from ..kv.keys import num_blocks_for
from ..step import Row


class Residuals:
    def __init__(self, pool: Tensor, block_size: int, width: int, dtype: torch.dtype, on_gpu: bool) -> None:
        token_bytes = width * dtype.itemsize
        self._num_slots = pool.shape[1] // token_bytes  # in one block
        self._slots: Tensor = pool[:, : self._num_slots * token_bytes].view(len(pool), self._num_slots, token_bytes)
        self._block_size = block_size
        self._dtype = dtype
        self._on_gpu = on_gpu
        # For the tokens of one block of KV. It is more than 1 only with very few layers, or very few bits.
        self.num_blocks = num_blocks_for(block_size, self._num_slots) if self._num_slots else 0

    def read(self, row: Row) -> Tensor:
        """[tokens, width]."""
        return self._slots[self._places(row)].view(self._dtype)

    def write(self, row: Row, residuals: Tensor) -> None:
        self._slots[self._places(row)] = residuals.view(torch.uint8)

    def _places(self, row: Row) -> tuple[Tensor, Tensor]:
        """The block and the slot of each token."""
        assert row.stage is not None
        offsets = row.start % self._block_size + np.arange(len(row.token_ids))  # from the row's first block of KV
        kv_block, kv_slot = np.divmod(offsets, self._block_size)
        part, slot = np.divmod(kv_slot, self._num_slots)
        block = np.array(row.stage.residual_blocks)[kv_block * self.num_blocks + part]
        places = np.stack([block, slot])
        blocks, slots = device.upload(places) if self._on_gpu else torch.from_numpy(places)
        return blocks, slots
