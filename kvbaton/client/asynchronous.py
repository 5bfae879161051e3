"""The client's operations, written once. `Client` runs these same coroutines for callers who do not await."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Self

from ..engine.errors import KvbatonError, RequestError
from .connection import Connection
from .jobs import AsyncJob, find_job, list_jobs
from .results import Piece, Result
from .tables.items import TableItems
from .tables.sources import Source, lasting
from .threads import iterate_in_thread
from .upload import Item, Upload, check_items

DEFAULT_URL = "http://127.0.0.1:8000"
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]  # text, token ids, or a conversation


class AsyncClient:
    """A kvbaton cluster, from asyncio. The key defaults to KVBATON_API_KEY.

    A request that finds the cluster overloaded or restarting is tried again for up to `retry_s` seconds.
    """

    def __init__(self, url: str = DEFAULT_URL, api_key: str | None = None, *, retry_s: float = 60) -> None:
        self._connection = Connection(url, api_key, retry_s)
        self.url = self._connection.url

    async def generate(self, prompt: Prompt, **settings: Any) -> Result:
        """One whole answer. `settings` are the HTTP API's fields, such as `max_tokens` and `temperature`."""
        async with aclosing(self.stream(prompt, **settings)) as pieces:
            return Result.join([piece async for piece in pieces])

    async def choices(self, prompt: Prompt, n: int, **settings: Any) -> list[Result]:
        """`n` answers that share the prompt's KV: samples, or with `use_beam_search` the beams, best first."""
        choices = await self._pieces_by_choice(prompt, settings | {"n": n})
        return [Result.join(pieces) for pieces in choices]

    async def stream(self, prompt: Prompt, **settings: Any) -> AsyncGenerator[Piece, None]:
        """The answer token by token. It survives a broken connection, and closing it cancels the request."""
        if settings.get("use_beam_search"):  # no token is certain before the end
            beams = await self._pieces_by_choice(prompt, settings)
            for piece in beams[0]:
                yield piece
            return
        if settings.get("n") not in (None, 1):
            raise RequestError("`n` should be 1, as this call gives one answer: `choices` gives several")
        path, body = _request(prompt, settings)
        received_ids = list(body.get("resume_token_ids") or ())
        last_chunk = None
        finished = False

        def request_for_the_rest() -> dict[str, Any] | None:
            return None if finished else body | {"resume_token_ids": received_ids}

        async with aclosing(self._connection.events(path, request_for_the_rest)) as chunks:
            async for chunk in chunks:
                if not chunk["choices"]:  # the usage, which ends the stream
                    assert last_chunk is not None
                    finished = True
                    yield Piece.parse(last_chunk | {"usage": chunk["usage"]})
                elif chunk["choices"][0]["finish_reason"]:
                    last_chunk = chunk  # held for the usage. If the stream breaks first, this token is asked for again.
                else:
                    piece = Piece.parse(chunk)
                    received_ids += piece.token_ids
                    yield piece
        if not finished:
            raise KvbatonError(f"the stream from {self.url} ended before the answer did")

    async def submit(
        self,
        items: Iterable[Item] | AsyncIterable[Item] | Source,
        *,
        template: str | None = None,
        system: str | None = None,
        idempotency_key: str | None = None,
        **settings: Any,
    ) -> AsyncJob:
        """Upload a job in pieces, and return once the cluster has all of it. An item's own settings win.

        With a `template`, such as "Summarize: {review}", `items` is a table, and each of its rows makes an item.
        """
        source = None
        if template is None:
            check_items(items)
        else:
            source = lasting(items)
            items = iterate_in_thread(await asyncio.to_thread(TableItems, source, template))
        upload = await Upload.begin(self._connection, system, idempotency_key, settings)
        try:
            async for item in _each(items):
                upload.add(item)
                if upload.has_full_piece:
                    await upload.send()
            return await upload.finish(source)
        except BaseException:
            await upload.abandon()
            raise

    async def job(self, job_id: str) -> AsyncJob:
        """A job that any process submitted."""
        return await find_job(self._connection, job_id)

    async def jobs(self) -> list[AsyncJob]:
        """Every job that has not been deleted, oldest first."""
        return await list_jobs(self._connection)

    async def status(self) -> dict[str, Any]:
        """The workers, with their roles, queues and blocks."""
        return dict(await self._connection.call("GET", "/status"))

    async def set_ratio(self, ratio: str) -> dict[str, Any]:
        """Change the split, such as "3:1" or "colocated", with no restart. Returns the new status."""
        return dict(await self._connection.call("POST", "/ratio", {"ratio": ratio}))

    async def apply(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Change config keys on the running cluster: all of them, or none. Returns the new status."""
        return dict(await self._connection.call("POST", "/apply", changes))

    async def close(self) -> None:
        await self._connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _pieces_by_choice(self, prompt: Prompt, settings: Mapping[str, Any]) -> list[list[Piece]]:
        """Every piece of every choice. They are streamed for the heartbeat, and a broken stream starts again."""
        path, body = _request(prompt, settings)
        chunks_by_choice: dict[int, list[dict[str, Any]]] = {}
        usage = None

        def start_again() -> dict[str, Any] | None:
            if usage is not None:
                return None
            chunks_by_choice.clear()
            return body

        async with aclosing(self._connection.events(path, start_again)) as chunks:
            async for chunk in chunks:
                if chunk["choices"]:
                    chunks_by_choice.setdefault(chunk["choices"][0]["index"], []).append(chunk)
                else:
                    usage = chunk["usage"]
        if usage is None:
            raise KvbatonError(f"the stream from {self.url} ended before the answer did")
        return [
            [Piece.parse(chunk | {"usage": usage}) for chunk in chunks_by_choice[index]]
            for index in sorted(chunks_by_choice)
        ]


async def _each(items: Iterable[Item] | AsyncIterable[Item]) -> AsyncGenerator[Item, None]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item


def _request(prompt: Prompt, settings: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The path and the body of a streamed request."""
    body = {"max_tokens": None, **settings}
    if isinstance(prompt, str) or _is_list_of(prompt, int):
        path = "/v1/completions"
        body["prompt"] = prompt
    elif _is_list_of(prompt, Mapping):
        path = "/v1/chat/completions"
        body["messages"] = prompt
    else:
        raise RequestError("a prompt is one text, one list of token ids, or one list of messages")
    if body.get("seed") is None:
        body["seed"] = secrets.randbits(63)  # fixed here, so that a resumed request samples what the first would have
    return path, body | {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}


def _is_list_of(prompt: object, item_type: type) -> bool:
    return isinstance(prompt, Sequence) and all(isinstance(item, item_type) for item in prompt)
