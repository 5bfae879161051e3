"""The receiving side of handoffs: which blocks to fetch, and when a sequence has all that it is going to get.

    expect --> reserve --> announce ... --> announce with the next token --> over
                           each is fetched while the next is computed

Only blocks that the pool lacks are fetched, and sequences that lack the same block share one copy of it. If a fetch
fails, the handoff ends short and the worker computes the rest.
"""

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from itertools import count, takewhile

from ..engine.kv.keys import BlockKey
from ..engine.sequence import Sequence
from ..engine.step import BlockId, SequenceId
from ..engine.tables import BlockTables
from .ends import FetchEnds
from .messages import FetchId, Want, WorkerId


class _State(Enum):
    EMPTY = auto()
    FETCHING = auto()
    LANDED = auto()


@dataclass
class _Landing:
    """A reserved block and the KV that belongs in it."""

    key: BlockKey
    block: BlockId
    end: int  # the position after its last token
    state: _State = _State.EMPTY
    num_waiting: int = 0


@dataclass
class _Handoff:
    sequence: Sequence
    keys: list[BlockKey]
    num_tokens: int
    num_announced: int = 0
    failed: bool = False
    landings: deque[_Landing] = field(default_factory=deque)  # those that the sequence has not yet counted

    @property
    def has_next_token(self) -> bool:
        return len(self.sequence.tokens) > self.num_tokens


class Receiver:
    def __init__(self, worker_id: WorkerId, tables: BlockTables, ends: FetchEnds) -> None:
        self._tables = tables
        self._ends = ends
        self._fetch_ids = (FetchId(worker_id, serial) for serial in count())
        self._handoffs: dict[SequenceId, _Handoff] = {}
        self._reserved: dict[SequenceId, _Handoff] = {}
        self._joinable: dict[BlockKey, _Landing] = {}

    def __len__(self) -> int:
        return len(self._handoffs)

    def expect(self, sequence: Sequence) -> None:
        self._handoffs[sequence.id] = _Handoff(sequence, sequence.keys_with_tail, len(sequence.tokens))

    def reserve(self, sequence: Sequence) -> bool:
        """Admit an expected sequence, if there is room for its prompt and growth."""
        handoff, size = self._handoffs[sequence.id], self._tables.block_size
        full = handoff.keys[: handoff.num_tokens // size]  # the partial block is private: decode goes on writing it
        cached = self._tables.pool.lookup(full)
        joined = [self._joinable[key] for key in takewhile(self._joinable.__contains__, full[len(cached) :])]
        if not self._tables.admit(sequence, cached, [landing.block for landing in joined]):
            return False
        handoff.landings.extend(joined)
        for index in range(len(cached) + len(joined), len(handoff.keys)):
            landing = _Landing(handoff.keys[index], sequence.blocks[index], min((index + 1) * size, handoff.num_tokens))
            handoff.landings.append(landing)
            if index < len(full):
                self._joinable.setdefault(landing.key, landing)
        for landing in handoff.landings:
            landing.num_waiting += 1
        self._reserved[sequence.id] = handoff
        return True

    def announce(self, sequence_id: SequenceId, num_tokens: int, next_token: int | None) -> None:
        """The sender has computed this many tokens. With the last of them comes the token that it drew."""
        if handoff := self._handoffs.get(sequence_id):
            handoff.num_announced = num_tokens
            if next_token is not None:
                handoff.sequence.tokens.append(next_token)

    def cancel(self, sequence: Sequence) -> None:
        self._reserved.pop(sequence.id, None)
        if handoff := self._handoffs.pop(sequence.id, None):
            while handoff.landings:
                self._leave(handoff.landings.popleft())

    def advance(self) -> tuple[list[Want], list[Sequence]]:
        """The fetches to begin now, and the sequences whose handoff is over, whole or short."""
        wants, over = [], []
        for handoff in list(self._reserved.values()):
            sequence, landings = handoff.sequence, handoff.landings
            while landings and landings[0].state is _State.LANDED:
                self._tables.advance(sequence, landings[0].end - sequence.num_computed)
                self._leave(landings.popleft())
            if handoff.has_next_token and (handoff.failed or not landings):
                self.cancel(sequence)
                over.append(sequence)
            elif not handoff.failed and (want := self._fetch(handoff)):
                wants.append(want)
        return wants, over

    def _fetch(self, handoff: _Handoff) -> Want | None:
        announced = takewhile(lambda landing: landing.end <= handoff.num_announced, handoff.landings)
        landings = [landing for landing in announced if landing.state is _State.EMPTY]
        if not landings:
            return None
        for landing in landings:
            landing.state = _State.FETCHING
        fetch_id, blocks = next(self._fetch_ids), [landing.block for landing in landings]
        self._ends.open(fetch_id, blocks, partial(self._land, handoff, landings))
        return Want(fetch_id, handoff.sequence.id, tuple(landing.key for landing in landings), tuple(blocks))

    @staticmethod
    def _land(handoff: _Handoff, landings: list[_Landing], num_landed: int) -> None:
        for index, landing in enumerate(landings):
            landing.state = _State.LANDED if index < num_landed else _State.EMPTY  # those who joined may try again
        handoff.failed |= num_landed < len(landings)

    def _leave(self, landing: _Landing) -> None:
        landing.num_waiting -= 1
        if landing.num_waiting == 0 and self._joinable.get(landing.key) is landing:
            del self._joinable[landing.key]
