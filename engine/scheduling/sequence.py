"""One request's tokens on one worker: its status, and how far its tokens have got.

    tokens   |-------- computed --------|-- in flight --|-- still to run --|
             KV is in the pool           a launched step

Chunking, cache hits, decode, overlap, preemption and replay are all just values of these counters. A sequence
samples its next token whenever a step reaches its last known one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from ..kv.keys import BlockKey, KeyChain
from ..request import Failure, Finish, Logprobs, Request, Update
from ..step import BlockId, Row, RowResult, SampleRequest, SequenceId, SparseRow, WorkerId
from .stage import Stage

_PLACEHOLDER = (0,)  # in place of a token that the step before is still sampling


class Status(Enum):
    """What a sequence needs next. docs/architecture.md draws the ways between them."""

    WAITING = auto()  # for blocks; it holds none
    FETCHING = auto()  # its blocks are being filled by a peer or a tier
    PREFILL = auto()
    DECODE = auto()
    HANDED_OFF = auto()  # its prompt's blocks are cached and protected, for the decode worker to fetch
    FINISHED = auto()


class Priority(NamedTuple):
    """The least goes first, in every queue. The router sets it once, so waiting never loses a request its place."""

    background: bool
    level: int = 0  # the request's own `priority`
    due_ms: float = 0.0


class PeerPrefix(NamedTuple):
    """A prompt's first blocks, which another worker has cached and the router finds worth fetching."""

    source: WorkerId
    num_blocks: int


@dataclass
class Handoff:
    """A prompt that another worker is computing, for this one to fetch and decode."""

    source: WorkerId
    keys: list[BlockKey]  # with the tail's
    num_tokens: int
    num_announced: int = 0  # tokens that the source has computed so far


class Sequence:
    def __init__(self, id: SequenceId, request: Request, priority: Priority, chain: KeyChain, hands_off: bool) -> None:
        self.id = id
        self.request = request
        self.priority = priority
        self.order = (priority, id)  # its place in every queue
        self.hands_off = hands_off  # it leaves this worker after sampling one token
        self.status = Status.WAITING
        self.tokens = [*request.prompt, *request.output]
        self.num_computed = 0
        self.num_in_flight = 0
        self.own_token_ms = 0.0  # its last row's `own_ms`, for each token
        self.peer_prefix: PeerPrefix | None = None  # until it is first admitted
        self.handoff: Handoff | None = None  # until that has arrived, or failed
        self.new_handoff = False  # a user's stream that is handed over, and has yet to decode here
        self.stage: Stage | None = None  # while it runs only some layers, in a pipeline
        self._chain = chain
        self._has_run = False  # on the table that it has now
        self._has_sampled = False  # the same
        self._num_sketched = 0  # the same, as `SparseRow` has it
        self._prompt_logprobs: list[Logprobs] = []

    # Keys.

    @property
    def keys(self) -> list[BlockKey]:
        """The keys of the full blocks."""
        return self._chain.full(self.tokens)

    @property
    def keys_with_tail(self) -> list[BlockKey]:
        return self._chain.with_tail(self.tokens)

    @property
    def reusable_keys(self) -> list[BlockKey]:
        """The keys that a cache hit may cover. The last token is always run for its logits, and scoring needs all."""
        if self.scores_prompt:
            return []
        if self.is_helper:  # it must begin where the last stage does, whose prefix it is sent to fetch
            return self.keys[: self.peer_prefix.num_blocks if self.peer_prefix else 0]
        return self.keys[: (len(self.tokens) - 1) // self._chain.block_size]

    @property
    def fork_keys(self) -> list[BlockKey]:
        """The keys under which a sibling or a parent may have left a tail for this sequence to copy."""
        end = len(self.tokens)
        last_token_opens_block = (end - 1) % self._chain.block_size == 0
        if not self.request.forks or self.scores_prompt or last_token_opens_block:
            return []
        return [self.fork_key(end), self.fork_key(end - 1)]

    def fork_key(self, end: int) -> BlockKey:
        return self._chain.fork(self.tokens, end)

    def prefix_key(self, end: int) -> BlockKey:
        return self._chain.prefix(self.tokens, end)

    # Progress.

    @property
    def num_scheduled(self) -> int:
        return self.num_computed + self.num_in_flight

    @property
    def num_runnable(self) -> int:
        """How many of the tokens can be run by now, and in one row."""
        first_sparse = self._chain.lossy_from
        if first_sparse is not None and self.num_scheduled < first_sparse < len(self.tokens):
            return first_sparse
        if self.stage is None:
            return len(self.tokens)
        if self.stage.is_stopped:
            return self.num_scheduled
        return self.stage.num_supplied * self.stage.block_size

    @property
    def is_helper(self) -> bool:
        """Whether the sequence is a stage before the last, whose blocks lack the later layers."""
        return self.stage is not None and not self.stage.layers.are_last

    @property
    def max_slots(self) -> int:
        """The most tokens whose KV the sequence can come to need here. The last token of all is never run."""
        if self.hands_off:
            return len(self.tokens)
        return len(self.request.prompt) + self.request.max_tokens - 1

    @property
    def scores_prompt(self) -> bool:
        return self.request.score_prompt and len(self.tokens) == len(self.request.prompt)

    def rewind(self) -> None:
        """Forget all that was computed. The tokens stay."""
        self.num_computed = 0
        self._has_run = self._has_sampled = False
        self._num_sketched = 0
        self._prompt_logprobs = []

    def schedule(self, num_tokens: int, blocks: tuple[BlockId, ...], previous_row: int | None, num_drafts: int) -> Row:
        """Put the next tokens in flight. `previous_row` is the sequence's place in a step that is still running."""
        start = self.num_scheduled
        end = start + num_tokens
        self.num_in_flight += num_tokens
        continues = self._has_run
        self._has_run = True

        awaits_token = start == len(self.tokens)
        sample = None
        if end >= len(self.tokens):
            position = end - len(self.request.prompt)
            sample = SampleRequest(self.request.sampling, position, self.tokens, awaits_token, self._has_sampled)
            self._has_sampled = True

        adapter = self.request.adapter
        sparse = None if self._chain.lossy_from is None else self._sparse_row(self._chain.lossy_from, end)
        if awaits_token:
            return Row(
                self.id,
                start,
                _PLACEHOLDER,
                blocks,
                sample,
                previous_row,
                adapter=adapter,
                continues=continues,
                sparse=sparse,
            )
        return Row(
            self.id,
            start,
            tuple(self.tokens[start:end]),
            blocks,
            sample,
            score_ids=tuple(self.tokens[start + 1 : end + 1]) if self.scores_prompt else (),
            num_score_logprobs=self.request.num_prompt_logprobs,
            max_draft_tokens=num_drafts,
            stage=self.stage.chunk(start, end) if self.stage else None,
            adapter=adapter,
            continues=continues,
            sparse=sparse,
        )

    def _sparse_row(self, first_position: int, end: int) -> SparseRow:
        row = SparseRow(first_position, self._num_sketched)
        if end > first_position:
            self._num_sketched = (end - 1) // self._chain.block_size
        return row

    def accept(self, result: RowResult) -> Update | None:
        """Take in a row's result, and return what the user should hear of it."""
        self._prompt_logprobs += result.scores
        if result.error is not None:
            return Update.of_failure(Failure.RULES if result.broke_own_rules else Failure.LOGITS, result.error)
        if result.token_id is None:
            return None
        self.tokens.append(result.token_id)
        prompt_logprobs = tuple(self._prompt_logprobs)
        self._prompt_logprobs.clear()
        return Update(result.token_id, result.logprobs, prompt_logprobs, self._finish_reason())

    def _finish_reason(self) -> Finish | None:
        if self.tokens[-1] in self.request.sampling.stop_ids:
            return Finish.STOP
        if len(self.tokens) - len(self.request.prompt) >= self.request.max_tokens:
            return Finish.LENGTH
        return None


SetStatus = Callable[[Sequence, Status], None]
"""The worker's one way to change a status, which it lends to its schedulers."""
