"""How many bytes KV takes, and where each layer's lies.

A block holds the keys and values of one *group* of layers for `block_size` tokens. Most models are a single group. If
some layers slide and others do not, the full ones are group 0, and the sliding ones fill further groups of at most that
size. So all blocks are equal and come from one pool, yet a sliding layer's can be freed as they leave the window.

    layers   s s s s s F s s s s s F s s
    group    1 1 2 2 3 0 3 4 4 5 5 0 6 6

A sequence's recurrent state lies in blocks of that pool too: head after head and layer after layer, with as many whole
heads in each block as fit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..errors import StartError
from ..model.shard import Shard
from ..model.spec import AttentionSpec
from .sparse import MIN_BLOCKS, Sparsity, sketch_bytes

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
CODE_BITS = {"fp8": 8, "int8": 8, "int4": 4, "int2": 2}
SCALE_BYTES = 2  # each quantized key and value has one bfloat16 scale


class LayerPlace(NamedTuple):
    group: int
    depth: int  # how many layers come before it in a block
    offset: int  # and how many numbers they have for a token


@dataclass(frozen=True)
class KvLayout:
    """One rank's blocks. The order of the numbers inside a layer's part of a block is the backend's business."""

    shard: Shard
    dtype: str
    block_size: int
    kv_dtype: str = "auto"  # a key of CODE_BITS, or "auto" for KV in `dtype`

    def __post_init__(self) -> None:
        if self.quantized and not self.is_uniform:
            raise StartError(
                f"kv.dtype is {self.kv_dtype}, which is not implemented for latents, for shared KV or for layers with "
                "unequal KV heads, as this model has: set kv.dtype to auto"
            )
        if self.quantized and self.head_dim % 16:
            raise StartError(
                f"kv.dtype is {self.kv_dtype}, which needs a head_dim that is a multiple of 16, and this model's is "
                f"{self.head_dim}: set kv.dtype to auto"
            )
        if self.block_bytes < self.head_state_bytes:
            least = math.ceil(self.head_state_bytes * self.block_size / self.block_bytes)
            raise StartError(
                f"kv.block_size is {self.block_size}, but a block must hold one head's recurrent state: "
                f"raise it to {least} or more"
            )
        if self.sparsity and self.sparsity.num_blocks < MIN_BLOCKS:
            raise StartError(
                f"kv.sparse_tokens leaves a token no choice of blocks: raise it to {MIN_BLOCKS * self.block_size} "
                f"or more, which is {MIN_BLOCKS} of kv.block_size"
            )

    @property
    def quantized(self) -> bool:
        return self.kv_dtype != "auto"

    # The layers that store KV.

    @cached_property
    def layers(self) -> tuple[AttentionSpec, ...]:
        return tuple(attention for attention in self.shard.attentions if attention.reads_kv_of is None)

    @property
    def is_uniform(self) -> bool:
        """Whether every attention has keys and values of its own, and all have one shape."""
        first = self.layers[0]
        are_alike = all(layer.kv_shape == first.kv_shape for layer in self.layers)
        return are_alike and first.latent is None and self.layers == self.shard.attentions

    @property
    def num_kv_heads(self) -> int:
        """The most that a layer has."""
        return max(layer.num_kv_heads for layer in self.layers)

    @property
    def head_dim(self) -> int:
        """The widest."""
        return max(layer.head_dim for layer in self.layers)

    def layer_bytes(self, layer: AttentionSpec) -> int:
        """For one token."""
        num_vectors = math.prod(layer.kv_shape) // layer.head_dim
        if self.quantized:
            return num_vectors * (layer.head_dim * CODE_BITS[self.kv_dtype] // 8 + SCALE_BYTES)
        return num_vectors * layer.head_dim * DTYPE_BYTES[self.dtype]

    @property
    def token_bytes(self) -> int:
        return sum(map(self.layer_bytes, self.layers))

    # Groups of layers.

    @cached_property
    def group_window(self) -> int | None:
        """The window of every group but the first, if there are several."""
        windows = [layer.window for layer in self.layers]
        if None not in windows or not self.shard.model.groups_layers:
            return None
        return max(filter(None, windows), default=None)

    @cached_property
    def block_width(self) -> int:
        """How many numbers a block has room for, for each token."""
        first_group = [layer for layer in self.layers if not self._is_dealt_out(layer)]
        return max(sum(map(_width, first_group)), *map(_width, self.layers))

    @cached_property
    def places(self) -> tuple[LayerPlace, ...]:
        """One for each of `layers`."""
        places = []
        next_places = {False: LayerPlace(0, 0, 0), True: LayerPlace(1, 0, 0)}  # by whether the layer is dealt out
        for layer in self.layers:
            place = next_places[self._is_dealt_out(layer)]
            if place.offset + _width(layer) > self.block_width:
                place = LayerPlace(place.group + 1, 0, 0)
            places.append(place)
            next_places[self._is_dealt_out(layer)] = LayerPlace(
                place.group, place.depth + 1, place.offset + _width(layer)
            )
        return tuple(places)

    def _is_dealt_out(self, layer: AttentionSpec) -> bool:
        """Whether the layer belongs to a group after the first."""
        return self.group_window is not None and layer.window is not None

    @cached_property
    def num_groups(self) -> int:
        return 1 + max(place.group for place in self.places)

    @cached_property
    def block_depth(self) -> int:
        """The most layers in a block."""
        return 1 + max(place.depth for place in self.places)

    @cached_property
    def block_bytes(self) -> int:
        first = self.layers[0]
        return self.block_size * self.block_width * self.layer_bytes(first) // _width(first)

    # Sparse attention.

    @cached_property
    def sparsity(self) -> Sparsity | None:
        """The same on every rank, even on one whose own layers all slide."""
        sparse_tokens = max(attention.sparse_tokens or 0 for attention in self.shard.model.attentions)
        return Sparsity.of(sparse_tokens, self.block_size) if sparse_tokens else None

    @cached_property
    def sketched_layers(self) -> tuple[int, ...]:
        """Those of `layers` that a sparse attention reads."""
        return tuple(index for index, layer in enumerate(self.layers) if layer.sparse_tokens)

    @property
    def sketch_bytes(self) -> int:
        """Of one block. They lie beside the pool."""
        layers = [self.layers[layer] for layer in self.sketched_layers]
        return sum(layer.num_kv_heads * sketch_bytes(layer.head_dim, self.block_size) for layer in layers)

    # Recurrent state.

    @property
    def head_state_bytes(self) -> int:
        """0 for a model with no state."""
        sizes = [delta_net.head_state_size for delta_net in self.shard.delta_nets]
        return max(sizes, default=0) * DTYPE_BYTES["float32"]

    def first_head_state(self, state_layer: int) -> int:
        """How many heads the earlier DeltaNets have."""
        return sum(delta_net.num_value_heads for delta_net in self.shard.delta_nets[:state_layer])

    @property
    def state_bytes(self) -> int:
        return self.first_head_state(len(self.shard.delta_nets)) * self.head_state_bytes

    @cached_property
    def num_state_blocks(self) -> int:
        if not self.head_state_bytes:
            return 0
        heads_per_block = self.block_bytes // self.head_state_bytes
        return math.ceil(self.first_head_state(len(self.shard.delta_nets)) / heads_per_block)

    # Tables and pools.

    def blocks_of(self, layer: int, table: Sequence[int]) -> list[int]:
        """The entries of a sequence's table that hold one of `layers`."""
        return list(table[self.num_state_blocks + self.places[layer].group :: self.num_groups])

    def blocks_for(self, num_tokens: int) -> int:
        """The length of a sequence's table."""
        return self.num_state_blocks + -(-num_tokens // self.block_size) * self.num_groups

    @property
    def least_pool_bytes(self) -> int:
        """One token's table, and the snapshot of the state that it may start from."""
        return (self.blocks_for(1) + self.num_state_blocks) * self.block_bytes

    def blocks_in(self, num_bytes: int) -> int:
        if num_bytes < self.least_pool_bytes:
            with_states = ", with two recurrent states," if self.num_state_blocks else ""
            raise StartError(
                f"the KV pool would have {max(num_bytes, 0):,} bytes, but one block of {self.block_size} tokens"
                f"{with_states} takes {self.least_pool_bytes:,}: raise kv.memory, or run fewer workers on this device"
            )
        return num_bytes // self.block_bytes

    def num_residual_blocks(self, dtype: str) -> int:
        """About how many blocks the residuals of one block's tokens take, between two stages of a pipeline."""
        return -(-self.shard.model.hidden_size * DTYPE_BYTES[dtype] // self.token_bytes)


def _width(layer: AttentionSpec) -> int:
    return math.prod(layer.kv_shape)
