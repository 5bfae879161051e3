"""The HTTP server, which is uvicorn, and a way past it for the events of a stream.

Through ASGI, each token would wake a task, pass a coroutine in every middleware, and make a system call of its own. So
only the headers and the end of a stream go that way, and what lies between goes to the socket.
"""

import asyncio
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_BODY_WRITER = "kvbaton.body_writer"  # a key of the scope


class BodyWriter:
    """Writes to a response that has been started with no `Content-Length`, and so is chunked.

    All that a turn of the loop writes leaves as one chunk, so a front end that falls behind needs fewer system calls.
    It never waits: what a slow client has not read is buffered, and is bounded by its request's `max_tokens`.
    """

    __slots__ = ("_due", "_transport", "_unsent")

    def __init__(self, transport: asyncio.Transport, due: list["BodyWriter"]) -> None:
        self._transport = transport
        self._due = due  # the server's writers that have something to send, which share one callback
        self._unsent = bytearray()

    def write(self, data: bytes) -> None:
        if not self._unsent:
            if not self._due:
                asyncio.get_running_loop().call_soon(_flush_all, self._due)
            self._due.append(self)
        self._unsent += data

    def flush(self) -> None:
        """Call this before the response is ended."""
        if self._unsent and not self._transport.is_closing():  # an empty chunk would end the response
            self._transport.write(b"%x\r\n%b\r\n" % (len(self._unsent), bytes(self._unsent)))
        self._unsent.clear()


def _flush_all(due: list[BodyWriter]) -> None:
    for writer in due:
        writer.flush()
    due.clear()


def create_server(app: ASGIApp, **options: Any) -> uvicorn.Server:
    """The only kind of server that an app from `create_app` can stream on. The options are uvicorn's."""
    due: list[BodyWriter] = []

    class Protocol(HttpToolsProtocol):
        def on_message_begin(self) -> None:
            super().on_message_begin()
            self.scope[_BODY_WRITER] = BodyWriter(self.transport, due)  # type: ignore[literal-required]

    return uvicorn.Server(uvicorn.Config(app, http=Protocol, access_log=False, **options))


def body_writer(scope: Scope) -> BodyWriter:
    writer: BodyWriter = scope[_BODY_WRITER]
    return writer
