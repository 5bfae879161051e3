"""Copies what two pools have in common, where their blocks hold different layers or KV heads."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from ...engine.backends.overflow import Overflow
from ...engine.kv.slices import BlockSlice
from ..io.blocks import Blocks, pair_parts
from ..io.copying import Copier


class SlicedPool(NamedTuple):
    blocks: Tensor  # [blocks, block bytes]
    slice: BlockSlice | None
    overflow: Overflow | None = None

    def copy_from(
        self, source: "SlicedPool", source_blocks: Sequence[int], target_blocks: Sequence[int], copier: Copier
    ) -> None:
        """As `Copier.copy`. The rest of each target block is left as it is."""
        target, origin = Blocks(self.blocks, self.overflow), Blocks(source.blocks, source.overflow)
        for into, into_blocks, out_of, out_of_blocks in pair_parts(target, target_blocks, origin, source_blocks):
            if self.slice is None or source.slice is None or self.slice == source.slice:
                copier.copy(into, into_blocks, out_of, out_of_blocks)
                continue
            common = self.slice.overlap(source.slice)
            for target_part, source_part in zip(self._parts(into, common), source._parts(out_of, common), strict=True):
                copier.copy(target_part, into_blocks, source_part, out_of_blocks)

    def _parts(self, memory: Tensor, common: BlockSlice) -> Iterator[Tensor]:
        """For each region, a view of [block, layer, run, head, bytes]."""
        own = self.slice
        assert own is not None
        sizes = [own.region_bytes(region) for region in own.regions]
        for region, flat in zip(own.regions, memory.split_with_sizes(sizes, dim=1), strict=True):
            whole = flat.view(len(flat), own.layers.size, region.num_runs, own.heads.size, region.head_bytes)
            yield whole[:, common.layers.within(own.layers), :, common.heads.within(own.heads)]
