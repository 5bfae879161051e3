"""A rope's cosines and sines, in plain torch."""

import torch
from torch import Tensor

from ..model.spec import RopeSpec


class Rotary:
    """It uploads what it needs when it is made, so a graph can capture `table`."""

    def __init__(self, rope: RopeSpec, device: str | torch.device) -> None:
        self._frequencies = torch.tensor(rope.frequencies, device=device)
        self._scales = torch.tensor(rope.pair_scales * 2, device=device)

    def table(self, positions: Tensor) -> Tensor:
        """[positions, cosines then sines] in float32."""
        angles = positions[:, None] * self._frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(self._scales)
