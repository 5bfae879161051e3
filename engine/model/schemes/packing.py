"""Takes codes out of the words that hold them. Every layout fills a word from its low end."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..formats import Format


def as_bytes(words: Tensor) -> Tensor:
    """[..., words] as [..., 4 * words]. Codes stay in their order, as the host is little-endian."""
    return words.contiguous().unsqueeze(-1).view(torch.uint8).flatten(-2)


def split_bytes(pairs: Tensor) -> Tensor:
    """[..., bytes] as [..., 2 * bytes], with a code of four bits in each."""
    wide = pairs.to(torch.int16)  # many times quicker than to interleave two tensors
    wide |= wide << 4
    wide &= 0x0F0F
    return as_bytes(wide)


def split_rows(words: Tensor, format: Format, order: Sequence[int] | None = None) -> Tensor:
    """[words, columns] as [codes, columns], for codes packed down the columns. `order` has the row of each field."""
    words = words.contiguous()
    num_fields = 32 // format.bits
    codes = torch.empty(len(words), num_fields, words.shape[1], dtype=torch.uint8)
    for field, row in enumerate(order or range(num_fields)):
        codes[:, row] = words >> field * format.bits  # only the low byte is kept
    codes &= 2**format.bits - 1
    return codes.flatten(0, 1)
