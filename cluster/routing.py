"""Picks a request's workers by one cost in milliseconds: queue, uncached prefill, transfer and decode.

Every term comes from observed times, so there are no weights to tune. A cached prefix attracts requests until the
queue in front of it costs more than computing it elsewhere.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ..engine.cost import StepCost
from ..engine.kv.keys import BlockKey
from .life import Life, Route
from .members import Member, Role

_DECODE_HORIZON_TOKENS = 64  # beyond this, today's load says little


@dataclass(frozen=True)
class Prices:
    step: StepCost
    step_limit_ms: float  # on a worker that has streams
    block_ms: float  # to move one block


def pick_route(life: Life, members: Sequence[Member], prices: Prices, local_prefill: bool) -> Route | None:
    """The cheapest route among `members`, or None if the request has to wait."""
    quote = _Quote(life, life.keys, prices)
    decoders = [member for member in members if member.role is not Role.PREFILL] or list(members)
    prefillers = [life.leaver] if life.leaver else [member for member in members if member.role is Role.PREFILL]
    if not prefillers or prefillers == decoders:
        return quote.alone(decoders)[1]

    options = []
    if life.num_tokens_left == 1 and not life.leaver:  # nothing will be left to decode
        options.append(quote.alone(prefillers))
    elif able := [member for member in prefillers if member.can_promise(quote.keys, life.request.background)]:
        options.append(quote.handed_over(able, decoders))
    if life.num_attempts:  # a replay's KV may be on a decode worker
        options.append(quote.alone(decoders))
    elif local_prefill and (helpers := [member for member in decoders if quote.spare_ms(member) > 0]):
        options.append(quote.between_streams(helpers))
    return min(options, key=lambda option: option[0])[1] if options else None


def _cheapest(costs_ms: dict[Member, float]) -> tuple[float, Member]:
    member = min(costs_ms, key=lambda member: (costs_ms[member], member.last_dispatch))
    return costs_ms[member], member


@dataclass(frozen=True)
class _Quote:
    """What each part of one request would cost on a given worker."""

    life: Life
    keys: list[BlockKey]
    prices: Prices

    def num_cached_tokens(self, member: Member) -> int:
        num_reusable = (len(self.life.tokens) - 1) // member.info.block_size
        return min(member.index.num_matching(self.keys), num_reusable) * member.info.block_size

    def prefill_ms(self, member: Member) -> float:
        start = self.num_cached_tokens(member)
        return sum(member.prefill_ms.values()) + self.prices.step.of_row(start, len(self.life.tokens) - start)

    def fetch_ms(self, member: Member) -> float:
        return (len(self.keys) - member.index.num_matching(self.keys)) * self.prices.block_ms

    def decode_ms(self, member: Member) -> float:
        return sum(member.decode_ms.values()) * min(self.life.num_tokens_left - 1, _DECODE_HORIZON_TOKENS)

    def spare_ms(self, member: Member) -> float:
        """What its streams leave of a step."""
        return self.prices.step_limit_ms - self.prices.step.base_ms - sum(member.decode_ms.values())

    def alone(self, members: Sequence[Member]) -> tuple[float, Route]:
        return self._local({member: self.prefill_ms(member) for member in members})

    def between_streams(self, members: Sequence[Member]) -> tuple[float, Route]:
        """On a decode worker, where a prompt that overflows a step's spare time also sits through the rest of it."""
        costs_ms = {}
        for member in members:
            num_steps, rest_ms = divmod(self.prefill_ms(member), self.spare_ms(member))
            costs_ms[member] = num_steps * self.prices.step_limit_ms + rest_ms
        return self._local(costs_ms)

    def handed_over(self, prefillers: Sequence[Member], decoders: Sequence[Member]) -> tuple[float, Route]:
        prefill_ms, prefiller = _cheapest({member: self.prefill_ms(member) for member in prefillers})
        decode_ms, decoder = _cheapest({member: self.fetch_ms(member) + self.decode_ms(member) for member in decoders})
        return prefill_ms + decode_ms, Route(prefiller, decoder, self.num_cached_tokens(prefiller))

    def _local(self, prefill_ms: dict[Member, float]) -> tuple[float, Route]:
        cost_ms, member = _cheapest({member: ms + self.decode_ms(member) for member, ms in prefill_ms.items()})
        return cost_ms, Route(member, member, self.num_cached_tokens(member))
