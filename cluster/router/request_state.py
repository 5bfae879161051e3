"""What the router keeps of a request, from its queue to the last token.

    queued --> SENT --> PREFILL --> HANDOFF --> DECODE --> over
       ^                   '--- on one worker ---^ |
       '------- a worker is lost or draining ------'

A pass from SENT onwards is an attempt. The router keeps every token that it has delivered, so the next attempt, a
replay, simply has a longer prompt.
"""

from array import array
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NewType

from msgspec.structs import replace

from ...engine.kv.keys import BlockKey, KeyChain
from ...engine.request import Request, Span, Trace, Update
from ...engine.scheduling.sequence import Priority
from ...engine.step import SequenceId
from .pipeline import Pipeline
from .route import Route
from .worker_state import WorkerState

RequestId = NewType("RequestId", int)

_MAX_SPANS = 64  # the latest, of a request that is replayed again and again


class Phase(Enum):
    SENT = auto()
    PREFILL = auto()
    HANDOFF = auto()
    DECODE = auto()


@dataclass
class Attempt:
    id: SequenceId
    route: Route
    request: Request  # with the output so far
    keys: list[BlockKey]  # of the blocks that attention reads once the prompt is done
    overflow_keys: dict[WorkerState, list[BlockKey]]  # of the blocks that it holds in each worker's overflow
    fetches_early: bool  # the decode worker fetches while the prefill worker computes
    phase: Phase = Phase.SENT
    handoff_begun: bool = False
    pipeline: Pipeline | None = None  # until that has ended

    @property
    def depends_on(self) -> tuple[WorkerState, ...]:
        """The workers that the attempt cannot go on without."""
        route = self.route
        if self.phase is Phase.DECODE:
            return (route.decode_worker,)
        return (*self._helpers, route.prefill_worker, route.decode_worker)

    @property
    def running_on(self) -> tuple[WorkerState, ...]:
        """The workers whose steps the attempt is part of."""
        if self.phase is Phase.PREFILL:
            return (*self._helpers, self.route.prefill_worker)
        if self.phase is Phase.DECODE:
            return (self.route.decode_worker,)
        return ()

    @property
    def _helpers(self) -> tuple[WorkerState, ...]:
        return () if self.pipeline is None else self.route.helpers


class RequestState:
    def __init__(self, id: RequestId, request: Request, priority: Priority, chain: KeyChain, now_ms: float) -> None:
        self.id = id
        self.request = request
        self.priority = priority
        self.tokens = array("I", request.prompt + request.output)  # in a list, each would be an object
        self.trace = Trace()
        self.held_update: Update | None = None  # its first token, if that is to go out with the second
        self.attempt: Attempt | None = None  # None while queued
        self.num_attempts = 0
        self.num_deaths = 0  # workers that died while running it, since its last new token
        self.draining_worker: WorkerState | None = None  # that has its KV, while it queues for a replay
        self.siblings: list[RequestState] = []  # the forks of its prompt, itself among them
        self._chain = chain
        self._phase_began_ms = now_ms
        self._replay_began_ms: float | None = None  # until the next token
        self._delivered_trace: Trace | None = None

    @property
    def keys(self) -> list[BlockKey]:
        return self._chain.with_tail(self.tokens)

    @property
    def full_keys(self) -> list[BlockKey]:
        return self._chain.full(self.tokens)

    @property
    def has_lossy_tokens(self) -> bool:
        return self._chain.lossy_from is not None and len(self.tokens) > self._chain.lossy_from

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > len(self.request.prompt)

    @property
    def num_tokens_left(self) -> int:
        return len(self.request.prompt) + self.request.max_tokens - len(self.tokens)

    @property
    def is_queued(self) -> bool:
        """At the router, or at the worker that is to prefill it."""
        return self.attempt is None or self.attempt.phase is Phase.SENT

    @property
    def is_decoding(self) -> bool:
        return self.attempt is not None and self.attempt.phase is Phase.DECODE

    def remainder(self) -> Request:
        """The request that goes on from the tokens delivered so far."""
        return replace(self.request, output=tuple(self.tokens[len(self.request.prompt) :]))

    def end_phase(self, name: Literal["queue", "prefill", "handoff"], worker: WorkerState, now_ms: float) -> None:
        """Add the phase to the trace, and start timing the next."""
        total_ms = getattr(self.trace, f"{name}_ms") + now_ms - self._phase_began_ms
        self._add_span(Span(name, self._phase_began_ms, now_ms, worker.id), **{f"{name}_ms": total_ms})
        self._phase_began_ms = now_ms

    def begin_replay(self, now_ms: float) -> None:
        """Call before the attempt is ended. The phase that is cut short counts in none of the trace's sums."""
        assert self.attempt is not None
        name = "queue" if self.attempt.phase is Phase.SENT else self.attempt.phase.name.lower()
        route = self.attempt.route
        worker = route.prefill_worker if name in ("queue", "prefill") else route.decode_worker
        self._add_span(Span(name, self._phase_began_ms, now_ms, worker.id), replays=self.trace.replays + 1)
        self._phase_began_ms = now_ms
        if self._replay_began_ms is None:
            self._replay_began_ms = now_ms

    def end_any_replay(self, now_ms: float) -> None:
        if self._replay_began_ms is not None:
            self._add_span(Span("replay", self._replay_began_ms, now_ms))
            self._replay_began_ms = None

    def _add_span(self, span: Span, **changes: float) -> None:
        self.trace = replace(self.trace, spans=(*self.trace.spans, span)[-_MAX_SPANS:], **changes)

    def with_trace(self, update: Update) -> Update:
        """The update as the user gets it: with the trace, if that is news."""
        if self.trace is self._delivered_trace:
            return update
        self._delivered_trace = self.trace
        return replace(update, trace=self.trace)
