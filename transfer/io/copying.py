"""Copies blocks between two pools, a run of neighbouring blocks at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from .waiting import LinkError


class Copier(Protocol):
    """Copies in order, off the steps' thread and stream.

    A pool is [num_blocks, block_bytes], or a view of part of each block.
    """

    def empty(self, num_blocks: int, block_bytes: int) -> Tensor:
        """A pool for this copier's own use."""

    def on_host(self, num_blocks: int, block_bytes: int) -> Tensor:
        """A pool in host memory, which this copier reaches at full speed."""

    def fence(self) -> Callable[[], None]:
        """Note the steps launched so far. Calling the result holds later copies back until those steps have run."""

    def copy(self, target: Tensor, target_blocks: Sequence[int], source: Tensor, source_blocks: Sequence[int]) -> None:
        """Begin a copy. It may return before the device has finished."""

    def finish(self) -> None:
        """Wait until every copy is done, and visible to any later step."""


class HostCopier:
    """A `Copier` for pools in host memory. Each copy is done when it returns."""

    def empty(self, num_blocks: int, block_bytes: int) -> Tensor:
        return torch.empty(num_blocks, block_bytes, dtype=torch.uint8)

    on_host = empty

    def fence(self) -> Callable[[], None]:
        return lambda: None  # a step on the CPU has run by the time that its blocks are given out again

    def copy(self, target: Tensor, target_blocks: Sequence[int], source: Tensor, source_blocks: Sequence[int]) -> None:
        # numpy releases the GIL, and unlike torch it wakes no thread pool to compete with the step.
        targets, sources = target.numpy(), source.numpy()
        for run in split_into_runs(target, target_blocks, source, source_blocks):
            source_run = sources[run.source_start : run.source_start + run.num_blocks]
            np.copyto(targets[run.target_start : run.target_start + run.num_blocks], source_run)

    def finish(self) -> None:
        pass


@dataclass(slots=True)
class Run:
    """Blocks that are neighbours in both pools, and so take one copy."""

    target_start: int
    source_start: int
    num_blocks: int

    def continues_with(self, target_block: int, source_block: int) -> bool:
        return target_block - self.target_start == source_block - self.source_start == self.num_blocks


def split_into_runs(
    target: Tensor, target_blocks: Sequence[int], source: Tensor, source_blocks: Sequence[int]
) -> list[Run]:
    """Raises LinkError, before anything is copied, unless the whole copy stays within both pools."""
    if target.shape[1:] != source.shape[1:]:
        raise LinkError(f"blocks of {source.shape[1:].numel()} bytes do not fit blocks of {target.shape[1:].numel()}")
    if len(target_blocks) != len(source_blocks):
        raise LinkError(f"{len(source_blocks)} blocks do not fit {len(target_blocks)}")
    runs: list[Run] = []
    num_targets, num_sources = len(target), len(source)
    for target_block, source_block in zip(target_blocks, source_blocks, strict=True):
        if not (0 <= target_block < num_targets and 0 <= source_block < num_sources):
            raise LinkError(
                f"block {source_block} of {num_sources} cannot be copied to block {target_block} of {num_targets}"
            )
        if runs and runs[-1].continues_with(target_block, source_block):
            runs[-1].num_blocks += 1
        else:
            runs.append(Run(target_block, source_block, 1))
    return runs
