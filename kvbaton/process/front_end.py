"""A front end: one Ray actor whose event loop serves HTTP, and turns text into token ids and back.

It keeps nothing but its own connections. The first also runs the jobs, which are on disk, and the others pass it the
calls about them.

Libraries read their environment on import, so nothing heavy is imported until `open` has set the user's.
"""

import asyncio
import logging
import os
import socket
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..cluster.head.client import HeadClient
from ..cluster.launch.front_ends import HANDOVER_S, FrontEndSpec
from ..cluster.launch.head_handle import HEAD_SILENCE_S
from ..cluster.launch.heap import gc_frozen
from ..cluster.launch.ports import BACKLOG, LOOPBACK, port_of
from ..engine.errors import StartError
from ..engine.model.spec import Checkpoint
from ..transfer.io.connection import Address
from ..transfer.io.descriptors import fetch_files
from ..transfer.io.waiting import Deadline
from .settle import settle_in

if TYPE_CHECKING:
    import uvicorn

    from ..server.tracing import Tracer

_JOB_OWNER = 0
_LAST_WRITES_S = 2
_SWITCH_S = 0.0005  # the loop gives up the interpreter's lock at each system call, and waits this long for a parser


class FrontEnd:
    # From `open`, since an actor's constructor has to be quick.
    _head: HeadClient
    _server: "uvicorn.Server"
    _listeners: list[socket.socket]

    def __init__(self, number: int) -> None:
        self._number = number
        self._tracer: Tracer | None = None
        self._tasks: list[asyncio.Task[None]] = []  # the connection to the head, and then the HTTP server

    async def ping(self) -> None:
        """Answered on a loop of its own, even while `open` blocks the main one."""

    async def open(self, spec: FrontEndSpec, environment: Mapping[str, str]) -> Checkpoint:
        """Get ready to serve, and return the checkpoint that the rest of the cluster should keep to."""
        settle_in(environment, spec.directory)
        with gc_frozen():
            return self._open(spec)

    async def serve(self, head: Address) -> None:
        """Returns once it takes connections, which is not before a head has told it about the cluster."""
        self._tasks.append(asyncio.create_task(self._head.run(head)))
        try:
            await asyncio.wait_for(self._head.connected.wait(), HEAD_SILENCE_S)
        except TimeoutError:
            raise StartError(f"front end {self._number} found no head in {HEAD_SILENCE_S:g} s") from None
        logging.getLogger("kvbaton").addHandler(self._head.log_handler())
        self._tasks.append(asyncio.create_task(self._server.serve(self._listeners)))

    async def check(self, timeout_s: float) -> None:
        """Returns after the timeout, unless something has failed by then."""
        done, _ = await asyncio.wait(self._tasks, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            raise task.exception() or StartError("the HTTP server stopped")

    async def stop(self) -> None:
        """Returns once the end of each response is written."""
        if self._tasks:
            self._server.should_exit = True
            await self._tasks[-1]
        if self._tracer is not None:
            await asyncio.to_thread(self._tracer.close)

    def _open(self, spec: FrontEndSpec) -> Checkpoint:
        from ..jobs import add_jobs, forward_jobs
        from ..monitor import add_monitoring
        from ..server.app import create_app
        from ..server.http_server import create_server
        from .model import open_model

        sys.setswitchinterval(_SWITCH_S)
        self._tracer = _open_tracer(spec.config.tracing.otlp_endpoint)
        checkpoint, tokenizer = open_model(spec.config, earlier=spec.checkpoint)
        self._head = HeadClient(spec.config, self._number)
        app = create_app(self._head, self._head, checkpoint, tokenizer, spec.created, self._tracer)
        app.state.api.warm_up()
        add_monitoring(app)

        for_users, for_jobs = _fetch_sockets(spec)
        if self._number == _JOB_OWNER:
            add_jobs(app, checkpoint)
            self._listeners = [for_users, for_jobs]
        else:
            forward_jobs(app, checkpoint, f"http://{LOOPBACK}:{port_of(for_jobs)}")
            for_jobs.close()
            self._listeners = [for_users]

        self._server = create_server(
            app, log_level="warning", backlog=BACKLOG, timeout_graceful_shutdown=_LAST_WRITES_S
        )
        return checkpoint


def _open_tracer(endpoint: str | None) -> "Tracer | None":
    if endpoint is None:
        return None
    try:
        from ..server.tracing import Tracer
    except ImportError:
        raise StartError('tracing.otlp_endpoint needs OpenTelemetry: `pip install ".[tracing]"` brings it') from None
    return Tracer(endpoint)


def _fetch_sockets(spec: FrontEndSpec) -> list[socket.socket]:
    sockets = []
    for file in fetch_files(spec.sockets, Deadline.after(HANDOVER_S)):
        with file:
            sockets.append(socket.socket(fileno=os.dup(file.fileno())))
    return sockets
