"""HTTP to one cluster: typed errors, and when to try again.

A cluster that this client has never reached fails at once, since the address is probably wrong. One that it has reached
may be restarting, so it is given time, as is one that says it is overloaded or not ready.
"""

import asyncio
import json
import os
import random
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Any

import httpx

from ..engine import errors
from ..engine.errors import DiskFullError, KvbatonError, OverloadedError, RequestError, UnavailableError
from ..engine.sse import EventSplitter

Body = Mapping[str, Any] | bytes | None

_ERRORS_BY_NAME: dict[str, type[KvbatonError]] = {
    name: error_type for name, error_type in vars(errors).items() if isinstance(error_type, type)
}
# Where two errors share a status, the one defined first is the more general. 502 and 504 come from a proxy.
_ERRORS_BY_STATUS = {error_type.status: error_type for error_type in reversed(_ERRORS_BY_NAME.values())}
_ERRORS_BY_STATUS |= {502: UnavailableError, 504: UnavailableError}
_RETRIED_ERRORS = (httpx.TransportError, OverloadedError, UnavailableError)
_CONNECT_ERRORS = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)

_TIMEOUT = httpx.Timeout(60, connect=5)  # a stream that is waiting has a heartbeat well within this
_BUSY_PAUSE_S = 1.0  # what a busy cluster asks for
_BROKEN_PAUSE_S = 0.25


class Connection:
    """The pooled HTTP connections to one cluster. Each failure is retried for `retry_s`, or raised as our own error."""

    def __init__(self, url: str, api_key: str | None, retry_s: float) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            address = httpx.URL(self.url)
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host or (address.port or 0) > 65535:
            raise RequestError(f"{url!r} is not a cluster's URL, such as http://127.0.0.1:8000")
        if api_key is None:
            api_key = os.environ.get("KVBATON_API_KEY", "")
        api_key = api_key.strip()
        if not api_key.isprintable():
            raise RequestError("the API key has a line break or another control character in it")
        self._http = httpx.AsyncClient(
            base_url=address,
            headers=[(b"authorization", f"Bearer {api_key}".encode())] if api_key else [],
            timeout=_TIMEOUT,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=20),
            trust_env=address.host not in ("127.0.0.1", "localhost", "::1"),  # a proxy's loopback is not ours
        )
        self._retry_s = retry_s
        self._ever_reached = False

    async def close(self) -> None:
        await self._http.aclose()

    async def call(self, method: str, path: str, body: Body = None) -> Any:
        """One JSON response. The request may be sent more than once, so it must be safe to repeat."""
        deadline = _RetryDeadline(self._retry_s)
        while True:
            try:
                response = await self._send(method, path, body, stream=False)
            except _RETRIED_ERRORS as error:
                await self._pause_or_raise(error, deadline)
                continue
            try:
                return response.json()
            except ValueError:
                raise KvbatonError(f"{self.url} did not answer as a kvbaton cluster does") from None

    async def events(self, path: str, next_body: Callable[[], Mapping[str, Any] | None]) -> AsyncGenerator[Any, None]:
        """The chunks of a stream. `next_body` gives the request for each attempt, or None if nothing is left to ask."""
        deadline = _RetryDeadline(self._retry_s)
        while (body := next_body()) is not None:
            try:
                async with aclosing(await self._send("POST", path, body, stream=True)) as response:
                    splitter = EventSplitter()
                    async for data in response.aiter_bytes():
                        for event in splitter.feed(data):
                            chunk = json.loads(event)
                            if "error" in chunk:
                                raise _response_error(500, event)
                            deadline.reset()
                            yield chunk
                return
            except _RETRIED_ERRORS as error:
                await self._pause_or_raise(error, deadline)

    async def _send(self, method: str, path: str, body: Body, *, stream: bool) -> httpx.Response:
        try:
            content = json.dumps(dict(body), allow_nan=False) if isinstance(body, Mapping) else body
        except (TypeError, ValueError) as error:
            raise RequestError(f"the request cannot be written as JSON: {error}") from None
        request = self._http.build_request(method, path, content=content, headers={"content-type": "application/json"})
        response = await self._http.send(request, stream=stream)
        self._ever_reached = True
        if not response.is_success:
            async with aclosing(response):
                raise _response_error(response.status_code, await response.aread())
        return response

    async def _pause_or_raise(self, error: Exception, deadline: "_RetryDeadline") -> None:
        """Pause before the next attempt, or raise if there should be none."""
        if not isinstance(error, _CONNECT_ERRORS):
            self._ever_reached = True
        left_s = deadline.note_failure()
        if self._ever_reached and left_s > 0 and not isinstance(error, DiskFullError):
            pause_s = _BUSY_PAUSE_S if isinstance(error, KvbatonError) else _BROKEN_PAUSE_S
            jitter = random.uniform(1, 1.5)  # keeps clients that failed together from returning together
            await asyncio.sleep(min(left_s, pause_s * jitter))
            return
        if isinstance(error, KvbatonError):
            raise error
        reason = str(error) or type(error).__name__
        raise UnavailableError(f"cannot reach a cluster at {self.url} ({reason}): is `kvbaton serve` up?") from None


class _RetryDeadline:
    """The end of the time for attempts, which is counted from the first failure."""

    def __init__(self, limit_s: float) -> None:
        self._limit_s = limit_s
        self._deadline_s: float | None = None

    def note_failure(self) -> float:
        """Returns the seconds that are left."""
        if self._deadline_s is None:
            self._deadline_s = time.monotonic() + self._limit_s
        return self._deadline_s - time.monotonic()

    def reset(self) -> None:
        self._deadline_s = None


def error_from(error: Mapping[str, Any], otherwise: type[KvbatonError] = KvbatonError) -> KvbatonError:
    """The exception that an error in OpenAI's shape stands for."""
    error_type = _ERRORS_BY_NAME.get(error["code"], otherwise)
    return error_type(error["message"])


def _response_error(status: int, content: bytes) -> KvbatonError:
    general_type = RequestError if 400 <= status < 500 else KvbatonError
    error_type = _ERRORS_BY_STATUS.get(status, general_type)
    try:
        return error_from(json.loads(content)["error"], error_type)
    except (ValueError, LookupError, TypeError):  # a proxy answered, or some other server
        return error_type(f"HTTP {status}: {content[:200].decode(errors='replace')}")
