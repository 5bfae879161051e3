"""What a dialect must provide: a parser of its bodies, a renderer of its responses, and the shape of its errors."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import asdict

from ...engine.errors import KvbatonError
from ...engine.request import Trace
from ..choice import Delta
from ..generation import Generation
from ..json_body import Json
from ..preprocessor import Preprocessor

T = TypeVar("T")
# Takes a body, the shared preprocessor and `max_model_len`. It runs in a thread, and raises at a bad body.
Reader = Callable[[bytes, Preprocessor, int], T]


class Usage(NamedTuple):
    num_prompt_tokens: int
    num_cached_tokens: int  # those of the prompt tokens that a cache supplied
    num_output_tokens: int


class Progress(Protocol):
    """What a renderer may ask of a running generation. It asks only when it needs to, as most tokens need neither."""

    def usage(self) -> Usage:
        """The counts so far, over all choices."""

    def trace(self, index: int) -> Trace:
        """Where one choice has run so far."""


class Renderer(Protocol):
    """Writes the response to one body: either whole, or as `events` and then `closing_events` or `error_events`."""

    @property
    def id(self) -> str:
        """What the log and the `X-Request-Id` header call the response: its id, or the start of that."""

    @property
    def response_id(self) -> str:
        """The id in the body."""

    @property
    def streamed(self) -> bool:
        """Whether the body asked for events. A job takes the whole response regardless."""

    def response(self, choices: Sequence[Delta], progress: Progress) -> Json:
        """The unstreamed response, from each choice's joined deltas. This may be called in a thread."""

    def events(self, index: int, delta: Delta, progress: Progress) -> bytes:
        """The server-sent events for the next token of one choice. This is the hot path."""

    def closing_events(self, progress: Progress) -> bytes:
        """The end of a stream whose choices have all finished."""

    def error_events(self, error: KvbatonError) -> bytes:
        """The end of a stream that has failed."""


class Parsed(NamedTuple):
    """A valid body: what to generate, and how to report it."""

    generation: Generation
    renderer: Renderer
    # Stores the rendered response. The client gets the end of it only afterwards, so its next request finds it.
    keep: Callable[[], Awaitable[None]] | None = None


@dataclass(frozen=True)
class Dialect:
    path: str
    name: str  # of the operation, in the OpenAPI document
    body_type: type[Struct]  # for the OpenAPI document
    parse: Reader[Parsed]
    error_json: Callable[[KvbatonError], Json]


@dataclass(frozen=True)
class Query:
    """A route that needs the tokenizer and generates nothing. Its fields are as a `Dialect`'s."""

    path: str
    name: str
    body_type: type[Struct]
    answer: Reader[Json]


def trace_json(trace: Trace) -> Json:
    """The `kvbaton` object of a response, which is the same in every dialect."""
    fields = asdict(trace)
    del fields["cached_tokens"]  # it is in the usage
    del fields["replays"], fields["spans"]  # for these, there is `GET /requests/{id}`
    if not trace.pipeline_workers:
        del fields["pipeline_workers"]
    return fields
