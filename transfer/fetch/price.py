"""What moving a block between two workers costs, as learnt from transfers.

A high price keeps the router from making the transfers that would correct it. So a price that goes untested fades, and
so does the weight of the transfers behind it: the link is soon tried again, and that try then counts for most.
"""

_DECAY = 0.95  # of the earlier transfers' weight, with each new one
_FRESH_S = 5.0  # for which a price stands untested
_HALF_LIFE_S = 5.0  # after that


class BlockPrice:
    def __init__(self) -> None:
        self.ms = 0.001
        self._num_blocks = 1.0  # that it is the mean of, with older ones counting for less
        self._untested_s = 0.0

    def observe(self, elapsed_ms: float, num_blocks: int) -> None:
        earlier_blocks = self._num_blocks * _DECAY
        self._num_blocks = earlier_blocks + num_blocks
        self.ms = (self.ms * earlier_blocks + elapsed_ms) / self._num_blocks
        self._untested_s = 0.0

    def age(self, elapsed_s: float) -> None:
        self._untested_s += elapsed_s
        if self._untested_s > _FRESH_S:
            kept = 0.5 ** (elapsed_s / _HALF_LIFE_S)
            self.ms *= kept
            self._num_blocks *= kept
