"""Sends each request to an OpenTelemetry collector, as one trace. The spans are made from its record.

Importing this needs the extra `tracing`.
"""

from collections.abc import Mapping
from urllib.parse import urlsplit

from msgspec.structs import astuple
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ..cluster.service import RequestRecord

_SEND_EVERY_MS = 1000
_TIMEOUT_S = 2  # of one send. The last must not hold up a stop for long


class Tracer:
    """A collector that is slow or gone loses spans, and delays no request."""

    def __init__(self, endpoint: str) -> None:
        if not urlsplit(endpoint).path.strip("/"):
            endpoint = endpoint.rstrip("/") + "/v1/traces"
        resource = Resource.create({"service.name": "kvbaton"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = OTLPSpanExporter(endpoint, timeout=_TIMEOUT_S)
        self._provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=_SEND_EVERY_MS))
        self._tracer = self._provider.get_tracer("kvbaton")

    def export(self, record: RequestRecord, headers: Mapping[str, str], began_ms: float) -> None:
        """`began_ms` is on the clock of the record's spans."""

        def since_epoch_ns(at_ms: float) -> int:
            return round(record.time * 1e9 + (at_ms - began_ms - record.total_ms) * 1e6)

        attributes: dict[str, str | int | None] = {
            "url.path": record.path,
            "gen_ai.response.id": record.response_id or record.id,
            "gen_ai.usage.input_tokens": record.prompt_tokens,
            "gen_ai.usage.output_tokens": record.completion_tokens,
            "kvbaton.cached_tokens": record.cached_tokens,
            "kvbaton.outcome": record.outcome,
            "kvbaton.request_id": record.request_id,
            "error.type": record.reason,
        }
        whole = self._tracer.start_span(
            "request",
            TraceContextTextMapPropagator().extract(headers, Context()),
            SpanKind.SERVER,
            {name: value for name, value in attributes.items() if value is not None},
            start_time=since_epoch_ns(began_ms),
        )
        if record.reason is not None:
            whole.set_status(StatusCode.ERROR)
        within = set_span_in_context(whole)
        for name, start_ms, end_ms, worker in map(astuple, record.trace.spans):
            where = {} if worker is None else {"kvbaton.worker": worker}
            span = self._tracer.start_span(name, within, attributes=where, start_time=since_epoch_ns(start_ms))
            span.end(since_epoch_ns(min(end_ms, began_ms + record.total_ms)))
        whole.end(since_epoch_ns(began_ms + record.total_ms))

    def close(self) -> None:
        """Send what is left."""
        self._provider.shutdown()
