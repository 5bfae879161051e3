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
    block_ms: float  # to move one block


def pick_route(life: Life, members: Sequence[Member], prices: Prices) -> Route | None:
    """The cheapest route among `members`, or None if the request has to wait."""
    keys = life.keys
    decoders = [member for member in members if member.role is not Role.PREFILL]
    prefillers = [member for member in members if member.role is Role.PREFILL]
    if life.leaver is not None:
        prefillers = [life.leaver]
    elif life.num_tokens_left == 1:  # nothing will be left to decode
        decoders, prefillers = prefillers or decoders, []
    quote = _Quote(life, keys, prices)
    if not prefillers or not decoders:
        return quote.local(decoders or members)[1] if members else None

    options = [quote.local(decoders)] if life.num_attempts else []  # a replay's KV may be on a decode worker
    if able := [member for member in prefillers if member.can_promise(keys, life.request.background)]:
        prefill_ms, prefiller = _cheapest({member: quote.prefill_ms(member) for member in able})
        decode_ms, decoder = _cheapest(
            {member: quote.fetch_ms(member) + quote.decode_ms(member) for member in decoders}
        )
        options.append((prefill_ms + decode_ms, Route(prefiller, decoder, quote.num_cached_tokens(prefiller))))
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
        return sum(member.decode_ms.values()) * min(self.life.num_tokens_left, _DECODE_HORIZON_TOKENS)

    def local(self, members: Sequence[Member]) -> tuple[float, Route]:
        cost_ms, member = _cheapest({member: self.prefill_ms(member) + self.decode_ms(member) for member in members})
        return cost_ms, Route(member, member, self.num_cached_tokens(member))
