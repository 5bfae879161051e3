"""The head's end of the front ends' connections. A front end's requests last no longer than its connection."""

import asyncio
import logging
import socket
from collections.abc import Mapping
from typing import Any, assert_never

import msgspec

from ...engine.errors import KvbatonError
from ...engine.request import Failure, PackedUpdate, Request, Update
from ...transfer.io.framing import frame
from ...transfer.io.protocol import GuardedProtocol
from ..router.driver import RouterDriver
from ..router.request_state import RequestId
from ..shared_fields import FieldReceiver
from . import messages
from .records import MemoryRecords

log = logging.getLogger("kvbaton")


class HeadServer:
    """Serves any number of front ends from one router and one set of records."""

    def __init__(self, driver: RouterDriver, records: MemoryRecords) -> None:
        self.driver = driver
        self.records = records
        self.front_ends: dict[FrontEndConnection, messages.Hello] = {}
        self._is_sending_due = False

    async def run(self, listener: socket.socket, secret: bytes) -> None:
        """Runs until cancelled."""
        self.driver.on_change = self._spread_news
        self.driver.on_updates = self._send_updates_soon
        loop = asyncio.get_running_loop()
        server = await loop.create_server(lambda: FrontEndConnection(self, secret), sock=listener)
        try:
            await loop.create_future()
        finally:
            server.close()
            for connection in self.front_ends:
                connection.transport.abort()

    def news(self) -> messages.News:
        info = self.driver.info
        restarting = self.driver.is_restarting
        return messages.News(info.ready, restarting, info.max_model_len, info.batch_capacity, dict(info.adapters))

    async def answer(self, query: messages.Query) -> object:
        match query:
            case messages.GetStatus():
                own = {"refused": dict(self.records.refusals), "front_ends": self._describe_front_ends()}
                return await self.driver.status() | own
            case messages.GetLatencies():
                return await self.driver.latencies()
            case messages.Apply():  # every front end is sent the news before this one is sent the reply
                await self.driver.apply(msgspec.json.decode(query.changes))
                return None
            case messages.ReadLog():
                return await self.records.read_log(query.cursor)
            case messages.FindRequest():
                return await self.records.find_request(query.any_id)
            case messages.ListRequests():
                return await self.records.recent_requests(query.count)
            case messages.StoreResponse():
                await self.records.store_response(query.response_id, query.response)
                return None
            case messages.FindResponse():
                return await self.records.find_response(query.response_id, query.with_history)
            case messages.DeleteResponse():
                return await self.records.delete_response(query.response_id)
            case _:
                assert_never(query)

    def _describe_front_ends(self) -> list[dict[str, Any]]:
        described = [
            {"id": hello.number, "pid": hello.pid, "requests": connection.num_requests}
            for connection, hello in self.front_ends.items()
        ]
        return sorted(described, key=lambda front_end: front_end["id"])

    def _spread_news(self) -> None:
        news = self.news()
        for connection in self.front_ends:
            connection.send(news)

    def _send_updates_soon(self) -> None:
        """The updates of one turn of the loop reach a front end as one message, however many workers have reported."""
        if not self._is_sending_due:
            self._is_sending_due = True
            asyncio.get_running_loop().call_soon(self._send_updates)

    def _send_updates(self) -> None:
        self._is_sending_due = False
        for connection in self.front_ends:
            connection.send_updates()


class FrontEndConnection(GuardedProtocol):
    def __init__(self, server: HeadServer, secret: bytes) -> None:
        super().__init__(secret)
        self._server = server
        self._driver = server.driver
        self._fields = FieldReceiver()
        self._request_ids: dict[int, RequestId] = {}  # of those under way, by stream id
        self._unsent: list[tuple[int, PackedUpdate]] = []
        self._add_update = self._unsent.append  # bound once, for all the streams to share
        self._answering: set[asyncio.Task[None]] = set()  # the loop itself keeps no task alive

    @property
    def num_requests(self) -> int:
        return len(self._request_ids)

    def send(self, message: messages.FromHead) -> None:
        if not self.transport.is_closing():
            self.transport.write(frame(message))

    def message_received(self, body: bytearray) -> None:
        message: messages.FromFrontEnd = messages.decode_from_front_end(body)
        match message:
            case messages.Hello():
                self._server.front_ends[self] = message
                self.send(self._server.news())
            case messages.Call():
                self._take_call(message)
            case messages.Resume():
                self._resume(message)
            case messages.Close():
                if message.stream_id in self._request_ids:
                    self._driver.cancel([self._request_ids.pop(message.stream_id)])
            case messages.Log():
                self._server.records.log.add(message.line)
            case messages.NoteRequest():
                self._server.records.note_request(message.record)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._server.front_ends.pop(self, None)
        self._driver.cancel(list(self._request_ids.values()))

    # Calls.

    def _take_call(self, call: messages.Call) -> None:
        if isinstance(call.asks, messages.Open):  # not in a task, which a `Close` could overtake
            self._open(call.number, call.asks)
            return
        task = asyncio.create_task(self._answer(call.number, call.asks))
        self._answering.add(task)
        task.add_done_callback(self._answering.discard)

    async def _answer(self, number: int, query: messages.Query) -> None:
        try:
            self._reply(number, await self._server.answer(query))
        except Exception as error:
            self._refuse(number, error)

    def _open(self, number: int, call: messages.Open) -> None:
        try:
            self._submit(call.requests, resumed=False)
        except KvbatonError as error:
            self._refuse(number, error)
        else:
            self._reply(number, None)

    def _reply(self, number: int, result: object) -> None:
        self.send(messages.Reply(number, msgspec.Raw(msgspec.msgpack.encode(result))))

    def _refuse(self, number: int, error: Exception) -> None:
        if not isinstance(error, KvbatonError):
            log.error("the head failed to answer a front end", exc_info=error)
            error = KvbatonError(f"an internal error ({type(error).__name__}): see the cluster's log")
        self.send(messages.Refusal(number, type(error).__name__, str(error).encode(errors="replace").decode()))

    # Streams.

    def _resume(self, resume: messages.Resume) -> None:
        try:
            self._submit({resume.stream_id: resume.request}, resumed=True)
        except KvbatonError as error:
            reason = f"the router restarted, and could not go on with the request: {error}"
            self.send(messages.Updates([(resume.stream_id, Update.of_failure(Failure.ROUTER, reason))]))

    def _submit(self, requests: Mapping[int, Request], resumed: bool) -> None:
        requests = {stream_id: self._fields.unpack(request) for stream_id, request in requests.items()}
        request_ids = self._driver.submit(requests, self._add_update, resumed)
        self._request_ids.update(zip(requests, request_ids, strict=True))

    def send_updates(self) -> None:
        if not self._unsent:
            return
        self.send(messages.Updates(self._unsent))
        for stream_id, update in self._unsent:
            if type(update) is Update and update.finish:
                self._request_ids.pop(stream_id, None)
        self._unsent.clear()
