"""The HTTP server, which is uvicorn, and a way past it for the events of a stream.

Through ASGI, a token wakes a task and passes a coroutine in each middleware, which costs more than all else that a
front end does with it. So the headers and the end of a stream go that way, and what lies between goes to the socket.
"""

import asyncio
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_TRANSPORT = "kvbaton.transport"  # a key of the scope


def create_server(app: ASGIApp, **options: Any) -> uvicorn.Server:
    """The only kind of server that an app from `create_app` can stream on. The options are uvicorn's."""
    return uvicorn.Server(uvicorn.Config(app, http=_Protocol, access_log=False, **options))


class _Protocol(HttpToolsProtocol):
    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope[_TRANSPORT] = self.transport  # type: ignore[literal-required]


class BodyWriter:
    """Writes to a response that has been started with no `Content-Length`, and so is chunked, and has not been ended.

    It never waits. What a slow client has not read is buffered, and is bounded by its request's `max_tokens`. The loop
    sends all that one turn has written to a connection in one system call.
    """

    __slots__ = ("_transport",)

    def __init__(self, scope: Scope) -> None:
        self._transport: asyncio.Transport = scope[_TRANSPORT]

    def write(self, data: bytes) -> None:
        if data and not self._transport.is_closing():  # an empty chunk would end the response
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))
