"""Responses and errors on the wire. A generation's requests live no longer than its client's connection."""

import asyncio
import logging
import secrets
from typing import Any

import msgspec
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ..engine.errors import KvbatonError
from .api import Api
from .dialects.dialect import Dialect, Parsed
from .dialects.table import error_json_at
from .http_server import body_writer
from .stream import GenerationStream

log = logging.getLogger("kvbaton")

HEARTBEAT_S = 10  # a comment this often tells clients and proxies that a queued request's connection is alive
_RETRY = {"Retry-After": "1"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


def error_response(scope: Scope, error: KvbatonError) -> Response:
    """Log a refusal, and put it in the shape that the path's clients expect."""
    request_id = f"error-{secrets.token_hex(12)}"
    # The message may quote the request, so it stays out of the log.
    log.info("%s status=%d error=%s path=%.100r", request_id, error.status, type(error).__name__, scope["path"])
    headers = {"X-Request-Id": request_id} | _ERROR_HEADERS.get(error.status, {})
    return JsonResponse(error_json_at(scope["path"], error), error.status, headers)


class GenerationResponse(Response):
    """Parses a body, generates, and sends the result. No header leaves before the cluster has accepted the requests."""

    def __init__(self, api: Api, dialect: Dialect, raw: bytes) -> None:
        super().__init__()
        self._api = api
        self._dialect = dialect
        self._raw = raw

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        responding = asyncio.create_task(self._respond(scope, receive, send))
        disconnect = asyncio.ensure_future(receive())  # the body has been read, so no other message can come
        try:
            await asyncio.wait((responding, disconnect), return_when=asyncio.FIRST_COMPLETED)
            if responding.done():
                responding.result()
        finally:
            responding.cancel()
            disconnect.cancel()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        parsed = await self._api.read(self._raw, self._dialect.parse)
        async with self._api.open(parsed) as stream:
            if parsed.renderer.streamed:
                await _send_events(stream, parsed, scope, send)
            else:
                response = JsonResponse(await stream.whole(), headers={"X-Request-Id": parsed.renderer.id})
                if parsed.keep is not None:
                    await parsed.keep()
                await response(scope, receive, send)


async def _send_events(stream: GenerationStream, parsed: Parsed, scope: Scope, send: Send) -> None:
    renderer = parsed.renderer
    body = body_writer(scope)

    async def keep_alive() -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            body.write(b":\n\n")

    headers = [
        (b"content-type", b"text/event-stream; charset=utf-8"),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),  # nginx would otherwise hold tokens back
        (b"x-request-id", renderer.id.encode()),
    ]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    heartbeat = asyncio.create_task(keep_alive())
    try:
        await stream.write_events(body.write)
        ending = renderer.closing_events(stream)
        if parsed.keep is not None:
            await parsed.keep()
    except KvbatonError as error:
        ending = renderer.error_events(error)
    finally:
        heartbeat.cancel()
    body.flush()
    await send({"type": "http.response.body", "body": ending})
