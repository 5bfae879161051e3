"""Who may call, and with how large a body. Every route is guarded unless it is named here, whoever adds it."""

import hmac
import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..cluster.service import Service
from ..engine.config import Server
from ..engine.errors import AuthenticationError, ForbiddenError, KvbatonError, TooLargeError
from .responses import error_response

_OPEN_PATHS = ("/health", "/", "/page.css", "/page.js")
_OPEN_METHODS = ("GET", "HEAD")


class AccessMiddleware:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _is_open(scope):
            await self._app(scope, receive, send)
            return
        config = self._service.info.config
        headers = Headers(scope=scope)
        max_bytes = config.limits.body_size
        too_large = f"the body is over the limit of {max_bytes} bytes (limits.body_size): raise that to send more"
        try:
            _check_caller(config.server, headers)
            if int(headers.get("content-length", 0)) > max_bytes:
                raise TooLargeError(too_large)
        except KvbatonError as error:
            await error_response(scope, error)(scope, receive, send)
            return

        num_received = 0

        async def receive_within_limit() -> Message:  # a chunked body does not announce its size
            nonlocal num_received
            message = await receive()
            num_received += len(message.get("body", b""))
            if num_received > max_bytes:  # FastAPI turns any other exception from reading a body into a 400
                raise HTTPException(TooLargeError.status, too_large)
            return message

        await self._app(scope, receive_within_limit, send)


async def require_admin(request: Request) -> None:
    """A dependency for every route that changes the cluster."""
    service: Service = request.app.state.service
    admin_key = service.info.config.server.admin_key
    if admin_key is not None and not _presents_key(request.headers, admin_key):
        raise ForbiddenError("changing this cluster needs its admin key (server.admin_key)")


def _is_open(scope: Scope) -> bool:
    return scope["path"] in _OPEN_PATHS and scope.get("method") in _OPEN_METHODS


def _presents_key(headers: Headers, key: str | None) -> bool:
    if key is None:
        return False
    given_keys = [headers.get("x-api-key", "")]  # as Anthropic's clients send it
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        given_keys.append(token)
    return any(hmac.compare_digest(given.strip().encode("latin-1"), key.encode()) for given in given_keys)


def _check_caller(server: Server, headers: Headers) -> None:
    if _presents_key(headers, server.api_key) or _presents_key(headers, server.admin_key):
        return
    if server.api_key is not None:
        raise AuthenticationError("the API key is missing or wrong: send it as `Authorization: Bearer KEY`")
    # With no key, any page open in the user's browser can reach us. A page elsewhere gives itself away by `Origin`.
    # One that has pointed its own domain at this machine (DNS rebinding) gives itself away by `Host`.
    host = headers.get("host")
    origin = headers.get("origin")
    if origin is not None and not _is_welcome_origin(origin, host, server):
        raise ForbiddenError(
            "a cluster with no API key does not answer pages from other origins, unless server.cors_origins lists them"
        )
    if host is not None and not _is_own_host(host, server):
        raise ForbiddenError(
            "a cluster with no API key does not answer to this host name: use its IP address, or set server.api_key"
        )


def _is_welcome_origin(origin: str, host: str | None, server: Server) -> bool:
    return "*" in server.cors_origins or origin in (f"http://{host}", f"https://{host}", *server.cors_origins)


def _is_own_host(host: str, server: Server) -> bool:
    """Whether no stranger could have made this `Host` lead here through public DNS."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    if name in ("localhost", server.host.lower(), socket.gethostname().lower()) or name.endswith(".localhost"):
        return True
    is_private_name = "." not in name or name.endswith((".local", ".internal"))
    if server.allow_keyless and is_private_name:
        return True
    return _is_ip_address(name)


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
