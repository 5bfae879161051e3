"""Passes a call on to the front end that runs the jobs, and its response back."""

import httpx
from starlette.requests import Request
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from ..engine.errors import UnavailableError

# The rest are about one connection, or are this front end's own business, as CORS is.
_REQUEST_HEADERS = (b"authorization", b"x-api-key", b"content-type", b"x-request-id")
_RESPONSE_HEADERS = ("content-type", "content-length", "allow", "location", "retry-after", "x-request-id")


class Forwarder:
    """An ASGI app. While the owner is being replaced, a call waits in its port's queue."""

    def __init__(self, owner_url: str) -> None:
        self._owner_url = httpx.URL(owner_url)
        # A connection is used once, as one that was kept might lead to an owner that has died since.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._transport = httpx.AsyncHTTPTransport(limits=limits)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        target = scope["raw_path"] + b"?" + scope["query_string"]
        call = httpx.Request(
            scope["method"],
            self._owner_url,
            headers=[(name, value) for name, value in scope["headers"] if name in _REQUEST_HEADERS],
            content=await Request(scope, receive).body(),
            extensions={"target": target},  # as it came, and not as httpx would tidy it
        )
        try:
            answer = await self._transport.handle_async_request(call)
        except httpx.TransportError:
            raise UnavailableError("the front end that runs the jobs is restarting") from None
        try:
            headers = {name: answer.headers[name] for name in _RESPONSE_HEADERS if name in answer.headers}
            await StreamingResponse(answer.aiter_raw(), answer.status_code, headers)(scope, receive, send)
        finally:
            await answer.aclose()
