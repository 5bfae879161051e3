"""Copies what two pools have in common, where their blocks hold different layers or KV heads."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from ...engine.kv.slices import BlockSlice
from ..io.copying import Copier


class SlicedPool(NamedTuple):
    blocks: Tensor  # [blocks, block bytes]
    slice: BlockSlice | None

    def copy_from(
        self, source: "SlicedPool", source_blocks: Sequence[int], target_blocks: Sequence[int], copier: Copier
    ) -> None:
        """As `Copier.copy`. The rest of each target block is left as it is."""
        if self.slice is None or source.slice is None or self.slice == source.slice:
            copier.copy(self.blocks, target_blocks, source.blocks, source_blocks)
            return
        common = self.slice.overlap(source.slice)
        for target_part, source_part in zip(self._parts(common), source._parts(common), strict=True):
            copier.copy(target_part, target_blocks, source_part, source_blocks)

    def _parts(self, common: BlockSlice) -> Iterator[Tensor]:
        """For each region, a view of [block, layer, run, head, bytes]."""
        own = self.slice
        assert own is not None
        sizes = [own.region_bytes(region) for region in own.regions]
        for region, flat in zip(own.regions, self.blocks.split_with_sizes(sizes, dim=1), strict=True):
            whole = flat.view(len(flat), own.layers.size, region.num_runs, own.heads.size, region.head_bytes)
            yield whole[:, common.layers.within(own.layers), :, common.heads.within(own.heads)]
