"""An answer as a row of parts, each of which opens, grows and closes before the next.

Parts are the output items of OpenAI's responses and the content blocks of Anthropic's messages.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import msgspec

from ..choice import Delta, join_deltas
from ..json_body import Json
from .dialect import Progress


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


@dataclass
class Part:
    index: int
    kind: Kind
    tool_name: str | None = None
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The reasoning, the text or the call's arguments so far."""
        return "".join(self.pieces)


class PartsRenderer(ABC):
    """Most of a `Renderer` of one choice. It keeps the parts in order, and a subclass says how each event reads."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.deltas: list[Delta] = []

    @abstractmethod
    def whole(self, answer: Delta, progress: Progress) -> Json:
        """The unstreamed response. `answer` is all the deltas joined."""

    @abstractmethod
    def began(self, progress: Progress) -> list[Json]: ...

    @abstractmethod
    def opened(self, part: Part) -> list[Json]: ...

    @abstractmethod
    def grew(self, part: Part, piece: str) -> list[Json]: ...

    @abstractmethod
    def closed(self, part: Part) -> list[Json]: ...

    @abstractmethod
    def ended(self, answer: Delta, progress: Progress) -> list[Json]: ...

    def encode(self, events: Sequence[Json]) -> bytes:
        return b"".join(
            b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event)) for event in events
        )

    def response(self, choices: Sequence[Delta], progress: Progress) -> Json:
        [answer] = choices
        self.deltas = [answer]
        self.parts = [Part(i, kind, name, [piece]) for i, (kind, name, piece) in enumerate(_pieces(answer))]
        if not self.parts:  # applications read the first part without looking
            self.parts.append(Part(0, Kind.TEXT))
        return self.whole(answer, progress)

    def events(self, index: int, delta: Delta, progress: Progress) -> bytes:
        events = [] if self.deltas else self.began(progress)
        self.deltas.append(delta)
        for kind, tool_name, piece in _pieces(delta):
            if not self.parts or self.parts[-1].kind is not kind or tool_name is not None:
                events += self._next_part(kind, tool_name)
            self.parts[-1].pieces.append(piece)
            events += self.grew(self.parts[-1], piece)
        return self.encode(events)

    def closing_events(self, progress: Progress) -> bytes:
        events = [] if self.parts else self._next_part(Kind.TEXT, None)
        events += self.closed(self.parts[-1])
        return self.encode(events + self.ended(join_deltas(self.deltas), progress))

    def _next_part(self, kind: Kind, tool_name: str | None) -> list[Json]:
        part = Part(len(self.parts), kind, tool_name)
        self.parts.append(part)
        closing = self.closed(self.parts[-2]) if part.index > 0 else []
        return closing + self.opened(part)


def _pieces(delta: Delta) -> Iterator[tuple[Kind, str | None, str]]:
    """A delta's pieces, each with the name of the tool if it begins a call. An open call ends before any text."""
    if delta.reasoning:
        yield Kind.REASONING, None, delta.reasoning
    yield from ((Kind.CALL, None, call.arguments) for call in delta.calls if call.name is None)
    if delta.text:
        yield Kind.TEXT, None, delta.text
    yield from ((Kind.CALL, call.name, call.arguments) for call in delta.calls if call.name is not None)
