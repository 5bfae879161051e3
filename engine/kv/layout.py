"""How many bytes KV takes, and where each layer's lies.

A block holds the keys and values of one *group* of layers for `block_size` tokens. Most models are a single group. If
some layers slide and others do not, the full ones are group 0, and the sliding ones are dealt into further groups of
that size. So all blocks are equal and come from one pool, yet a sliding layer's can be freed as they leave the window.

    layers   s s s s s F s s s s s F s s
    group    1 1 2 2 3 0 3 4 4 5 5 0 6 6
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..errors import StartError
from ..model.shard import Shard

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
CODE_BITS = {"fp8": 8, "int8": 8, "int4": 4, "int2": 2}
SCALE_BYTES = 2  # each quantized key and value has one bfloat16 scale


class LayerPlace(NamedTuple):
    group: int
    depth: int  # which of a block's layers


@dataclass(frozen=True)
class KvLayout:
    """One rank's blocks. The order of the numbers inside a block is the backend's business.

    The shard's layers may differ in anything but the number and the size of their KV heads.
    """

    shard: Shard
    dtype: str
    block_size: int
    kv_dtype: str = "auto"  # a key of CODE_BITS, or "auto" for KV in `dtype`

    def __post_init__(self) -> None:
        if self.quantized and self.head_dim % 16:
            raise StartError(
                f"kv.dtype is {self.kv_dtype}, which needs a head_dim that is a multiple of 16, and this model's is "
                f"{self.head_dim}: set kv.dtype to auto"
            )

    @property
    def quantized(self) -> bool:
        return self.kv_dtype != "auto"

    @cached_property
    def group_window(self) -> int | None:
        """The window of every group but the first, if there are several."""
        windows = [layer.attention.window for layer in self.shard.layer_specs]
        if None not in windows or not self.shard.model.groups_layers:
            return None
        return max(filter(None, windows), default=None)

    @cached_property
    def places(self) -> tuple[LayerPlace, ...]:
        """One for each of the shard's layers."""
        slides = [bool(self.group_window and layer.attention.window) for layer in self.shard.layer_specs]
        full_first = sorted(range(len(slides)), key=slides.__getitem__)
        group_size = slides.count(False)
        return tuple(LayerPlace(*divmod(full_first.index(layer), group_size)) for layer in range(len(slides)))

    @cached_property
    def num_groups(self) -> int:
        return 1 + max(place.group for place in self.places)

    @cached_property
    def block_depth(self) -> int:
        """How many layers a block has room for."""
        return 1 + max(place.depth for place in self.places)

    def blocks_of(self, layer: int, table: Sequence[int]) -> list[int]:
        """The entries of a sequence's table that hold one layer."""
        return list(table[self.places[layer].group :: self.num_groups])

    @property
    def num_layers(self) -> int:
        return len(self.shard.layers)

    @property
    def num_kv_heads(self) -> int:
        return len(self.shard.kv_heads)

    @cached_property
    def head_dim(self) -> int:
        (head_dim,) = {layer.attention.head_dim for layer in self.shard.layer_specs}
        return head_dim

    @property
    def vector_bytes(self) -> int:
        """The bytes of one head's key, or value, for one token."""
        if self.quantized:
            return self.head_dim * CODE_BITS[self.kv_dtype] // 8 + SCALE_BYTES
        return self.head_dim * DTYPE_BYTES[self.dtype]

    @property
    def layer_bytes(self) -> int:
        """The bytes of one layer's keys and values, for one token."""
        return 2 * self.num_kv_heads * self.vector_bytes

    @property
    def token_bytes(self) -> int:
        return self.num_layers * self.layer_bytes

    @property
    def block_bytes(self) -> int:
        return self.block_size * self.block_depth * self.layer_bytes

    def num_residual_blocks(self, dtype: str) -> int:
        """About how many blocks the residuals of one block's tokens take, between two stages of a pipeline."""
        return -(-self.shard.model.hidden_size * DTYPE_BYTES[dtype] // self.token_bytes)

    def blocks_for(self, num_tokens: int) -> int:
        """Those of all groups, if none has been freed."""
        return -(-num_tokens // self.block_size) * self.num_groups

    def blocks_in(self, num_bytes: int) -> int:
        if num_bytes < self.blocks_for(1) * self.block_bytes:
            raise StartError(
                f"the KV pool would have {max(num_bytes, 0):,} bytes, but one block of {self.block_size} tokens takes "
                f"{self.blocks_for(1) * self.block_bytes:,}: raise kv.memory, or run fewer workers on this device"
            )
        return num_bytes // self.block_bytes
