"""The head: one Ray actor whose event loop runs the router, and keeps the records that front ends share.

It imports neither transformers nor, unless there are adapters, torch. So it is small, and soon back after a death.
"""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from ..cluster.head.logs import LineHandler
from ..cluster.head.records import MemoryRecords
from ..cluster.head.server import HeadServer
from ..cluster.launch.head_handle import HeadSpec
from ..cluster.launch.heap import gc_frozen
from ..cluster.launch.ports import listen, port_of
from ..cluster.router.driver import ClusterView, RouterDriver
from ..cluster.router.events import Event, EventKind
from ..engine.errors import StartError
from ..engine.model.adapters.adapter import Adapter
from ..engine.model.spec import Checkpoint
from ..engine.step import WorkerId
from .settle import settle_in


class Head:
    _driver: RouterDriver  # from `open`, since an actor's constructor has to be quick

    def __init__(self) -> None:
        self._tasks: list[asyncio.Task[None]] = []

    async def ping(self) -> None:
        """Answered on a loop of its own, even while `open` blocks the main one."""

    async def open(self, spec: HeadSpec, environment: Mapping[str, str]) -> HeadSpec:
        """Start serving, and return the spec that a successor should start from."""
        settle_in(environment, spec.directory)
        with gc_frozen():
            return self._start(spec)

    async def view(self, retired: frozenset[WorkerId], timeout_s: float) -> ClusterView:
        """The router's view once it has changed, or after the timeout. Raises if either server has failed."""
        for task in self._tasks:
            if task.done():
                raise task.exception() or StartError("the router stopped")
        return await self._driver.view(retired, timeout_s)

    async def log(self, message: str) -> None:
        if self._tasks:
            self._driver.note(Event(EventKind.SUPERVISOR, message))
        else:
            logging.getLogger("kvbaton").warning(message)

    async def drain(self) -> None:
        if self._tasks:
            await self._driver.drain()

    def _start(self, spec: HeadSpec) -> HeadSpec:
        assert spec.checkpoint is not None
        for_workers = listen(spec.router.host, spec.router.port, "the router's port")
        for_front_ends = listen(spec.front_ends.host, spec.front_ends.port, "the head's port for front ends")
        records = MemoryRecords()
        logging.getLogger("kvbaton").addHandler(LineHandler(records.log.add))

        opener = partial(_open_adapters, spec.checkpoint)
        adapters = opener(spec.config.adapters) if spec.adapters is None else spec.adapters
        max_positions = spec.checkpoint.spec.max_positions
        self._driver = RouterDriver(spec.config, max_positions, spec.epoch, spec.wanted, adapters, opener)
        self._tasks = [
            asyncio.create_task(self._driver.run(for_workers, spec.router.secret)),
            asyncio.create_task(HeadServer(self._driver, records).run(for_front_ends, spec.front_ends.secret)),
        ]
        return replace(
            spec,
            router=replace(spec.router, port=port_of(for_workers)),
            front_ends=replace(spec.front_ends, port=port_of(for_front_ends)),
            adapters=adapters,
        )


def _open_adapters(checkpoint: Checkpoint, sources: Mapping[str, str]) -> Mapping[str, Adapter]:
    if not sources:
        return {}
    from ..engine.model.adapters.opening import open_adapters

    return open_adapters(sources, checkpoint.spec.tensors)
