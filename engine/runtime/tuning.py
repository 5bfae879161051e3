"""Runs the steps by which a GPU's tiles are chosen: a whole chunk, and a few rows that decode after it."""

from typing import TYPE_CHECKING, Any, cast

import torch

from .. import defaults
from ..backends.batch import Batch
from ..backends.codec import Codec
from ..backends.cuda import device
from ..backends.cuda.speedups import Speedups
from ..config import Config
from ..kv.keys import num_blocks_for
from ..kv.layout import KvLayout
from ..model.decoder import Decoder
from ..placement import Placement
from ..step import BlockId, Row, SequenceId

if TYPE_CHECKING:  # it needs Triton
    from ..backends.cuda.backend import CudaBackend

_LIMIT_S = 3.0
_MAX_THREADS = 8
_MAX_CHUNK_TOKENS = 2048
_NUM_DECODING_ROWS = 8
_ID_STRIDE = 997  # the tokens differ, or they would all choose the same experts


def choose_tiles(
    decoder: Decoder[Any, Any, Any], layout: KvLayout, codec: Codec | None, config: Config, placement: Placement
) -> None:
    """A group's ranks must all call at once. The backend is left attached to a pool that is of no more use."""
    model = layout.shard.model
    length = min(defaults.chunk_tokens(config, "cuda"), _MAX_CHUNK_TOKENS, max(model.max_positions - 1, 1))
    num_blocks = layout.num_state_blocks + layout.num_groups * num_blocks_for(length + 1, layout.block_size)
    table = tuple(map(BlockId, range(num_blocks)))
    token_ids = tuple(index * _ID_STRIDE % model.vocab_size for index in range(length + _NUM_DECODING_ROWS))
    chunk = [Row(SequenceId(-1), 0, token_ids[:length], table)]
    singles = [Row(SequenceId(-1), length, (token_id,), table) for token_id in token_ids[length:]]

    def steps() -> None:
        for rows in (chunk, singles):
            batch = Batch.of(rows, layout.block_size, layout.num_groups, layout.num_state_blocks)
            hidden = decoder.backend.run(decoder.forward, batch)  # each stage on its own
        if layout.shard.has_head:
            decoder.logits(hidden)

    backend = cast("CudaBackend", decoder.backend)
    backend.attach(torch.zeros(num_blocks, layout.block_bytes, dtype=torch.uint8, device=device.DEVICE), codec)
    speedups = Speedups(device.cache_folder() / "tiles.json", device.describe())
    limit_s = _LIMIT_S if placement.memory_share == 1 else 0.0  # a neighbour's steps would spoil the timings for good
    backend.tuner.tune(steps, speedups, limit_s, min(placement.num_threads, _MAX_THREADS))
