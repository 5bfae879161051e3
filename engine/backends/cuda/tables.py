"""The sequences' block tables, which stay on the device. A step uploads only the entries that are new to it.

So the host's work in a step does not grow with the contexts. An entry that has left its window is not updated, and
what follows a row's last needed entry is an earlier sequence's. Either names some block of the pool, and is never read.
"""

import numpy as np
import torch
from torch import Tensor

from ..batch import Batch, Indices
from . import device
from .seats import Seats

PADDING_SEAT = 0  # nobody's, so its table names block 0 throughout


class Tables:
    def __init__(self, num_groups: int) -> None:
        self._num_groups = num_groups
        self._start_afresh(num_seats=1, width=1)

    def update(self, batch: Batch, width: int) -> Indices:
        """Queue the upload of what the batch's tables have gained, and return each row's seat."""
        self._make_room(len(batch.rows), width)
        sequence_ids = [row.sequence_id for row in batch.rows]
        seat_list, new_rows = self._seats.assign(sequence_ids, [row.continues for row in batch.rows])
        seats = np.array(seat_list, np.int32)
        for row in new_rows:
            self._widths[seat_list[row]] = 0
        self._append(batch, seats)
        return seats

    def look_up(self, seats: Indices, indices: Indices) -> Indices:
        """[groups, n]: the blocks at each index of each seat's table."""
        return self._on_host[seats, indices].T

    def gather(self, seats: Tensor, into: Tensor) -> None:
        """Queue a copy of those seats' tables into [groups, rows, width], which is how attention reads them."""
        torch.index_select(self._by_group[:, :, : into.shape[2]], 1, seats, out=into)

    def _make_room(self, num_rows: int, width: int) -> None:
        """With twice as many seats as rows, a sequence that misses a step seldom loses its seat."""
        num_seats, most_width, _ = self._on_host.shape
        if 2 * num_rows > num_seats or width > most_width:
            self._start_afresh(max(num_seats, _power_of_two(2 * num_rows)), max(most_width, _power_of_two(width)))

    def _start_afresh(self, num_seats: int, width: int) -> None:
        shape = (num_seats, width, self._num_groups)
        self._seats = Seats(range(PADDING_SEAT + 1, num_seats))
        self._widths = np.zeros(num_seats, np.int32)  # how many indices of each seat's table are filled
        self._on_host = np.zeros(shape, np.int32)
        on_device = torch.zeros(shape, dtype=torch.int32, device=device.DEVICE)
        self._entries = on_device.view(-1)
        self._by_group = on_device.permute(2, 0, 1)

    def _append(self, batch: Batch, seats: Indices) -> None:
        (short_rows,) = (batch.widths > self._widths[seats]).nonzero()
        places: list[int] = []
        blocks: list[int] = []
        for row in short_rows.tolist():
            seat = seats.item(row)
            filled = self._widths.item(seat)
            gained = batch.entries(row, filled)
            first_place = (seat * self._on_host.shape[1] + filled) * self._num_groups
            places += range(first_place, first_place + len(gained))
            blocks += gained
            self._widths[seat] = batch.widths[row]
        if places:
            changes = np.array([places, blocks], np.int32)
            self._on_host.put(*changes)
            uploaded_places, uploaded_blocks = device.upload(changes).unbind()
            self._entries.index_put_((uploaded_places,), uploaded_blocks)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
