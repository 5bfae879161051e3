"""A pool together with its overflow, so that a copy can name any block by its id."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from ...engine.backends.overflow import Overflow
from .copying import Copier

_LOADED_BYTES = 8 << 20  # of an overflow on disk, before they are unloaded


class _Part(NamedTuple):
    """Neighbouring entries of a list of blocks that lie in one memory."""

    memory: Tensor
    blocks: Sequence[int]  # counted within it
    entries: slice


class Blocks(NamedTuple):
    pool: Tensor  # [blocks, block bytes]
    overflow: Overflow | None = None

    @property
    def block_bytes(self) -> int:
        return self.pool.shape[1]

    def parts(self, blocks: Sequence[int]) -> Iterator[_Part]:
        """Copy each part before asking for the next."""
        if self.overflow is None:
            yield _Part(self.pool, blocks, slice(None))
            return
        num_in_pool = len(self.pool)
        most = max(1, _LOADED_BYTES // self.block_bytes)
        start = 0
        for (overflows, _), entries in groupby(
            enumerate(blocks), lambda each: (each[1] >= num_in_pool, each[0] // most)
        ):
            own = [block - num_in_pool * overflows for _, block in entries]
            yield _Part(self.overflow.blocks if overflows else self.pool, own, slice(start, start + len(own)))
            start += len(own)
            if overflows:
                self.overflow.unload()


def pair_parts(
    target: Blocks, target_blocks: Sequence[int], source: Blocks, source_blocks: Sequence[int]
) -> Iterator[tuple[Tensor, Sequence[int], Tensor, Sequence[int]]]:
    """The arguments of each `Copier.copy` that a copy takes."""
    for into in target.parts(target_blocks):
        for out_of in source.parts(source_blocks[into.entries]):
            yield into.memory, into.blocks[out_of.entries], out_of.memory, out_of.blocks


def copy_now(
    copier: Copier, target: Blocks, target_blocks: Sequence[int], source: Blocks, source_blocks: Sequence[int]
) -> None:
    """Copy, and wait for it. Even if this raises, the device has let go of the blocks."""
    try:
        for arguments in pair_parts(target, target_blocks, source, source_blocks):
            copier.copy(*arguments)
    finally:
        copier.finish()
