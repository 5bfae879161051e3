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
from ..engine.errors import KvbatonError, OverloadedError, RequestError, UnavailableError

Body = Mapping[str, Any] | bytes | None

_BY_NAME: dict[str, type[KvbatonError]] = {name: kind for name, kind in vars(errors).items() if isinstance(kind, type)}
_BY_STATUS = {kind.status: kind for kind in reversed(_BY_NAME.values())} | dict.fromkeys((502, 504), UnavailableError)
_TIMEOUT = httpx.Timeout(60, connect=5)  # a stream that is waiting has a heartbeat well within this


class Connection:
    def __init__(self, url: str, api_key: str | None, retry_s: float) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            address = httpx.URL(self.url)
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host or (address.port or 0) > 65535:
            raise RequestError(f"{url!r} is not a cluster's URL, such as http://127.0.0.1:8000")
        key = (os.environ.get("KVBATON_API_KEY", "") if api_key is None else api_key).strip()
        if not key.isprintable():
            raise RequestError("the API key has a line break or another control character in it")
        self._http = httpx.AsyncClient(
            base_url=address,
            headers=[(b"authorization", f"Bearer {key}".encode())] if key else [],
            timeout=_TIMEOUT,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=20),
            trust_env=address.host not in ("127.0.0.1", "localhost", "::1"),  # a proxy's loopback is not ours
        )
        self._retry_s = retry_s
        self._reached = False

    async def close(self) -> None:
        await self._http.aclose()

    async def call(self, method: str, path: str, body: Body = None) -> Any:
        """One JSON answer. The request may be sent more than once, so it must be safe to repeat."""
        patience = _Patience(self._retry_s)
        while True:
            try:
                response = await self._send(method, path, body, stream=False)
            except (httpx.TransportError, OverloadedError, UnavailableError) as error:
                await self._wait(error, patience)
                continue
            try:
                return response.json()
            except ValueError:
                raise KvbatonError(f"{self.url} did not answer as a kvbaton cluster does") from None

    async def events(self, path: str, body: Callable[[], Mapping[str, Any] | None]) -> AsyncGenerator[Any, None]:
        """The chunks of a stream. If it breaks, `body` is asked again, for a request for the rest, if any."""
        patience = _Patience(self._retry_s)
        while (request := body()) is not None:
            try:
                async with aclosing(await self._send("POST", path, request, stream=True)) as response:
                    rest = b""
                    async for data in response.aiter_bytes():  # `aiter_lines` would also split at U+2028 in the text
                        *lines, rest = (rest + data).split(b"\n")
                        for line in lines:
                            if line.startswith(b"data: {"):
                                chunk = json.loads(line[6:])
                                if "error" in chunk:
                                    raise _error(500, line[6:])
                                patience = _Patience(self._retry_s)
                                yield chunk
                return
            except (httpx.TransportError, OverloadedError, UnavailableError) as error:
                await self._wait(error, patience)

    async def _send(self, method: str, path: str, body: Body, *, stream: bool) -> httpx.Response:
        try:
            content = json.dumps(dict(body), allow_nan=False) if isinstance(body, Mapping) else body
        except (TypeError, ValueError) as error:
            raise RequestError(f"the request cannot be written as JSON: {error}") from None
        request = self._http.build_request(method, path, content=content, headers={"content-type": "application/json"})
        response = await self._http.send(request, stream=stream)
        self._reached = True
        if not response.is_success:
            async with aclosing(response):
                raise _error(response.status_code, await response.aread())
        return response

    async def _wait(self, error: Exception, patience: "_Patience") -> None:
        """Pause before the next attempt, or raise if there should be none."""
        self._reached |= not isinstance(error, (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError))
        if self._reached and await patience.pause(busy=isinstance(error, KvbatonError)):
            return
        if isinstance(error, KvbatonError):
            raise error
        reason = str(error) or type(error).__name__
        raise UnavailableError(f"cannot reach a cluster at {self.url} ({reason}): is `kvbaton serve` up?") from None


class _Patience:
    """The time that is left for attempts, counted from the first failure."""

    def __init__(self, limit_s: float) -> None:
        self._limit_s = limit_s
        self._deadline_s: float | None = None

    async def pause(self, *, busy: bool) -> bool:
        if self._deadline_s is None:
            self._deadline_s = time.monotonic() + self._limit_s
        if (left_s := self._deadline_s - time.monotonic()) <= 0:
            return False
        # A busy cluster asks for a second. The jitter keeps clients that failed together from returning together.
        await asyncio.sleep(min(left_s, (1 if busy else 0.25) * random.uniform(1, 1.5)))
        return True


def error_from(error: Mapping[str, Any], otherwise: type[KvbatonError] = KvbatonError) -> KvbatonError:
    """The exception that an error in OpenAI's shape stands for."""
    return _BY_NAME.get(error["code"], otherwise)(error["message"])


def _error(status: int, content: bytes) -> KvbatonError:
    kind: type[KvbatonError] = _BY_STATUS.get(status, RequestError if 400 <= status < 500 else KvbatonError)
    try:
        return error_from(json.loads(content)["error"], kind)
    except (ValueError, LookupError, TypeError):  # a proxy answered, or some other server
        return kind(f"HTTP {status}: {content[:200].decode(errors='replace')}")
