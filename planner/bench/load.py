"""Sends a workload to an OpenAI-compatible server and notes when each token arrives.

Every request gets a `RequestTiming`, even one that fails. The generator often shares cores with the server, so a stream
is one bare connection on one event loop, parsed in C.
"""

import asyncio
import json
import secrets
import ssl
import time
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import httptools
import httpx
import msgspec
import uvloop

from ...engine.errors import RequestError, UnavailableError
from ...engine.sse import EventSplitter
from ..workloads.workload import Arrival, Workload
from .timings import RequestTiming

SILENCE_S = 300.0  # a request fails after this long without a token
_MAX_ERROR_LENGTH = 300
_WORDS = "the of and to in is that for it as was with be by on not he this are or his from at which but have an had"


@dataclass(frozen=True)
class Target:
    """A server, and the form of request that it takes."""

    url: httpx.URL  # of its completions
    key: str
    model: str
    chat: bool = False  # every prompt is sent as a user's message
    takes_ids: bool = True
    takes_ignore_eos: bool = True
    takes_cache_salt: bool = True

    @classmethod
    def find(
        cls, url: str, key: str = "", model: str | None = None, chat: bool = False, for_real_prompts: bool = False
    ) -> Self:
        """Find the most exact form of request that the server takes, which also warms it up."""
        base_url = _base_url(url)
        key = key.strip()
        if not key.isprintable():
            raise RequestError("the API key has a line break or another control character in it")
        exact = cls(base_url.join("completions"), key, model or _first_model(base_url, key), chat)
        if for_real_prompts:
            probe = Arrival(0, 0, 0, body={"prompt": "Hello", "max_tokens": 4})
            forms = [exact, replace(exact, takes_cache_salt=False)]
        else:
            probe = Arrival(at_s=0, num_prompt_tokens=16, num_output_tokens=4)
            with_words = replace(exact, takes_ids=False)
            forms = [exact, with_words, replace(with_words, takes_ignore_eos=False)]
        for target in forms:
            [timing] = target.run(Workload((probe,)))
            if timing.error is None:
                return target
        raise UnavailableError(f"{exact._url_for(chat)} failed a first small request: {timing.error}")

    @property
    def notes(self) -> tuple[str, ...]:
        if not self.takes_cache_salt:
            return ("the server refused `cache_salt`, so a run may find the prompts of an earlier one in its cache",)
        if self.takes_ids or self.chat:
            return ()
        return ("the server refused token ids, so prompts are words, one for each token",)

    def run(self, workload: Workload) -> list[RequestTiming]:
        """One timing for each arrival. No run shares a prefix with another."""
        return uvloop.run(self._run(workload, seed=secrets.randbits(64)))

    async def _run(self, workload: Workload, seed: int) -> list[RequestTiming]:
        tls = ssl.create_default_context() if self.url.scheme == "https" else None
        slots = asyncio.Semaphore(workload.concurrency or len(workload.arrivals))
        tasks = []
        workload.prompt(0, seed)  # the first call loads numpy's generator, which would make its request late
        origin_s = time.perf_counter()
        for index, arrival in enumerate(workload.arrivals):
            request = self._http_request(self._fields(workload, index, seed))
            await asyncio.sleep(max(0, origin_s + arrival.at_s - time.perf_counter()))
            await slots.acquire()
            task = asyncio.create_task(self._send(request, tls, origin_s))
            task.add_done_callback(lambda _: slots.release())
            tasks.append(task)
        return await asyncio.gather(*tasks)

    async def _send(self, request: bytes, tls: ssl.SSLContext | None, origin_s: float) -> RequestTiming:
        stream = _Stream()
        port = self.url.port or (443 if tls else 80)
        loop = asyncio.get_running_loop()
        sent_s = time.perf_counter()
        try:
            transport, _ = await loop.create_connection(lambda: stream, self.url.host, port, ssl=tls)
        except OSError as error:
            stream.fail(f"cannot connect: {error.strerror or error}")
        else:
            transport.write(request)
            await stream.wait(sent_s)
            transport.abort()
        waits_ms = [1000 * (later - earlier) for earlier, later in pairwise([sent_s, *stream.token_times_s])]
        return RequestTiming(
            sent_s=sent_s - origin_s,
            ended_s=time.perf_counter() - origin_s,
            waits_ms=waits_ms,
            num_tokens=stream.num_tokens or len(waits_ms),
            error=stream.ended.result(),
        )

    def _fields(self, workload: Workload, index: int, seed: int) -> dict[str, Any]:
        arrival = workload.arrivals[index]
        fields: dict[str, Any] = {"model": self.model, "temperature": 0}
        if arrival.body is not None:
            fields |= arrival.body
            if self.takes_cache_salt:
                fields["cache_salt"] = f"{seed}{fields.get('cache_salt', '')}"
        else:
            prompt = workload.prompt(index, seed)
            fields["prompt"] = prompt if self.takes_ids and not self.chat else _as_words(prompt)
            fields["max_tokens"] = arrival.num_output_tokens
            if self.takes_ignore_eos:
                fields["ignore_eos"] = True
        if self.chat and "prompt" in fields:
            fields["messages"] = [{"role": "user", "content": fields.pop("prompt")}]
        return fields | {"stream": True, "stream_options": {"include_usage": True}}

    def _url_for(self, is_chat: bool) -> httpx.URL:
        return self.url.join("chat/completions") if is_chat else self.url

    def _http_request(self, fields: dict[str, Any]) -> bytes:
        body = msgspec.json.encode(fields)
        head = [
            f"POST {self._url_for('messages' in fields).raw_path.decode()} HTTP/1.1",
            f"Host: {self.url.netloc.decode()}",
            "Content-Type: application/json",
            f"Content-Length: {len(body)}",
            "Connection: close",
        ]
        if self.key:
            head.append(f"Authorization: Bearer {self.key}")
        return "\r\n".join(head).encode() + b"\r\n\r\n" + body


class _Choice(msgspec.Struct):
    finish_reason: str | None = None
    delta: dict[str, Any] | None = None

    @property
    def has_token(self) -> bool:
        """A chat's stream may begin with a chunk that only names the role, and end with one that only says why."""
        return self.delta is None or any(value for name, value in self.delta.items() if name != "role")


class _Usage(msgspec.Struct):
    completion_tokens: int | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Stream(asyncio.Protocol):
    """One response. It succeeds only if it gives a reason for finishing, as a cut stream can look complete.

    asyncio calls `data_received` and `connection_lost`, and the HTTP parser calls the `on_` methods.
    """

    def __init__(self) -> None:
        self.token_times_s: list[float] = []
        self.num_tokens: int | None = None  # as the server counted them
        self.ended: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()  # with any error
        self._parser = httptools.HttpResponseParser(self)
        self._events = EventSplitter()
        self._error_body = b""
        self._has_finish_reason = False

    async def wait(self, sent_s: float) -> None:
        """Return once the stream has ended, and fail it if it goes without a token for `SILENCE_S`."""
        while not self.ended.done():
            last_heard_s = self.token_times_s[-1] if self.token_times_s else sent_s
            left_s = last_heard_s + SILENCE_S - time.perf_counter()
            if left_s > 0:
                await asyncio.wait([self.ended], timeout=left_s)
            else:
                self.fail(f"no token for {SILENCE_S:g} s")

    def fail(self, error: str) -> None:
        """The first ending counts. The error will be printed, so a server's control characters are dropped."""
        if not self.ended.done():
            self.ended.set_result("".join(filter(str.isprintable, error[:_MAX_ERROR_LENGTH])))

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            self.fail(f"the answer cannot be read: {error.__context__ or error}")

    def connection_lost(self, exc: Exception | None) -> None:
        self.on_message_complete()

    def on_body(self, body: bytes) -> None:
        if self._parser.get_status_code() != 200:
            self._error_body += body
            return
        for event in self._events.feed(body):
            chunk = msgspec.json.decode(event, type=_Chunk)
            if chunk.error:
                self.fail(f"the stream failed: {chunk.error}")
            if chunk.choices and not self._has_finish_reason:
                self._note(chunk.choices[0])
            if chunk.usage:
                self.num_tokens = chunk.usage.completion_tokens

    def _note(self, choice: _Choice) -> None:
        self._has_finish_reason = bool(choice.finish_reason)
        is_empty_answer = self._has_finish_reason and not self.token_times_s
        if choice.has_token or is_empty_answer:
            self.token_times_s.append(time.perf_counter())

    def on_message_complete(self) -> None:
        status = self._parser.get_status_code()  # 0 if the server sent none
        if status not in (0, 200):
            self.fail(f"HTTP {status}: {self._error_body.decode(errors='replace')}")
        elif not self._has_finish_reason:
            self.fail("the stream ended before the answer did")
        elif not self.ended.done():
            self.ended.set_result(None)


def _as_words(prompt: list[int]) -> str:
    words = _WORDS.split()
    return " ".join(words[token % len(words)] for token in prompt)


def _base_url(url: str) -> httpx.URL:
    """The URL under which the server has `models` and `completions`."""
    try:
        base_url = httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL:
        base_url = httpx.URL()
    if base_url.scheme not in ("http", "https") or not base_url.host or (base_url.port or 0) > 65535:
        raise RequestError(f"{url!r} is not a server's URL, such as http://127.0.0.1:8000")
    path = base_url.path.rstrip("/")
    if "/v1" not in path:
        path += "/v1"
    return base_url.copy_with(path=f"{path}/")


def _first_model(base_url: httpx.URL, key: str) -> str:
    url = base_url.join("models")
    headers = {b"authorization": f"Bearer {key}".encode()} if key else {}
    try:
        response = httpx.get(url, headers=headers, trust_env=False, verify=ssl.create_default_context())
        if response.status_code in (401, 403):
            raise RequestError(f"{url} answered {response.status_code}: put its key in KVBATON_API_KEY")
        return str(response.json()["data"][0]["id"])
    except httpx.HTTPError as error:
        raise UnavailableError(f"cannot reach {url}: {error}") from None
    except (LookupError, TypeError, UnicodeError, json.JSONDecodeError):
        raise RequestError(f"{url} lists no model: check the URL, or name the model with --model") from None
