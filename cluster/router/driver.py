"""Runs the router on the head's event loop: the driver has the clock, the workers' connections and the users' streams.

Every way in ends with `_flush`, which lets the router dispatch and then carries out what it decided. None of them
suspends before that, so a caller's cancellation never finds one half done.
"""

import asyncio
import logging
import math
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace

from ...engine.config import Config, PoolSizes, gives_key
from ...engine.errors import ConfigError, StartError, UnavailableError
from ...engine.model.adapters.adapter import Adapter
from ...engine.request import PackedUpdate, Request, unpack
from ...engine.step import WorkerId
from ...transfer.io.framing import frame
from ..messages import Hello, Prefill, Receive, Report
from ..service import ClusterInfo, LatencyHistograms
from ..shared_fields import FieldSender
from ..updates import UpdateQueue
from .connection import WorkerConnection
from .events import Event, EventKind, EventLog
from .health import TICK_S
from .limits import check_waiting
from .request_state import RequestId
from .router import Router
from .status import Stage, describe, ratio_asked
from .streams import Reader, Streams

log = logging.getLogger("kvbaton")

# A beam search has no stream between its steps, so a drain ends only once no token has come for this long.
_DRAIN_QUIET_MS = 50
_ADAPTERS_POLL_S = 0.02
_REJOIN_MS = 1000  # for the other workers, once one has found a restarted router

# Takes the config's `adapters`. It is slow, and raises StartError.
OpenAdapters = Callable[[Mapping[str, str]], Mapping[str, Adapter]]


@dataclass(frozen=True)
class ClusterView:
    """What the supervisor needs in order to keep the right workers alive, and to restart the head."""

    config: Config
    wanted: PoolSizes
    joined: frozenset[WorkerId]
    removed: frozenset[WorkerId]
    adapters: Mapping[str, Adapter] = field(default_factory=dict)  # those that are served, by name
    starting: bool = False  # it takes no requests yet
    adapter_failure: str | None = None  # why some worker lacks a served adapter


def _now_ms() -> float:
    return time.monotonic() * 1000


class RouterDriver:
    """The router's side of the front ends, the supervisor and the workers. In its own process, it is a `Service`."""

    def __init__(
        self,
        config: Config,
        max_positions: int,
        epoch: int,
        wanted: PoolSizes | None = None,
        adapters: Mapping[str, Adapter] | None = None,
        open_adapters: OpenAdapters | None = None,
    ) -> None:
        """`wanted` is how many workers the last router wanted, if the config leaves that open.

        `adapters` are the config's, opened. `open_adapters` is needed in order to apply others.
        """
        self._router = Router(config, max_positions, epoch, adapters, wanted)
        self._adapters = self._router.adapters
        self._open_adapters = open_adapters
        self._changing_adapters = asyncio.Lock()
        self._balancer = self._router.balancer
        self._num_awaited_workers = self._balancer.num_workers
        self._first_join_ms = math.inf
        self._is_new_cluster = epoch == 0
        self._starting = True
        self._stopping = False
        self._streams = Streams()
        self._events = EventLog()
        self._connections: dict[WorkerId, asyncio.Transport] = {}
        self._fields: dict[WorkerId, FieldSender] = {}  # for each of those
        self._view_changed = asyncio.Event()
        self.on_change: Callable[[], None] = lambda: None  # called whenever `info` may have changed
        self.on_updates: Callable[[], None] = lambda: None  # called once readers have been given some
        if epoch:
            self.note(Event(EventKind.ROUTER_RESTARTED, "the router has restarted, and counts from zero"))

    # The `Service`.

    @property
    def info(self) -> ClusterInfo:
        try:
            max_model_len = self._router.max_model_len
        except UnavailableError:
            max_model_len = None
        batch_capacity = sum(worker.info.max_batch for worker in self._router.workers.values())
        return ClusterInfo(self._router.config, self.ready, max_model_len, batch_capacity, self._adapters.digests)

    @property
    def ready(self) -> bool:
        return bool(self._router.workers) and not self._starting and not self._stopping

    async def open(self, requests: Sequence[Request]) -> list[UpdateQueue]:
        def close(index: int) -> None:
            self.cancel([request_ids[index]])

        def read(addressed: tuple[int, PackedUpdate]) -> None:
            index, update = addressed
            queues[index].put(unpack(update))

        queues = [UpdateQueue(partial(close, index)) for index in range(len(requests))]
        request_ids = self.submit(dict(enumerate(requests)), read)
        return queues

    async def status(self) -> dict[str, Any]:
        stage: Stage = "draining" if self._stopping else "starting" if self._starting else "started"
        return describe(self._router, self._streams.latencies, self._events, stage, _now_ms())

    async def latencies(self) -> LatencyHistograms:
        return self._streams.latencies.histograms()

    async def apply(self, changes: Mapping[str, Any]) -> None:
        config = self._router.config.changed(changes)
        if not gives_key(changes, "adapters"):
            self._reconfigure(config)
            return
        async with self._changing_adapters:
            if config.adapters or self._adapters.served:
                await self._serve_adapters(config.adapters)
            self._reconfigure(self._router.config.changed(changes))  # other keys may have changed in the meantime

    async def _serve_adapters(self, sources: Mapping[str, str]) -> None:
        """Even an unchanged source is opened again, as it may have new content."""
        assert self._open_adapters is not None
        try:
            adapters = await asyncio.to_thread(self._open_adapters, sources)
        except StartError as error:
            raise ConfigError(str(error)) from None
        self._adapters.propose(adapters)
        try:
            self._flush()
            await self._wait_until_held(adapters)
        except BaseException:
            self._adapters.withdraw()
            self._flush()
            raise
        self._adapters.accept()
        self.note(Event(EventKind.CHANGE, f"now adapters: {', '.join(adapters) or 'none'}"))

    async def _wait_until_held(self, adapters: Mapping[str, Adapter]) -> None:
        while True:
            obstacle = self._adapters.obstacle(adapters)
            if obstacle is not None:
                raise ConfigError(obstacle)
            if self._adapters.are_held(adapters):
                return
            await asyncio.sleep(_ADAPTERS_POLL_S)

    def _reconfigure(self, config: Config) -> None:
        self._router.reconfigure(config)
        settings = f"workers {self._balancer.num_workers}, ratio {ratio_asked(self._router)}, {config.slo}"
        self.note(Event(EventKind.CHANGE, f"now {settings}"))
        self._note_change()
        self._flush()

    # For the front ends' connections.

    @property
    def is_restarting(self) -> bool:
        return self._starting and not self._is_new_cluster

    def submit(self, streams: Mapping[int, Request], read: Reader, resumed: bool = False) -> list[RequestId]:
        """Like `open`, for requests under the reader's own ids. `resumed` ones were let in by a predecessor."""
        requests = list(streams.values())
        # What is under way may finish during a drain, and a beam search is under way between its steps.
        if self._stopping and not (resumed or all(request.is_beam_step for request in requests)):
            raise UnavailableError("the cluster is stopping")
        if self._starting:
            raise UnavailableError("the cluster is starting")
        if not resumed:
            check_waiting(requests, self._streams.latencies.num_waiting_streams, self._router.config.limits)
        now_ms = _now_ms()
        states = self._router.submit(requests, now_ms, resumed)
        for stream_id, state in zip(streams, states, strict=True):
            self._streams.add(stream_id, read, state, resumed, now_ms)
        self._flush()
        return [state.id for state in states]

    def cancel(self, request_ids: Sequence[RequestId]) -> None:
        """Those that have ended are passed over."""
        for request_id in request_ids:
            if self._streams.cancel(request_id, self._router.config.slo, _now_ms()):
                self._router.cancel(request_id)
        self._flush()

    # For the head and the supervisor.

    async def run(self, listener: socket.socket, secret: bytes) -> None:
        """Take in workers and watch them, until cancelled."""
        server = await asyncio.get_running_loop().create_server(lambda: WorkerConnection(self, secret), sock=listener)
        try:
            while True:
                await asyncio.sleep(TICK_S)
                self._router.tick(_now_ms())
                self._streams.tick(self._router.config.slo, _now_ms())
                self._flush()
        finally:
            server.close()
            for transport in self._connections.values():
                transport.abort()

    def note(self, event: Event) -> None:
        """Add it to the status and to the log."""
        self._events.add(event, time.time())
        cost = " ".join(f"{name}={count}" for name, count in event.cost._asdict().items()) if event.cost else None
        level = logging.INFO if event.kind.is_routine else logging.WARNING
        log.log(level, f"{event.message} ({cost})" if cost else event.message)

    async def view(self, retired: frozenset[WorkerId], timeout_s: float) -> ClusterView:
        """Hear which workers have been stopped. Return the view as soon as it has changed, or after the timeout."""
        self._router.retire(retired, _now_ms())
        self._flush()
        timer = asyncio.get_running_loop().call_later(timeout_s, self._view_changed.set)
        await self._view_changed.wait()
        timer.cancel()
        self._view_changed.clear()
        return ClusterView(
            config=self._router.config,
            wanted=self._balancer.wanted,
            joined=frozenset(self._router.workers),
            removed=frozenset(self._router.removed),
            adapters=self._adapters.served,
            starting=self._starting,
            adapter_failure=self._adapters.obstacle(self._adapters.served),
        )

    async def drain(self) -> None:
        """Refuse new requests, and give interactive ones until `timeouts.drain_s` to finish. Jobs resume later."""
        self._stopping = True
        self.note(Event(EventKind.DRAIN, "draining: new requests are refused"))
        self._note_change()
        deadline_s = time.monotonic() + self._router.config.timeouts.drain_s
        while time.monotonic() < deadline_s:
            await asyncio.sleep(_DRAIN_QUIET_MS / 1000)
            if self._streams.has_only_job_items and _now_ms() > self._streams.last_interactive_ms + _DRAIN_QUIET_MS:
                return

    # For the workers' connections.

    def join(self, hello: Hello, transport: asyncio.Transport) -> bool:
        """Return whether the router has accepted the worker."""
        if hello.worker_id in self._connections:  # the worker gave up a connection that still looks open from here
            self.lose(hello.worker_id)
        joined = self._router.join(hello)
        if joined:
            message = f"worker {hello.worker_id} joined: {hello.info.backend}, {hello.info.num_blocks} KV blocks"
            self.note(Event(EventKind.WORKER_JOINED, message, hello.worker_id))
            self._connections[hello.worker_id] = transport
            self._fields[hello.worker_id] = FieldSender()
            self._first_join_ms = min(self._first_join_ms, _now_ms())
            self._end_start_if_ready()
        self._note_change()
        self._flush()
        return joined

    def receive(self, worker_id: WorkerId, report: Report) -> None:
        self._router.receive(worker_id, report, _now_ms())
        if self._starting:
            self._end_start_if_ready()
        self._flush()

    def lose(self, worker_id: WorkerId) -> None:
        self._router.lose(worker_id, "its connection closed", _now_ms())
        self._flush()

    def _end_start_if_ready(self) -> None:
        """The start ends once all the workers have joined, are connected and hold the adapters.

        A restarted router waits for that only briefly: just so that the first worker back does not get every stream.
        """
        have_joined = len(self._router.workers) >= min(self._num_awaited_workers, self._balancer.num_workers)
        are_prepared = self._adapters.are_held(self._adapters.served) and not self._router.is_connecting
        has_waited_enough = not self._is_new_cluster and _now_ms() > self._first_join_ms + _REJOIN_MS
        if (have_joined and are_prepared) or has_waited_enough:
            self._starting = False
            self._note_change()

    def _note_change(self) -> None:
        self._view_changed.set()
        self.on_change()

    # Carrying out the router's decisions.

    def _flush(self) -> None:
        now_ms = _now_ms()
        self._router.dispatch(now_ms)
        self._send_commands()
        if updates := self._router.take_packed_updates():
            self._streams.deliver(updates, self._router.config.slo, now_ms)
            self.on_updates()
        self._disconnect_removed_workers()
        while self._router.events:
            self.note(self._router.events.pop(0))
        while self._balancer.notes:
            self.note(Event(EventKind.CHANGE, self._balancer.notes.pop(0)))

    def _send_commands(self) -> None:
        for worker_id, commands in self._router.take_commands().items():
            transport = self._connections[worker_id]
            if transport.is_closing():
                continue
            for index, command in enumerate(commands):
                if isinstance(command, Prefill | Receive):
                    commands[index] = replace(command, request=self._fields[worker_id].pack(command.request))
            transport.write(frame(commands))

    def _disconnect_removed_workers(self) -> None:
        if len(self._connections) > len(self._router.workers):
            for worker_id in self._connections.keys() - self._router.workers.keys():
                self._connections.pop(worker_id).abort()
                del self._fields[worker_id]
            self._note_change()
