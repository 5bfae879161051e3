"""Which of a sequence's blocks attention still reads. A group of layers that slides skips those that nobody reads:

    blocks   | sinks |----- skipped -----|---- window ----|-- still to write --|

A table has an entry for each group at each *index*, which is a block's worth of tokens. An entry's *place* is
`index * num_groups + group`. So with one group, as in most models, the two are the same.

A recurrent state stands for all the tokens before it, so a prefix is of use only if it ends at a *snapshot*: a state
that is cached under the keys of that prefix.
"""

import sys
from collections.abc import Callable, Sequence
from itertools import takewhile

from ..step import RunnerInfo
from .keys import BlockKey, group_key, num_blocks_for


class Window:
    def __init__(self, info: RunnerInfo) -> None:
        self._width = info.window or info.group_window
        self._block_size = info.block_size
        self._num_sink_blocks = num_blocks_for(info.sink_tokens, info.block_size)
        self.slides = info.slides
        self.num_groups = info.num_groups
        self.num_state_blocks = info.num_state_blocks
        self.hits_any_prefix = not (info.slides or info.num_state_blocks)  # of one that it hits
        self.num_full_groups = 1 if info.window is None else 0  # the others slide
        self.max_blocks = info.num_blocks  # that one group holds; a longer prompt reuses those that leave the window
        if info.slides:
            self.max_blocks = min(info.num_blocks, info.num_moving_blocks)
        elif info.overflow is not None:
            self.max_blocks += info.overflow.num_blocks
        self.overflow_index = sys.maxsize if info.overflow is None else info.overflow.first_index

    def overflows(self, place: int) -> bool:
        """Whether the place's block lies in the overflow, and not in the pool."""
        return place >= self.overflow_index * self.num_groups and place % self.num_groups == 0

    def skipped(self, position: int) -> range:
        """The indices at which no token from `position` on reads a sliding group's block."""
        first_seen = 0 if self._width is None else (position + 1 - self._width) // self._block_size
        return range(self._num_sink_blocks, max(self._num_sink_blocks, first_seen))

    def places(self, length: int, skipped: range) -> list[int]:
        """Those that are read, among the first `length` indices."""
        step = self.num_groups
        start, stop, end = (min(index, length) * step for index in (skipped.start, skipped.stop, length))
        of_full_group = range(start, stop, step) if self.num_full_groups else ()
        return [*range(start), *of_full_group, *range(stop, end)]

    def num_places(self, first: int, end: int, position: int) -> int:
        """How many blocks, from index `first` up to `end`, tokens from `position` on still read."""
        skipped = self.skipped(position)
        num_skipped = max(0, min(end, skipped.stop) - max(first, skipped.start))
        num_blocks = (end - first) * self.num_groups - num_skipped * (self.num_groups - self.num_full_groups)
        return num_blocks + self.num_state_blocks if num_blocks else 0

    def keyed_places(self, keys: Sequence[BlockKey], position: int) -> dict[int, BlockKey]:
        """Given a key for each index, the key at each place that tokens from `position` on still read."""
        step = self.num_groups
        places = self.places(len(keys), self.skipped(position))
        return {place: group_key(keys[place // step], place % step) for place in places}

    def in_window(self, keys: Sequence[BlockKey], position: int) -> list[BlockKey]:
        """The keys of `keyed_places`, and then those of the state after the last."""
        of_kv = self.keyed_places(keys, position).values() if self.slides else keys
        return [*of_kv, *self.state_keys(keys[-1])] if keys else []

    def state_keys(self, last_key: BlockKey) -> list[BlockKey]:
        """Of the snapshot at the end of the prefix that has this key."""
        return [group_key(last_key, self.num_groups + index) for index in range(self.num_state_blocks)]

    def longest_hit(self, keys: Sequence[BlockKey], has: Callable[[BlockKey], bool]) -> int:
        """The longest prefix, in indices, that a sequence could skip. `has` tells which keys are cached."""
        needed_whole = keys if self.num_full_groups else keys[: self._num_sink_blocks]
        num_leading = len(list(takewhile(has, needed_whole)))
        end = num_leading if num_leading < len(needed_whole) else len(keys)
        if self.num_state_blocks:
            return next((count for count in range(end, 0, -1) if self._has_snapshot(keys[count - 1], has)), 0)
        if not self.slides:
            return end
        # A prefix will do if the window before its end is whole. Try each end, from the last.
        sliding_groups = range(self.num_full_groups, self.num_groups)
        for index in reversed(range(end)):
            if index < self.skipped(end * self._block_size).stop:
                break
            if not all(has(group_key(keys[index], group)) for group in sliding_groups):
                end = index
        return end

    def _has_snapshot(self, last_key: BlockKey, has: Callable[[BlockKey], bool]) -> bool:
        return has(group_key(last_key, self.num_groups)) and all(map(has, self.state_keys(last_key)))
