"""How much one step may take on: decode spends first, and prefill gets the rest.

The limit is a time. With streams waiting on the step it keeps `slo.gap_ms`; without, it only bounds how long a new
prompt can wait for the step under way.
"""

from bisect import bisect_right

from ..config import Slo
from .cost import StepCost

_GAP_SHARE = 0.7  # the rest is for the cost model's error and the way to the client
_TTFT_SHARE = 0.25
_FILL_SHARE = 0.7  # of a step with streams. Rows that can wait come in bursts, which keep the front end busy too
_MIN_CHUNK_TOKENS = 16
_MIN_HALF_STEP_TOKENS = 4  # on a slow CPU, 16 tokens alone outlast half a step


def busy_weights_ms(cost: StepCost) -> float:
    """What the smallest step with a chunk in it spends on the weights. It is always well under `step_limit_ms`."""
    return cost.weights_ms(_MIN_CHUNK_TOKENS)


def step_limit_ms(cost: StepCost, slo: Slo, has_streams: bool) -> float:
    limit_ms = slo.gap_ms * _GAP_SHARE if has_streams else slo.ttft_ms * _TTFT_SHARE
    weights_ms = busy_weights_ms(cost)
    if weights_ms > limit_ms * 0.75:  # out of this hardware's reach: tiny steps would only waste it
        return weights_ms * 4
    return limit_ms


class Budget:
    """The time and the prompt tokens that one step has left."""

    def __init__(
        self, cost: StepCost, slo: Slo, chunk_tokens: int, core_part: float, has_streams: bool, handoff_imminent: bool
    ) -> None:
        """Costs are in core time, of which the step gets `core_part` in each real millisecond."""
        limit_ms = core_part * step_limit_ms(cost.scaled(1 / core_part), slo, has_streams)
        self._min_tokens = _MIN_CHUNK_TOKENS
        if handoff_imminent:  # the handoff will arrive in mid-step, so the stream's first gap spans two steps
            limit_ms /= 2
            self._min_tokens = _MIN_HALF_STEP_TOKENS
        self.cost = cost
        self._num_tokens = 0
        self._left_ms = limit_ms  # for further rows, and for reading the weights
        self._unfilled_ms = limit_ms * (1 - _FILL_SHARE) if has_streams else 0.0
        self._left_tokens = chunk_tokens

    @property
    def has_time(self) -> bool:
        return self._left_ms > self.cost.weights_ms(self._num_tokens)

    def has_time_to_fill(self, reserved_ms: float = 0.0) -> bool:
        """Whether a row that could wait should run, with that much kept for rows that cannot."""
        return self._left_ms - self._unfilled_ms - reserved_ms > self.cost.weights_ms(self._num_tokens)

    def take_token(self, start: int, own_ms: float = 0.0) -> None:
        self._left_ms -= self.cost.of_row(start, 1) + own_ms
        self._num_tokens += 1

    def has_room_for_chunk(self, start: int) -> bool:
        return self.chunk_size(start, 1) > 0

    def chunk_size(self, start: int, num_wanted: int, own_token_ms: float = 0.0) -> int:
        """How many tokens from `start` on still fit. A step's first chunk always gets some, so prefill never stops."""
        most = min(num_wanted, self._left_tokens)

        def needed_ms(count: int) -> float:
            row_ms = self.cost.of_row(start, count) + own_token_ms * count
            return row_ms + self.cost.weights_ms(self._num_tokens + count)

        fitting = bisect_right(range(1, most + 1), self._left_ms, key=needed_ms)
        return max(fitting, min(most, self._min_tokens))

    def take_chunk(self, start: int, num_tokens: int, own_token_ms: float = 0.0) -> None:
        self._left_ms -= self.cost.of_row(start, num_tokens) + own_token_ms * num_tokens
        self._num_tokens += num_tokens
        self._left_tokens -= num_tokens
        self._min_tokens = 0
