"""A front end's end of its connection to the head: the cluster's `Service` and `Records`, whichever head is there.

The client outlives heads. While there is none, calls and streams wait. The next head is asked again for whatever was
unanswered, and each stream is replayed from the tokens that it has had, which its reader never notices.
"""

import asyncio
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, cast

import msgspec

from ...engine import errors
from ...engine.config import Config
from ...engine.errors import UnavailableError
from ...engine.request import Failure, PackedUpdate, Request, Update
from ...transfer.io.connection import Address
from ...transfer.io.framing import Frames, frame
from ..service import ClusterInfo, LatencyHistograms, LogExcerpt, LogLine, RequestRecord, StoredResponse, UpdateStream
from ..shared_fields import FieldSender
from ..updates import UpdateQueue
from . import messages
from .logs import LineHandler

_REDIAL_S = 0.05
_MAX_WAIT_S = 900  # for a router that takes requests: as long as a router waits for a worker
# What has been through this many heads with no progress may be what kills them.
_MAX_LOST_HEADS = 3
_KEPT_RESTARTING = "the router restarted again and again before it could answer"


class _HeadLostError(Exception):
    """The connection closed before a call was answered."""


class _Stream(UpdateQueue):
    """A request's updates, and what it takes to go on with it under another head."""

    __slots__ = ("_cached_tokens", "_request", "_resumed_at", "accepted", "token_ids")

    def __init__(self, request: Request, close: Callable[[], None]) -> None:
        super().__init__(close)
        self.accepted = False  # by any head
        self.token_ids: list[int] = []  # from all of them
        self._request = request
        self._cached_tokens: int | None = None
        self._resumed_at: list[int] = []  # how many tokens it had at each resumption

    def with_first_cache_hit(self, update: Update) -> Update:
        """Only the router that ran the prompt knows how much of it was cached."""
        if update.trace is None:
            return update
        if self._cached_tokens is None:
            self._cached_tokens = update.trace.cached_tokens
        trace = msgspec.structs.replace(update.trace, cached_tokens=self._cached_tokens)
        return msgspec.structs.replace(update, trace=trace)

    def remainder(self) -> Request | None:
        """The request for the next head, or None if too many have died with no new token between them."""
        self._resumed_at.append(len(self.token_ids))
        if self._resumed_at.count(len(self.token_ids)) >= _MAX_LOST_HEADS:
            return None
        if not self.token_ids:
            return self._request
        # A choice that has tokens of its own is no longer a fork of the others.
        return msgspec.structs.replace(self._request, output=(*self._request.output, *self.token_ids), forks=False)


class _Connection(asyncio.Protocol):
    def __init__(self, receive: Callable[[messages.FromHead], None]) -> None:
        self.closed = asyncio.Event()
        self._receive = receive
        self._frames = Frames()

    def data_received(self, data: bytes) -> None:
        for body in self._frames.feed(data):
            self._receive(messages.decode_from_head(body))

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


class HeadClient:
    def __init__(self, config: Config, number: int) -> None:
        self.info = ClusterInfo(config, ready=False, max_model_len=None, batch_capacity=0)
        self.connected = asyncio.Event()  # a head has answered, and is still there
        self._routing = asyncio.Event()  # and its router has the workers back
        self._hello = messages.Hello(number, os.getpid())
        self._transport: asyncio.Transport | None = None
        self._fields = FieldSender()  # for that connection
        self._numbers = count()  # of calls and of streams
        self._calls: dict[int, asyncio.Future[msgspec.Raw]] = {}
        self._streams: dict[int, _Stream] = {}
        self._giving_up: asyncio.TimerHandle | None = None  # while streams wait for a router

    async def run(self, head: Address) -> None:
        """Keep a connection to each head in turn, until cancelled."""
        loop = asyncio.get_running_loop()
        while True:
            try:
                transport, connection = await loop.create_connection(
                    lambda: _Connection(self._receive), head.host, head.port
                )
            except OSError:
                await asyncio.sleep(_REDIAL_S)
                continue
            try:
                self._transport = transport
                self._fields = FieldSender()
                transport.write(frame(head.secret) + frame(self._hello))
                await connection.closed.wait()
            finally:
                transport.abort()
                self._lose_head()
            await asyncio.sleep(_REDIAL_S)

    def log_handler(self) -> logging.Handler:
        """A handler that adds lines to the head's log, from any thread. Those of a time with no head are lost."""
        loop = asyncio.get_running_loop()

        def forward(line: LogLine) -> None:
            loop.call_soon_threadsafe(self._send, messages.Log(line))

        return LineHandler(forward)

    # The `Service`.

    async def open(self, requests: Sequence[Request]) -> list[UpdateStream]:
        by_id = {next(self._numbers): request for request in requests}
        streams = {stream_id: _Stream(request, partial(self._close, stream_id)) for stream_id, request in by_id.items()}
        self._streams |= streams
        try:
            await self._call(messages.Open(by_id), None)
        except BaseException:
            for stream in streams.values():
                stream.close()
            raise
        for stream in streams.values():
            stream.accepted = True
        return list(streams.values())

    async def status(self) -> dict[str, Any]:
        return cast(dict[str, Any], await self._call(messages.GetStatus(), dict[str, Any]))

    async def latencies(self) -> LatencyHistograms:
        return cast(LatencyHistograms, await self._call(messages.GetLatencies(), LatencyHistograms))

    async def apply(self, changes: Mapping[str, Any]) -> None:
        await self._call(messages.Apply(msgspec.json.encode(changes)), None)

    # The `Records`.

    async def read_log(self, cursor: str) -> LogExcerpt:
        return cast(LogExcerpt, await self._call(messages.ReadLog(cursor), LogExcerpt))

    def note_request(self, record: RequestRecord) -> None:
        self._send(messages.NoteRequest(record))

    async def find_request(self, any_id: str) -> RequestRecord | None:
        return cast(RequestRecord | None, await self._call(messages.FindRequest(any_id), RequestRecord | None))

    async def recent_requests(self, count: int) -> list[RequestRecord]:
        return cast(list[RequestRecord], await self._call(messages.ListRequests(count), list[RequestRecord]))

    async def store_response(self, response_id: str, response: StoredResponse) -> None:
        await self._call(messages.StoreResponse(response_id, response), None)

    async def find_response(self, response_id: str, with_history: bool) -> StoredResponse | None:
        query = messages.FindResponse(response_id, with_history)
        return cast(StoredResponse | None, await self._call(query, StoredResponse | None))

    async def delete_response(self, response_id: str) -> bool:
        return cast(bool, await self._call(messages.DeleteResponse(response_id), bool))

    # To the head.

    async def _call(self, asks: messages.Open | messages.Query, result_type: Any) -> Any:
        """Every call is safe to repeat, as a new head knows nothing of what the last one was asked."""
        can_answer = self._routing if isinstance(asks, messages.Open) else self.connected
        for _ in range(_MAX_LOST_HEADS):
            await _wait_for(can_answer)
            number = next(self._numbers)
            self._calls[number] = reply = asyncio.get_running_loop().create_future()
            try:
                self._send(messages.Call(number, self._packed(asks)))
                return msgspec.msgpack.decode(await reply, type=result_type)
            except _HeadLostError:
                continue
            finally:
                del self._calls[number]
        raise UnavailableError(_KEPT_RESTARTING)

    def _packed(self, asks: messages.Open | messages.Query) -> messages.Open | messages.Query:
        if not isinstance(asks, messages.Open):
            return asks
        return messages.Open({stream_id: self._fields.pack(request) for stream_id, request in asks.requests.items()})

    def _close(self, stream_id: int) -> None:
        if self._streams.pop(stream_id, None) is not None:
            self._send(messages.Close(stream_id))

    def _send(self, message: messages.FromFrontEnd) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.write(frame(message))

    # From the head.

    def _receive(self, message: messages.FromHead) -> None:
        match message:
            case messages.Updates():
                self._deliver(message.updates)
            case messages.News():
                self._hear(message)
            case messages.Reply() | messages.Refusal():
                self._settle(message)

    def _deliver(self, updates: list[tuple[int, PackedUpdate]]) -> None:
        for stream_id, update in updates:
            stream = self._streams.get(stream_id)
            if stream is None:  # it has just been closed
                continue
            if isinstance(update, int):
                stream.token_ids.append(update)
                stream.put(Update(update))
                continue
            if update.finish:
                del self._streams[stream_id]
            elif update.token_id is not None:
                stream.token_ids.append(update.token_id)
            stream.put(stream.with_first_cache_hit(update))

    def _settle(self, answer: messages.Reply | messages.Refusal) -> None:
        reply = self._calls.get(answer.number)
        if reply is None or reply.done():  # its caller has left
            return
        if isinstance(answer, messages.Reply):
            reply.set_result(answer.result)
        else:
            reply.set_exception(getattr(errors, answer.error_name, errors.KvbatonError)(answer.message))

    def _hear(self, news: messages.News) -> None:
        self.connected.set()
        # A restarted router knows no limit until a worker is back. Requests are read by the old one, and then wait.
        max_model_len = news.max_model_len or self.info.max_model_len
        self.info = ClusterInfo(self.info.config, news.ready, max_model_len, news.batch_capacity, news.adapters)
        if not news.restarting and not self._routing.is_set():
            self._routing.set()
            self._resume_streams()

    # From one head to the next.

    def _lose_head(self) -> None:
        self._transport = None
        self.connected.clear()
        self._routing.clear()
        self.info = replace(self.info, ready=False)
        for reply in self._calls.values():
            if not reply.done():
                reply.set_exception(_HeadLostError())
        if self._giving_up is None:
            self._giving_up = asyncio.get_running_loop().call_later(_MAX_WAIT_S, self._give_up_streams)

    def _resume_streams(self) -> None:
        if self._giving_up is not None:
            self._giving_up.cancel()
            self._giving_up = None
        for stream_id, stream in self._accepted_streams():
            request = stream.remainder()
            if request is None:
                self._fail(stream_id, _KEPT_RESTARTING)
            else:
                self._send(messages.Resume(stream_id, self._fields.pack(request)))

    def _give_up_streams(self) -> None:
        for stream_id, _ in self._accepted_streams():
            self._fail(stream_id, _waited_in_vain())

    def _accepted_streams(self) -> list[tuple[int, _Stream]]:
        """The others are still part of a call, which looks after them."""
        return [(stream_id, stream) for stream_id, stream in self._streams.items() if stream.accepted]

    def _fail(self, stream_id: int, error: str) -> None:
        self._streams.pop(stream_id).put(Update.of_failure(Failure.ROUTER, error))


async def _wait_for(event: asyncio.Event) -> None:
    while not event.is_set():  # it may have been cleared again by the time that its waiters run
        try:
            await asyncio.wait_for(event.wait(), _MAX_WAIT_S)
        except TimeoutError:
            raise UnavailableError(_waited_in_vain()) from None


def _waited_in_vain() -> str:
    return f"the router has not come back in {_MAX_WAIT_S:g} s"
