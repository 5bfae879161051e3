"""The supervisor's handle on the head, the actor that runs the router.

The handle outlasts any one head. It remembers the ports, checkpoint, adapters and live settings, for the next.
"""

import asyncio
import logging
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray

from ...engine.config import Config, PoolSizes
from ...engine.errors import StartError
from ...engine.model.adapters.adapter import Adapter
from ...engine.model.spec import Checkpoint
from ...engine.step import WorkerId
from ...transfer.io.connection import Address
from ..router.driver import ClusterView
from .remote import ping_of, start_actor_here
from .watchdog import Watchdog

log = logging.getLogger("kvbaton")

VIEW_S = 1.0  # the longest that a healthy head takes to give a view
HEAD_SILENCE_S = 20.0
_EXIT_S = 5.0  # after draining


@dataclass(frozen=True)
class HeadSpec:
    """What a head starts from. The first returns this with the ports and the rest filled in, for its successors."""

    config: Config
    router: Address  # for workers
    front_ends: Address  # for front ends, on loopback
    directory: Path  # what relative paths in the config start from
    epoch: int = 0  # how many heads came before
    wanted: PoolSizes | None = None  # by the last head
    checkpoint: Checkpoint | None = None
    adapters: Mapping[str, Adapter] | None = None  # as the last head opened them, whatever their files hold now


class HeadHandle:
    def __init__(self, head_class: type, spec: HeadSpec, environment: Mapping[str, str]) -> None:
        self.spec = spec
        self._head_class = head_class
        self._environment = environment
        self._actor: Any = None  # between heads there is none

    @property
    def running(self) -> bool:
        return self._actor is not None

    async def start(self, checkpoint: Awaitable[Checkpoint]) -> None:
        """Start a head on this node, while its model is opened. Raises RayError or StartError if either fails."""
        self._actor = start_actor_here(self._head_class)
        await self._open(replace(self.spec, checkpoint=await checkpoint))

    async def restart(self) -> None:
        """Like `start`, for the successor of a head that has been killed."""
        self._actor = start_actor_here(self._head_class)
        await self._open(replace(self.spec, epoch=self.spec.epoch + 1))

    async def view(self, retired: frozenset[WorkerId]) -> ClusterView:
        """Tell the router which workers have been stopped, and wait for its next view.

        Raises RayError or StartError if the head is dead or frozen.
        """
        try:
            reply = asyncio.ensure_future(self._actor.view.remote(retired, VIEW_S))
            view: ClusterView = await asyncio.wait_for(reply, HEAD_SILENCE_S)
        except TimeoutError:
            raise StartError(f"the head answered nothing for {HEAD_SILENCE_S:g} s") from None
        self.spec = replace(self.spec, config=view.config, wanted=view.wanted, adapters=view.adapters)
        return view

    def warn(self, message: str) -> None:
        """Log through the head if there is one, since `kvbaton logs` reads its log."""
        if self.running:
            self._actor.log.remote(message)
        else:
            log.warning(message)

    async def drain(self) -> None:
        if self.running:
            limit_s = self.spec.config.timeouts.drain_s + _EXIT_S
            await asyncio.wait([asyncio.ensure_future(self._actor.drain.remote())], timeout=limit_s)

    def kill(self) -> None:
        ray.kill(self._actor)
        self._actor = None

    async def _open(self, spec: HeadSpec) -> None:
        watchdog = Watchdog({"the head": ping_of(self._actor)}, spec.config.timeouts)
        try:
            self.spec = await watchdog.guard(self._actor.open.remote(spec, self._environment))
        finally:
            watchdog.stop()
