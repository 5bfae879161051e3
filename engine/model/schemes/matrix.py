"""What every layout is read into: a whole matrix, from which a rank takes its part."""

from dataclasses import dataclass

from torch import Tensor

from ...backends.coded import Coded
from ..formats import Format
from .packing import split_bytes


@dataclass(frozen=True, eq=False)
class WholeMatrix:
    """Its tensors may be views of a mapped file."""

    format: Format
    codes: Tensor  # uint8 [outputs, bytes]. Either axis may end in padding
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None  # [outputs, groups], for unsigned codes
    input_groups: Tensor  # [inputs]
    paired: bool = False  # two codes share a byte, the first in its low half

    def part(self, outputs: Tensor, inputs: slice) -> Coded:
        """In memory of its own. `outputs` are indices."""
        codes = self.codes.index_select(0, outputs)
        if self.paired:
            codes = split_bytes(codes)
        zeros = None if self.zeros is None else self.zeros[outputs]
        return Coded.of(self.format, codes[:, inputs], self.scales[outputs], zeros, self.input_groups[inputs])
