"""`score` of ../sparse.py in Triton, which never widens the sketches in memory."""

import triton
import triton.language as tl
from torch import Tensor

from ..sparse import Sketches

_SLOT_TILE = 32


def score(queries: Tensor, sketches: Sketches, tables: Tensor) -> Tensor:
    num_tokens, num_kv_heads, group, head_dim = queries.shape
    width = tables.shape[1]
    scores = queries.new_empty(num_tokens, num_kv_heads, group, width)
    _score[width, num_kv_heads, num_tokens](
        queries.contiguous(),
        *sketches,
        tables.contiguous(),
        scores,
        GROUP=group,
        DIM=head_dim,
        PADDED_DIM=triton.next_power_of_2(head_dim),
        BLOCK_SIZE=sketches.codes.shape[2],
        SLOT_TILE=_SLOT_TILE,
    )
    return scores


@triton.jit
def _score(
    queries,
    levels,
    codes,
    tables,
    scores,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SLOT_TILE: tl.constexpr,
):
    index, kv_head, token = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    width, num_kv_heads = tl.num_programs(0), tl.num_programs(1)
    sketch = tl.load(tables + token * width + index) * num_kv_heads + kv_head
    dims = tl.arange(0, PADDED_DIM)[None, :]
    lowest = tl.load(levels + 2 * sketch * DIM + dims, dims < DIM, 0.0).to(tl.float32)
    step = tl.load(levels + (2 * sketch + 1) * DIM + dims, dims < DIM, 0.0).to(tl.float32)
    for member in range(GROUP):
        head = (token * num_kv_heads + kv_head) * GROUP + member
        query = tl.load(queries + head * DIM + dims, dims < DIM, 0.0)
        best = tl.full([SLOT_TILE], float("-inf"), tl.float32)
        for first in range(0, BLOCK_SIZE, SLOT_TILE):
            slots = tl.minimum(first + tl.arange(0, SLOT_TILE), BLOCK_SIZE - 1)[:, None]
            packed = tl.load(codes + (sketch * BLOCK_SIZE + slots) * ((DIM + 3) // 4) + dims // 4, dims < DIM, 0)
            keys = lowest + step * (packed.to(tl.int32) >> dims % 4 * 2 & 3).to(tl.float32)
            best = tl.maximum(best, tl.sum(query * keys, 1))
        tl.store(scores + head * width + index, tl.max(best, 0))
