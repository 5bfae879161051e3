"""Tells of each request that ends or is refused, but never its text: in the log, in the records and as a trace."""

import logging
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import msgspec
from starlette.datastructures import Headers
from starlette.types import Scope

from ..cluster.service import Records, RequestRecord
from ..engine.errors import KvbatonError, reason_of
from ..engine.request import Span
from .dialects.dialect import Renderer, trace_json
from .json_body import Json
from .stream import GenerationStream

if TYPE_CHECKING:
    from .tracing import Tracer

log = logging.getLogger("kvbaton")

_MAX_ID_CHARS = 256
_MAX_PATH_CHARS = 100


@dataclass(frozen=True)
class Arrival:
    """What is known of a request before its body is read."""

    path: str
    headers: Mapping[str, str]
    began_ms: float  # on the monotonic clock

    @classmethod
    def of(cls, scope: Scope) -> Self:
        return cls(scope["path"][:_MAX_PATH_CHARS], Headers(scope=scope), time.monotonic() * 1000)

    @property
    def given_id(self) -> str | None:
        """The client's `X-Request-Id`, with a character for each byte."""
        return self.headers.get("x-request-id", "").strip()[:_MAX_ID_CHARS] or None

    def record(self, own_id: str, outcome: str, reason: str | None) -> RequestRecord:
        given_id = self.given_id and self.given_id.encode("latin-1").decode(errors="replace")
        path = self.path.encode(errors="replace").decode()
        total_ms = time.monotonic() * 1000 - self.began_ms
        return RequestRecord(own_id, None, given_id, time.time(), path, outcome, reason, total_ms=total_ms)


class Recorder:
    def __init__(self, records: Records, tracer: "Tracer | None") -> None:
        self._records = records
        self._tracer = tracer

    def refused(self, arrival: Arrival, error: KvbatonError) -> str:
        """Returns the id that it gave the request. The message may quote the request, so it stays out."""
        record = arrival.record(f"error-{secrets.token_hex(12)}", "refused", reason_of(type(error)))
        fields = f"status={error.status} error={type(error).__name__} path={record.path!r} reason={record.reason}"
        self._tell(arrival, record, fields)
        return record.id

    def ended(self, arrival: Arrival, renderer: Renderer, stream: GenerationStream) -> None:
        trace, usage = stream.trace(0), stream.usage()
        if usage.num_output_tokens and trace.spans:
            decode = Span("decode", trace.spans[-1].end_ms, time.monotonic() * 1000, trace.decode_worker)
            trace = msgspec.structs.replace(trace, spans=(*trace.spans, decode))
        record = replace(
            arrival.record(renderer.id, stream.outcome, stream.failure),
            response_id=renderer.response_id,
            prompt_tokens=usage.num_prompt_tokens,
            cached_tokens=usage.num_cached_tokens,
            completion_tokens=usage.num_output_tokens,
            trace=trace,
        )
        fields = (
            f"finish={record.outcome} prompt_tokens={record.prompt_tokens} cached_tokens={record.cached_tokens} "
            f"completion_tokens={record.completion_tokens} prefill={trace.prefill_worker} decode={trace.decode_worker} "
            f"ms={record.total_ms:.0f} queue_ms={trace.queue_ms:.0f} prefill_ms={trace.prefill_ms:.0f} "
            f"handoff_ms={trace.handoff_ms:.0f} decode_ms={_time_in('decode', record):.0f}"
        )
        if trace.replays:
            fields += f" replays={trace.replays} replay_ms={_time_in('replay', record):.0f}"
        if record.reason:
            fields += f" reason={record.reason}"
        self._tell(arrival, record, fields)

    def _tell(self, arrival: Arrival, record: RequestRecord, fields: str) -> None:
        if record.request_id is not None:
            fields += f" request_id={record.request_id!r}"
        log.info("%s %s", record.id, fields)
        self._records.note_request(record)
        if self._tracer is not None:
            self._tracer.export(record, arrival.headers, arrival.began_ms)


def record_json(record: RequestRecord) -> Json:
    own = {name: value for name, value in vars(record).items() if name != "trace"}
    times = {f"{name}_ms": _time_in(name, record) for name in ("decode", "replay")}
    return own | trace_json(record.trace) | times | {"replays": record.trace.replays}


def _time_in(name: str, record: RequestRecord) -> float:
    return sum(span.end_ms - span.start_ms for span in record.trace.spans if span.name == name)
