"""Responses and errors on the wire. A generation's requests live no longer than its client's connection."""

import asyncio
from collections.abc import Coroutine
from typing import Any

import msgspec
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ..engine.errors import KvbatonError
from .api import Api
from .dialects.dialect import Dialect, Parsed, Query
from .dialects.table import error_json_at
from .http_server import body_writer
from .json_body import Json
from .recorder import Arrival, Recorder
from .stream import GenerationStream

HEARTBEAT_S = 10  # a comment this often tells clients and proxies that a queued request's connection is alive
_RETRY = {"Retry-After": "1"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


def error_response(scope: Scope, error: KvbatonError) -> Response:
    """Record a refusal, and put it in the shape that the path's clients expect."""
    arrival = Arrival.of(scope)
    own_id = _recorder(scope).refused(arrival, error)
    return _error_response(scope, error, arrival.given_id or own_id)


def _error_response(scope: Scope, error: KvbatonError, request_id: str) -> Response:
    headers = {"X-Request-Id": request_id} | _ERROR_HEADERS.get(error.status, {})
    return JsonResponse(error_json_at(scope["path"], error), error.status, headers)


def _recorder(scope: Scope) -> Recorder:
    recorder: Recorder = scope["app"].state.recorder
    return recorder


async def _while_connected(respond: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Call once the body has been read, so that no other message than the client's leaving can come."""
    responding = asyncio.create_task(respond)
    disconnect = asyncio.ensure_future(receive())
    try:
        await asyncio.wait((responding, disconnect), return_when=asyncio.FIRST_COMPLETED)
        if responding.done():
            responding.result()
    finally:
        responding.cancel()
        disconnect.cancel()


class QueryResponse(Response):
    """Answers a query, unless its client leaves before its turn comes."""

    def __init__(self, api: Api, query: Query, raw: bytes) -> None:
        super().__init__()
        self._api = api
        self._query = query
        self._raw = raw

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _while_connected(self._respond(scope, receive, send), receive)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        content = await self._api.read(self._raw, self._query.answer)
        response = await self._api.off_loop(len(self._raw), lambda: JsonResponse(content))
        await response(scope, receive, send)


class GenerationResponse(Response):
    """Parses a body, generates, and sends the result. No header leaves before the cluster has accepted the requests."""

    def __init__(self, api: Api, dialect: Dialect, raw: bytes) -> None:
        super().__init__()
        self._api = api
        self._dialect = dialect
        self._raw = raw

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _while_connected(self._respond(scope, receive, send), receive)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrival = Arrival.of(scope)
        parsed = await self._api.read(self._raw, self._dialect.parse)
        request_id = arrival.given_id or parsed.renderer.id
        async with self._api.open(parsed) as stream:
            try:
                if parsed.renderer.streamed:
                    ending = await _send_events(stream, parsed, request_id, scope, send)
                else:
                    response = await _whole_response(stream, parsed, request_id, scope)
            finally:  # before the client has the end, so that it can look the request up
                _recorder(scope).ended(arrival, parsed.renderer, stream)
        if parsed.renderer.streamed:
            await send({"type": "http.response.body", "body": ending})
        else:
            await response(scope, receive, send)


async def _whole_response(stream: GenerationStream, parsed: Parsed, request_id: str, scope: Scope) -> Response:
    try:
        content = await stream.whole()
        if parsed.generation.has_logprobs and "choices" in content:
            content = await asyncio.to_thread(_with_encoded_choices, content)
        response = JsonResponse(content, headers={"X-Request-Id": request_id})
        if parsed.keep is not None:
            await parsed.keep()
    except KvbatonError as error:
        return _error_response(scope, error, request_id)
    return response


def _with_encoded_choices(content: Json) -> Json:
    """One at a time, as the encoder holds the interpreter's lock, and all together may take tens of megabytes."""
    choices = content["choices"]
    for index, choice in enumerate(choices):
        choices[index] = msgspec.Raw(msgspec.json.encode(choice))
    return content


async def _send_events(stream: GenerationStream, parsed: Parsed, request_id: str, scope: Scope, send: Send) -> bytes:
    """Returns the last ones, unsent."""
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
        (b"x-request-id", request_id.encode("latin-1")),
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
    return ending
