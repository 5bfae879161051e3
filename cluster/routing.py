"""Picks a request's workers by one cost in milliseconds: queue, uncached prefill, transfer and decode.

Every term comes from observed times, so there are no weights to tune. A cached prefix attracts requests until the
queue in front of it costs more than fetching or computing it elsewhere.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from ..engine.cost import StepCost
from .life import Life, Route
from .members import Member, Role

_DECODE_HORIZON_TOKENS = 64  # beyond this, today's load says little


@dataclass(frozen=True)
class Prices:
    step: StepCost
    step_limit_ms: float  # on a worker that has streams
    block_ms: float  # to move one block


def pick_route(
    life: Life, members: Sequence[Member], holders: Collection[Member], prices: Prices, local_prefill: bool
) -> Route | None:
    """The cheapest route among `members`, or None if the request has to wait. Any of `holders` may send a prefix."""
    quote = _Quote(life, holders, prices)
    prefill = Role.PREFILL  # an enum's members are slow to look up
    decoders = [member for member in members if member.role is not prefill] or list(members)
    prefillers = [life.leaver] if life.leaver else [member for member in members if member.role is prefill]
    if not prefillers or prefillers == decoders or life.request.continues_fork:
        return quote.alone(decoders)[1]

    options = []
    if life.num_tokens_left == 1 and not life.leaver:  # nothing will be left to decode
        options.append(quote.alone(prefillers))
    elif able := [member for member in prefillers if member.can_promise(quote.keys_in_sight, life.request.background)]:
        options.append(quote.handed_over(able, decoders))
    if life.num_attempts:  # a replay's KV may be on a decode worker
        options.append(quote.alone(decoders))
    elif local_prefill and (spare_ms := quote.spare_ms(decoders)):
        options.append(quote.between_streams(spare_ms))
    return min(options, key=lambda option: option[0])[1] if options else None


def _cheapest(costs_ms: dict[Member, float]) -> tuple[float, Member]:
    least_ms = min(costs_ms.values())
    tied = [member for member, cost_ms in costs_ms.items() if cost_ms == least_ms]
    return least_ms, min(tied, key=attrgetter("last_dispatch"))


class _Start(NamedTuple):
    """Where a worker would begin a prompt."""

    cost_ms: float  # to fetch what it lacks before that point, and compute the rest
    num_tokens: int
    holder: Member | None


class _Quote:
    """What each part of one request would cost on each worker."""

    def __init__(self, life: Life, holders: Collection[Member], prices: Prices) -> None:
        self.life, self.prices = life, prices
        anybody = next(iter(holders))
        self._block_size = anybody.info.block_size
        keys = life.keys
        self._num_blocks = len(keys)
        self.keys_in_sight = anybody.window.in_sight(keys, len(life.tokens))
        self._reusable = [] if life.request.score_prompt else keys[: (len(life.tokens) - 1) // self._block_size]
        self._num_horizon_tokens = min(life.num_tokens_left - 1, _DECODE_HORIZON_TOKENS)
        # Most workers have the same few blocks of a prompt. So each match is the next one's guess, and is priced once.
        self._num_cached: dict[Member, int] = {}
        num_cached = num_held = 0
        holder = None
        for member in holders:
            num_cached = self._num_cached[member] = member.index.num_matching(self._reusable, num_cached)
            if num_cached > num_held and (num_fetchable := member.index.num_fetchable(self._reusable)) > num_held:
                num_held, holder = num_fetchable, member
        self._streams_ms = {member: sum(member.decode_ms.values()) for member in holders}  # in each step
        self._starts: dict[int, _Start] = {}
        for num_cached in set(self._num_cached.values()):
            own = self._start(num_cached, num_cached, 0.0, None)
            self._starts[num_cached] = self._better(own, num_cached, num_held, prices.block_ms, holder)

    def start(self, member: Member) -> _Start:
        num_cached = self._num_cached[member]
        num_loadable = member.index.num_loadable(self._reusable) if member.index.tiered else 0
        return self._better(self._starts[num_cached], num_cached, num_loadable, member.tier_block_ms, None)

    def _better(self, best: _Start, num_cached: int, num_blocks: int, block_ms: float, holder: Member | None) -> _Start:
        """`best`, unless it is cheaper to fetch up to `num_blocks`."""
        if num_blocks <= num_cached:
            return best
        return min(best, self._start(num_cached, num_blocks, block_ms, holder), key=lambda start: start.cost_ms)

    def _start(self, num_cached: int, num_blocks: int, block_ms: float, holder: Member | None) -> _Start:
        fetch_ms = min(num_blocks - num_cached, len(self.keys_in_sight)) * block_ms
        start = num_blocks * self._block_size
        return _Start(fetch_ms + self.prices.step.of_row(start, len(self.life.tokens) - start), start, holder)

    def route(self, prefiller: Member, decoder: Member) -> Route:
        start = self.start(prefiller)
        return Route(prefiller, decoder, start.num_tokens, start.holder)

    def prefill_ms(self, members: Iterable[Member]) -> dict[Member, float]:
        starts, num_cached = self._starts, self._num_cached
        return {
            member: sum(member.prefill_ms.values())
            + (self.start(member) if member.index.tiered else starts[num_cached[member]]).cost_ms
            for member in members
        }

    def fetch_ms(self, members: Iterable[Member]) -> dict[Member, float]:
        most, block_ms = len(self.keys_in_sight), self.prices.block_ms
        by_hit = {num_cached: min(self._num_blocks - num_cached, most) * block_ms for num_cached in self._starts}
        return {member: by_hit[self._num_cached[member]] for member in members}

    def spare_ms(self, members: Iterable[Member]) -> dict[Member, float]:
        """What its streams leave of a step, for those where they leave any."""
        room_ms, streams_ms = self.prices.step_limit_ms - self.prices.step.base_ms, self._streams_ms
        return {member: room_ms - streams_ms[member] for member in members if streams_ms[member] < room_ms}

    def alone(self, members: Sequence[Member]) -> tuple[float, Route]:
        return self._local(self.prefill_ms(members))

    def between_streams(self, spare_ms: dict[Member, float]) -> tuple[float, Route]:
        """On a decode worker, where a prompt that overflows a step's spare time also sits through the rest of it."""
        step_ms, prefill_ms = self.prices.step_limit_ms, self.prefill_ms(spare_ms).items()
        return self._local(
            {member: ms // spare_ms[member] * step_ms + ms % spare_ms[member] for member, ms in prefill_ms}
        )

    def handed_over(self, prefillers: Sequence[Member], decoders: Sequence[Member]) -> tuple[float, Route]:
        prefill_ms, prefiller = _cheapest(self.prefill_ms(prefillers))
        decode_ms, decoder = self._cheapest_to_decode(self.fetch_ms(decoders))
        return prefill_ms + decode_ms, self.route(prefiller, decoder)

    def _local(self, prefill_ms: dict[Member, float]) -> tuple[float, Route]:
        cost_ms, member = self._cheapest_to_decode(prefill_ms)
        return cost_ms, self.route(member, member)

    def _cheapest_to_decode(self, before_ms: dict[Member, float]) -> tuple[float, Member]:
        streams_ms, num_tokens = self._streams_ms, self._num_horizon_tokens
        return _cheapest({member: ms + streams_ms[member] * num_tokens for member, ms in before_ms.items()})
