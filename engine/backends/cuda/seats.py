"""Gives each sequence a *seat*: a row of some array that stays on the device from step to step.

What a seat holds is only a cache. Nobody gives a seat back: when too few are free, the sequences that are not in the
step lose theirs, and one that returns is seated anew. The stream's order keeps a seat's next use behind its last.
"""

from collections.abc import Sequence

from ...step import SequenceId


class Seats:
    def __init__(self, seats: range) -> None:
        self._all = seats
        self._free = list(reversed(seats))
        self._of_sequence: dict[SequenceId, int] = {}

    def assign(self, sequence_ids: Sequence[SequenceId], continuing: Sequence[bool]) -> tuple[list[int], list[int]]:
        """The seat of each row of a step, and the rows whose seats are new. Only a continuing row keeps its seat."""
        held = self._of_sequence.get
        seats = [held(each, -1) if continues else -1 for each, continues in zip(sequence_ids, continuing, strict=True)]
        new_rows = [row for row, seat in enumerate(seats) if seat < 0]
        if len(new_rows) > len(self._free):
            self._free_all_but(set(seats))
        for row in new_rows:
            seats[row] = self._of_sequence[sequence_ids[row]] = self._free.pop()
        return seats, new_rows

    def _free_all_but(self, kept: set[int]) -> None:
        self._of_sequence = {each: seat for each, seat in self._of_sequence.items() if seat in kept}
        self._free = [seat for seat in reversed(self._all) if seat not in kept]
