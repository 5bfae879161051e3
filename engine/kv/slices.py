"""Which layers and KV heads a rank's block holds, and where, so that unlike workers can exchange blocks.

A block is a series of *regions*, each an array of [layer][run][KV head][bytes]. Two ranks on one backend have the same
regions, so what they have in common is a strided part of each.
"""

from typing import NamedTuple

from msgspec import Struct

from ..model.spec import ModelSpec
from ..model.tensors import split_among_ranks
from .layout import SCALE_BYTES, KvLayout


class Span(NamedTuple):
    start: int
    stop: int

    @property
    def size(self) -> int:
        return max(0, self.stop - self.start)

    def overlap(self, other: "Span") -> "Span":
        return Span(max(self.start, other.start), min(self.stop, other.stop))

    def within(self, whole: "Span") -> slice:
        return slice(self.start - whole.start, self.stop - whole.start)


class Region(NamedTuple):
    num_runs: int
    head_bytes: int  # in one run


class BlockSlice(Struct, frozen=True):
    layers: Span  # of those that store KV. With several groups of layers, of the places in a block
    heads: Span
    regions: tuple[Region, ...]

    @property
    def num_bytes(self) -> int:
        return sum(map(self.region_bytes, self.regions))

    def region_bytes(self, region: Region) -> int:
        return self.layers.size * region.num_runs * self.heads.size * region.head_bytes

    def overlap(self, other: "BlockSlice") -> "BlockSlice":
        """It has no bytes if the two have nothing in common."""
        return BlockSlice(self.layers.overlap(other.layers), self.heads.overlap(other.heads), self.regions)


def can_be_sliced(model: ModelSpec) -> bool:
    return not model.has_state and len({attention.kv_shape for attention in model.attentions}) == 1


def slice_of(layout: KvLayout, heads_first: bool) -> BlockSlice | None:
    """None if the model's blocks cannot be sliced. With `heads_first`, a head's KV in a layer is all in one run."""
    shard = layout.shard
    if not can_be_sliced(shard.model):
        return None
    earlier = shard.model.attentions[: shard.layers.start]
    first = sum(attention.reads_kv_of is None for attention in earlier)
    heads = split_among_ranks(shard.model.attentions[0].num_kv_heads, shard.rank, shard.num_ranks)
    layers = Span(first, first + layout.block_depth)
    return BlockSlice(layers, Span(heads.start, heads.stop), _regions(layout, heads_first))


def _regions(layout: KvLayout, heads_first: bool) -> tuple[Region, ...]:
    layer = layout.layers[0]
    head_bytes = layout.block_size * layout.layer_bytes(layer) // layer.num_kv_heads
    if heads_first:
        return (Region(1, head_bytes),)
    num_parts, _, _ = layer.kv_shape
    num_vectors = num_parts * layout.block_size
    vector_bytes = head_bytes // num_vectors
    if layout.quantized:  # all the codes, and then all their scales
        return Region(num_vectors, vector_bytes - SCALE_BYTES), Region(num_vectors, SCALE_BYTES)
    return (Region(num_vectors, vector_bytes),)
