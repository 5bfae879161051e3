"""The memory of a rank's overflow, which kv/overflow.py explains: one file, in host memory or on disk, and mapped."""

import mmap
import weakref
from io import FileIO

import torch

from ..step import OverflowPlan


class Overflow:
    def __init__(self, plan: OverflowPlan, file: FileIO, block_bytes: int) -> None:
        """It takes over the file, which must be long enough."""
        self.plan = plan
        self.file = file
        weakref.finalize(self, file.close)
        self._mapping = mmap.mmap(file.fileno(), plan.num_blocks * block_bytes)
        self.blocks = torch.frombuffer(self._mapping, dtype=torch.uint8).view(plan.num_blocks, block_bytes)

    @property
    def is_on_disk(self) -> bool:
        return self.plan.tier == "disk"

    def unload(self) -> None:
        """Give the system back the pages of a disk that have been touched. Any thread may, and nothing is lost."""
        if self.is_on_disk:
            self._mapping.madvise(mmap.MADV_DONTNEED)
