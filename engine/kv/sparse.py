"""Which blocks a generated token reads under `kv.sparse_tokens`. Every backend follows this rule.

    blocks   | first |  .  .  chosen  .  .  .  chosen  chosen  .  .  | latest |

Each full block has a *sketch* of its keys: the range of every dim, and in which quarter of it each key lies. A query's
score for a block is its best product with a sketched key. Each KV head chooses for itself, and a block's merit is how
near it comes to the best block's score, for whichever of that head's queries it comes nearest.

The ranges alone, which are Quest's bounds (Tang et al., 2024), lose most of the facts that exact attention finds.

The choice depends only on the token and its context, so a replay repeats it. A prompt is always read exactly.
"""

from typing import NamedTuple, Self

VERSION = 1  # goes into the keys of the blocks that are computed so. It must change with the rule
MIN_BLOCKS = 4
_LATEST_SHARE = 8  # one in so many
_DIM_PADDING = 64
_TOKEN_PADDING = 16


class Sparsity(NamedTuple):
    num_blocks: int  # that a token reads
    num_latest: int  # of those, with the token's own

    @classmethod
    def of(cls, sparse_tokens: int, block_size: int) -> Self:
        num_blocks = -(-sparse_tokens // block_size)
        return cls(num_blocks, max(2, num_blocks // _LATEST_SHARE))


def first_sparse_position(num_prompt_tokens: int, sparse_tokens: int) -> int:
    return max(num_prompt_tokens, sparse_tokens)


def sketch_bytes(head_dim: int, block_size: int) -> int:
    """For one KV head of one block. Each dim has two numbers of 16 bits, and two bits for each token."""
    num_dims = head_dim + -head_dim % _DIM_PADDING
    num_tokens = block_size + -block_size % _TOKEN_PADDING
    return num_dims * (4 + num_tokens // 4)
