"""What all the ranks of a worker settle together while they load. They make the same calls in the same order."""

import torch

from ..backends.cuda import device
from ..placement import Placement


def least_of_ranks(value: int, placement: Placement) -> int:
    if placement.group is not None:
        own = torch.tensor([value], device="cpu" if placement.device == "cpu" else device.DEVICE)
        value = int(placement.group.all_gather(own).min())
    if placement.relay is not None:
        value = placement.relay.least(value)
    return value


def holds_on_all_ranks(condition: bool, placement: Placement) -> bool:
    return bool(least_of_ranks(int(condition), placement))


def from_leader(value: int | None, placement: Placement) -> int:
    """The leader gives a number and the other ranks None. All get that number."""
    return least_of_ranks(torch.iinfo(torch.int64).max if value is None else value, placement)
