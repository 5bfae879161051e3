"""Fills the blocks of sequences that are `FETCHING`: which to ask for and where, and when a sequence has them all.

    a handoff   its blocks are fetched as the source announces them, each chunk while the next is computed
    a prefix    its blocks are all there already, in a tier or on a peer

Only blocks that the pool lacks and attention will read are fetched, and sequences that lack the same block share one
copy of it. If a fetch fails, the sequence's KV is incomplete, and the worker computes the rest.
"""

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from itertools import groupby
from typing import NamedTuple

from ...engine.kv.keys import BlockKey
from ...engine.scheduling.block_manager import BlockManager
from ...engine.scheduling.sequence import Sequence
from ...engine.step import BlockId, WorkerId
from .fetcher import Fetch, Fetcher
from .tier import Tier
from .tier_index import TierIndex


class _BlockState(Enum):
    EMPTY = auto()
    FETCHING = auto()
    LANDED = auto()


@dataclass
class _IncomingBlock:
    """A reserved block and the KV that belongs in it."""

    key: BlockKey
    block: BlockId
    end: int  # the position after its last token
    is_final: bool  # a tail or a state is not, as the sequence goes on writing to it. So it is private
    state: _BlockState = _BlockState.EMPTY
    num_waiting: int = 0  # sequences


@dataclass
class _IncomingPrefix:
    """The KV of a sequence's first `num_tokens`. For a handoff, that is the whole prompt."""

    sequence: Sequence
    num_tokens: int
    peer: WorkerId | None  # that has it, or is computing it
    blocks: deque[_IncomingBlock] = field(default_factory=deque)  # that the sequence still waits for
    failed: bool = False

    @property
    def num_available(self) -> int:
        """How many of the tokens can be fetched by now."""
        handoff = self.sequence.handoff
        return self.num_tokens if handoff is None else handoff.num_announced

    @property
    def is_over(self) -> bool:
        """A handoff is not over, even if it has failed, until it has brought the token that its source sampled."""
        has_next_token = len(self.sequence.tokens) > self.num_tokens
        return has_next_token and (self.failed or not self.blocks)


class Fetched(NamedTuple):
    """A sequence that has all the KV that it is going to get."""

    sequence: Sequence
    num_tokens: int
    complete: bool


class Receiver:
    def __init__(self, blocks: BlockManager, fetcher: Fetcher, tiers: TierIndex) -> None:
        self._blocks = blocks
        self._fetcher = fetcher
        self._tiers = tiers
        self._prefixes: dict[Sequence, _IncomingPrefix] = {}
        self._shareable: dict[BlockKey, _IncomingBlock] = {}  # the full blocks among all that are incoming

    def admit(self, sequence: Sequence, keys: list[BlockKey], num_tokens: int, peer: WorkerId | None) -> bool:
        """Give the sequence its blocks, if there is room. Its first `num_tokens`, with these keys, will be fetched."""
        block_size = self._blocks.block_size
        full_keys = self._blocks.window.in_window(keys[: num_tokens // block_size], num_tokens)
        incoming = {key: self._shareable[key].block for key in full_keys if key in self._shareable}
        if not self._blocks.admit(sequence, num_tokens, incoming):
            return False

        prefix = _IncomingPrefix(sequence, num_tokens, peer)
        for missing in self._blocks.missing_blocks(sequence, keys, num_tokens):
            block = _IncomingBlock(missing.key, missing.block, missing.end, missing.is_final)
            if missing.is_final:
                block = self._shareable.setdefault(missing.key, block)
            block.num_waiting += 1
            prefix.blocks.append(block)
        self._prefixes[sequence] = prefix
        return True

    def remove(self, sequence: Sequence) -> None:
        """Stop waiting for the sequence's blocks. Fetches that have begun run on."""
        for block in self._prefixes.pop(sequence).blocks:
            self._stop_waiting_for(block)

    def advance(self) -> list[Fetched]:
        """Start every fetch that can start, and return the sequences that wait for nothing more."""
        fetched = []
        for prefix in self._prefixes.values():
            while prefix.blocks and prefix.blocks[0].state is _BlockState.LANDED:
                self._stop_waiting_for(prefix.blocks.popleft())
            if not prefix.failed:
                self._start_fetches(prefix)
            if prefix.is_over:
                fetched.append(Fetched(prefix.sequence, prefix.num_tokens, complete=not prefix.blocks))
        return fetched

    def _start_fetches(self, prefix: _IncomingPrefix) -> None:
        """Start one fetch for each run of blocks with the same source."""
        num_available = prefix.num_available
        wanted = []
        for block in prefix.blocks:
            if block.end > num_available:
                break
            if block.state is _BlockState.EMPTY:
                wanted.append(block)

        for source, group in groupby(wanted, partial(self._source_of, prefix)):
            if source is None:  # a tier has lost the block since the sequence was admitted
                prefix.failed = True
                return
            run = list(group)
            for block in run:
                block.state = _BlockState.FETCHING
            fetch = Fetch(source, tuple(block.key for block in run), tuple(block.block for block in run))
            self._fetcher.start(fetch, prefix.sequence.id, partial(self._land, prefix, run))

    def _source_of(self, prefix: _IncomingPrefix, block: _IncomingBlock) -> WorkerId | Tier | None:
        if prefix.sequence.handoff is not None:
            return prefix.peer
        return self._tiers.find(block.key) or prefix.peer

    def _land(self, prefix: _IncomingPrefix, run: list[_IncomingBlock], num_landed: int) -> None:
        for block in run[:num_landed]:
            block.state = _BlockState.LANDED
            if block.is_final:
                self._blocks.publish(block.block, block.key)
        for block in run[num_landed:]:
            block.state = _BlockState.EMPTY  # the other sequences that wait for it may try their own sources
            prefix.failed = True

    def _stop_waiting_for(self, block: _IncomingBlock) -> None:
        block.num_waiting -= 1
        if block.num_waiting == 0 and self._shareable.get(block.key) is block:
            del self._shareable[block.key]
