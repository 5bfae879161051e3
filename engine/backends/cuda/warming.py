"""Has an attention that compiles at first use meet every kind of batch at start-up.

flash-attn-4 picks its kernel by the numbers of rows and tokens, and compiling one holds the GIL for seconds: enough for
a serving worker to be given up. Where its choice turns depends on the card and the model. So it is called with sizes
that lie less than a factor of two apart, which costs next to nothing wherever it already has the kernel.
"""

from collections.abc import Iterator

import torch

from . import device
from .graphs import GraphLimits
from .inputs import Rows


def empty_chunks(limits: GraphLimits) -> Iterator[Rows]:
    """Each has room for its `most_tokens`, and none of them, as in a graph that is all padding."""
    for num_rows in _sizes(limits.max_batch):
        length_sums = torch.arange(num_rows + 1, dtype=torch.int32, device=device.DEVICE)
        starts = torch.zeros_like(length_sums)
        lengths = starts.new_ones(num_rows)
        tables = starts.new_zeros(num_rows, 1)
        for num_tokens in _sizes(limits.most_tokens):
            yield Rows(slice(num_tokens), num_tokens, starts, lengths, length_sums, tables)


def _sizes(most: int) -> list[int]:
    """1, 2, 3, 5, 9, 17 and so on, since thresholds tend to be powers of two."""
    return sorted({1, most, *(min(2**power + 1, most) for power in range(most.bit_length()))})
