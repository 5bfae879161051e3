"""The head: one Ray actor whose event loop runs the HTTP server and the router.

Libraries read their environment on import, so nothing heavy is imported until `open` has set the user's.
"""

import asyncio
import contextlib
import logging
import os
import resource
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from ..cluster.launch.head_handle import HeadSpec
from ..cluster.launch.heap import gc_frozen
from ..cluster.router.driver import ClusterView, RouterDriver
from ..engine.errors import StartError
from ..engine.step import WorkerId
from .console import log_to_console

if TYPE_CHECKING:
    import uvicorn

_BACKLOG = 4096  # connections that may wait to be accepted
_MAX_OPEN_FILES = 65536


@dataclass(frozen=True)
class _Servers:
    """The router and the HTTP server, running."""

    spec: HeadSpec  # with the ports, the checkpoint and the adapters filled in
    driver: RouterDriver
    http_server: "uvicorn.Server"
    router_task: asyncio.Task[None]
    http_task: asyncio.Task[None]


class Head:
    def __init__(self) -> None:
        self._servers: _Servers | None = None  # from `open`, which is too slow for an actor's constructor

    async def ping(self) -> None:
        """Answered on a loop of its own, even while `open` blocks the main one."""

    async def open(self, spec: HeadSpec, environment: Mapping[str, str]) -> HeadSpec:
        """Start serving, and return the spec that a successor should start from."""
        os.environ.update(environment)
        os.chdir(spec.directory)
        log_to_console()
        _raise_open_files_limit()
        with gc_frozen():
            self._servers = _start_servers(spec)
        return self._servers.spec

    async def view(self, retired: frozenset[WorkerId], timeout_s: float) -> ClusterView:
        """The router's view once it has changed, or after the timeout. Raises if either server has failed."""
        servers = self._servers
        assert servers is not None
        for task in (servers.router_task, servers.http_task):
            if task.done() and not servers.http_server.should_exit:
                raise task.exception() or StartError("the HTTP server stopped")
        return await servers.driver.view(retired, timeout_s)

    async def log(self, message: str) -> None:
        logging.getLogger("kvbaton").warning(message)

    async def drain(self) -> None:
        servers = self._servers
        if servers is None:
            return
        await servers.driver.drain()
        servers.http_server.should_exit = True
        await servers.http_task  # it writes out the end of each response


def _start_servers(spec: HeadSpec) -> _Servers:
    config = spec.config
    # The ports come before the imports and the download, so that one in use is reported at once.
    http_socket = _listen(config.server.host, spec.http_port, "server.port")
    router_socket = _listen(spec.router.host, spec.router.port, "the router's port")

    import uvicorn

    from ..engine.model.adapters.opening import open_adapters
    from ..jobs import add_jobs
    from ..monitor import add_monitoring
    from ..server.app import create_app
    from .model import open_model

    checkpoint, tokenizer = open_model(config, earlier=spec.checkpoint)
    opener = partial(open_adapters, table=checkpoint.spec.tensors)
    adapters = opener(config.adapters) if spec.adapters is None else spec.adapters
    driver = RouterDriver(config, checkpoint.spec.max_positions, spec.epoch, spec.wanted, adapters, opener)
    app = create_app(driver, checkpoint, tokenizer)
    add_jobs(app, checkpoint)
    add_monitoring(app)
    http_server = uvicorn.Server(
        uvicorn.Config(app, log_level="warning", access_log=False, backlog=_BACKLOG, timeout_graceful_shutdown=2)
    )
    filled_in = replace(
        spec,
        router=replace(spec.router, port=router_socket.getsockname()[1]),
        http_port=http_socket.getsockname()[1],
        checkpoint=spec.checkpoint or checkpoint,
        adapters=adapters,
    )
    router_task = asyncio.create_task(driver.run(router_socket, spec.router.secret))
    http_task = asyncio.create_task(http_server.serve([http_socket]))
    return _Servers(filled_in, driver, http_server, router_task, http_task)


def _listen(host: str, port: int, setting: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise StartError(f"cannot listen on {host}:{port} ({setting}): {error.strerror}") from None


def _raise_open_files_limit() -> None:
    """Each stream is an open file, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
