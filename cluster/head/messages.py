"""What a front end and the head say to each other, over one ordered connection.

A front end opens with `Hello`, and the head answers with `News`. The front end numbers its calls and its streams, and
never uses a number twice, so whatever arrives late is simply ignored.
"""

from msgspec import Raw, Struct, msgpack

from ...engine.request import PackedUpdate, Request
from ..service import LogLine, RequestRecord, StoredResponse


class _Message(Struct, frozen=True, array_like=True, tag=True):
    pass


# What a front end can ask for. Each is a method of `Service` or of `Records`.


class Open(_Message, frozen=True):
    requests: dict[int, Request]  # by stream id


class GetStatus(_Message, frozen=True):
    pass


class GetLatencies(_Message, frozen=True):
    pass


class Apply(_Message, frozen=True):
    changes: bytes  # in JSON, as a user's numbers may be too large for MessagePack


class ReadLog(_Message, frozen=True):
    cursor: str


class FindRequest(_Message, frozen=True):
    any_id: str


class ListRequests(_Message, frozen=True):
    count: int


class StoreResponse(_Message, frozen=True):
    response_id: str
    response: StoredResponse


class FindResponse(_Message, frozen=True):
    response_id: str
    with_history: bool


class DeleteResponse(_Message, frozen=True):
    response_id: str


Query = (
    GetStatus
    | GetLatencies
    | Apply
    | ReadLog
    | FindRequest
    | ListRequests
    | StoreResponse
    | FindResponse
    | DeleteResponse
)


# From a front end.


class Hello(_Message, frozen=True):
    number: int  # of the front end; its replacement has the same
    pid: int


class Call(_Message, frozen=True):
    """Gets one `Reply` or `Refusal`."""

    number: int
    asks: Open | Query


class Resume(_Message, frozen=True):
    """Go on with a request that an earlier head accepted. If that cannot be, its stream ends with the error."""

    stream_id: int
    request: Request  # with the output so far


class Close(_Message, frozen=True):
    stream_id: int


class Log(_Message, frozen=True):
    line: LogLine


class NoteRequest(_Message, frozen=True):
    record: RequestRecord


# From the head.


class News(_Message, frozen=True):
    """The parts of `ClusterInfo` that change. It is sent whenever one may have."""

    ready: bool
    restarting: bool  # the router is waiting for its predecessor's workers, and requests should wait too
    max_model_len: int | None
    batch_capacity: int
    adapters: dict[str, str]


class Reply(_Message, frozen=True):
    number: int
    result: Raw  # only the caller knows its type


class Refusal(_Message, frozen=True):
    number: int
    error_name: str  # of a class in engine/errors.py
    message: str


class Updates(_Message, frozen=True):
    """All that the router has had for this front end's streams since the last time, by stream id."""

    updates: list[tuple[int, PackedUpdate]]


FromFrontEnd = Hello | Call | Resume | Close | Log | NoteRequest
FromHead = News | Reply | Refusal | Updates

decode_from_front_end = msgpack.Decoder(FromFrontEnd).decode
decode_from_head = msgpack.Decoder(FromHead).decode
