"""Finds the longest prefix of a prompt that is worth reusing: in the pool, in a tier, or on a peer."""

from typing import NamedTuple

from ..engine.scheduling.block_manager import BlockManager
from ..engine.scheduling.cost import StepCost
from ..engine.scheduling.sequence import Sequence
from ..transfer.fetch.tier_index import TierIndex


class Prefix(NamedTuple):
    num_blocks: int
    needs_fetch: bool


class PrefixFinder:
    def __init__(self, blocks: BlockManager, tiers: TierIndex) -> None:
        self._blocks = blocks
        self._tiers = tiers

    def num_cached_blocks(self, sequence: Sequence) -> int:
        """The length of the prefix that is in the pool."""
        return self._blocks.window.longest_hit(sequence.reusable_keys, self._blocks.pool.__contains__)

    def may_fetch(self, sequence: Sequence) -> bool:
        return bool(self._tiers.enabled) or sequence.peer_prefix is not None

    def best(self, sequence: Sequence, num_cached: int, cost: StepCost) -> Prefix:
        num_blocks = num_cached
        if self._tiers.enabled:
            num_blocks = self._num_worth_loading(sequence, num_cached, cost)
        if sequence.peer_prefix is not None:  # the router has priced it
            num_on_peer = min(sequence.peer_prefix.num_blocks, len(sequence.reusable_keys))
            num_blocks = max(num_blocks, num_on_peer)
        return Prefix(num_blocks, needs_fetch=num_blocks > num_cached)

    def _num_worth_loading(self, sequence: Sequence, num_cached: int, cost: StepCost) -> int:
        """The length of the prefix that pool and tiers have together, unless computing it would be quicker."""
        pool = self._blocks.pool
        window = self._blocks.window
        size = self._blocks.block_size
        keys = sequence.reusable_keys
        num_blocks = window.longest_hit(keys, lambda key: key in pool or self._tiers.find(key) is not None)
        if num_blocks <= num_cached:
            return num_cached
        to_load = [key for key in window.in_window(keys[:num_blocks], num_blocks * size) if key not in pool]
        compute_ms = cost.of_row(num_cached * size, (num_blocks - num_cached) * size)
        return num_blocks if self._tiers.beats_computing(to_load, compute_ms) else num_cached

    def prefix_leader(self, sequence: Sequence, num_cached: int, admitted: list[Sequence]) -> Sequence | None:
        """The admitted prompt, if any, that is going to write or fetch the very block that this one needs next."""
        keys = sequence.reusable_keys
        if num_cached < len(keys):
            for other in admitted:
                num_blocks = self._next_hit(other, num_cached)
                end = num_blocks * self._blocks.block_size
                is_ahead = other.num_computed < end <= len(other.tokens) and num_cached < num_blocks <= len(keys)
                if is_ahead and other.keys[num_blocks - 1] == keys[num_blocks - 1]:
                    return other
        elif sequence.fork_keys and self._blocks.find_tail(sequence) is None:
            for other in admitted:
                if other.request.forks and other.tokens == sequence.tokens:
                    return other
        return None

    def _next_hit(self, leader: Sequence, num_cached: int) -> int:
        """The next longer prefix that could be reused. With a recurrent state it ends at the leader's next snapshot."""
        if not self._blocks.window.num_state_blocks:
            return num_cached + 1
        return (self._blocks.next_snapshot(leader) or 0) // self._blocks.block_size
