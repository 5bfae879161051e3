"""One copy of the weights for all the workers on a GPU.

The first worker to load writes its matrices one after another into slabs, and then offers their files. A later one maps
them read-only, and compares each matrix with its own. From the first that differs, or if the driver refuses, a worker
keeps its own. No worker owns the slabs, so any may die, and any other can pass them to its replacement.
"""

from io import FileIO

import torch
from torch import Tensor

from . import device
from .slabs import SlabError, SlabRange

_MAX_SLABS = 250  # their files travel in one message
_SLAB_UNIT_BYTES = 32 << 20  # a multiple of any GPU's page
_ALIGNMENT_BYTES = 512  # as torch's allocator gives
_COMPARED_BYTES = 64 << 20  # at a time


class SharedWeights:
    def __init__(self, offered: list[FileIO]) -> None:
        """`offered` has the slabs of the worker's neighbours. If it is empty, `offer` will fill it."""
        self._offered = offered
        self._slabs = list(offered)
        self._writes = not offered
        self._slab_bytes = _round_up(device.total_bytes() // _MAX_SLABS + 1, _SLAB_UNIT_BYTES)
        self._range: SlabRange | None = None
        self._offset = 0  # of the next matrix
        self._fault: str | None = None

    @property
    def num_bytes(self) -> int:
        """What the slabs take of the GPU, which torch does not see."""
        return len(self._slabs) * self._slab_bytes

    @property
    def notices(self) -> tuple[str, ...]:
        return () if self._fault is None else (f"this worker holds weights of its own on a shared GPU: {self._fault}",)

    def keep(self, weights: Tensor) -> Tensor:
        """A contiguous copy on the GPU, which must not be written to."""
        weights = weights.contiguous()
        if self._fault is None:
            try:
                return self._place(weights.view(-1).view(torch.uint8)).view(weights.dtype).view(weights.shape)
            except SlabError as error:
                self._fault = str(error)
        return weights.to(device.DEVICE)

    def rewind(self) -> None:
        """Forget all that was kept, so that the model can be loaded again. Nothing may have been offered yet."""
        self._range = None
        self._offset = 0
        while self._writes and self._slabs:
            self._slabs.pop().close()

    def offer(self) -> None:
        """Call it once the model is loaded."""
        if self._writes:
            device.mark()()  # no other process waits for this one's copies
            self._offered.extend(self._slabs)

    def _place(self, own: Tensor) -> Tensor:
        shared = self._range_up_to(self._offset + len(own)).view(self._offset, len(own))
        self._offset = _round_up(self._offset + len(own), _ALIGNMENT_BYTES)
        if self._writes:
            return shared.copy_(own)
        pieces = zip(torch.split(shared, _COMPARED_BYTES), torch.split(own, _COMPARED_BYTES), strict=True)
        if not all(torch.equal(theirs, ours.to(device.DEVICE)) for theirs, ours in pieces):
            raise SlabError("its neighbours' differ")
        return shared

    def _range_up_to(self, end: int) -> SlabRange:
        if self._range is None:
            self._range = SlabRange(self._slab_bytes, _MAX_SLABS)
        while self._range.num_slabs * self._slab_bytes < end:
            if self._writes:
                self._slabs.append(self._range.append_new())
            elif self._range.num_slabs < len(self._slabs):
                self._range.append(self._slabs[self._range.num_slabs])
            else:
                raise SlabError("its neighbours share only part of theirs")
        return self._range


def _round_up(num_bytes: int, unit: int) -> int:
    return num_bytes + -num_bytes % unit
