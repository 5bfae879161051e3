"""The front ends' actors, and the ports that outlast them.

    open --> serve --> keep_alive --> stop

The daemon listens, and hands each front end the same sockets. So whichever is free takes the next connection, and one
that comes while there is no front end waits for the replacement.
"""

import asyncio
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from io import FileIO
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from ...engine.config import Config
from ...engine.errors import StartError
from ...engine.model.spec import Checkpoint
from ...transfer.io.connection import Address
from ...transfer.io.descriptors import offer_files
from ...transfer.io.listener import Listener
from .head_handle import HEAD_SILENCE_S, HeadHandle
from .ports import LOOPBACK, listen, port_of
from .remote import cause_of, ping_of, start_actor_here
from .supervisor import Backoff
from .watchdog import Watchdog

HANDOVER_S = 20.0  # for the sockets to pass from the daemon to a front end
_CHECK_S = 5.0  # the longest that a healthy front end takes to answer `check`. Its death shows at once.
_EXIT_S = 5.0
_CARDS_PER_FRONT_END = 2  # docs/scaling.md works this out
_CORES_PER_FRONT_END = 4  # the router, Ray and any workers on the node need theirs


def num_front_ends_for(num_cards: int, num_cores: int) -> int:
    """What `server.processes: auto` means, for the most cards that the cluster may have and this node's cores."""
    return max(1, min(num_cards // _CARDS_PER_FRONT_END, num_cores // _CORES_PER_FRONT_END))


@dataclass(frozen=True)
class FrontEndSpec:
    """What every front end of a cluster starts from."""

    config: Config
    directory: Path  # what relative paths in the config start from
    sockets: Address  # that offers two listening sockets: the server's, and the one that reaches the owner of jobs
    created: int  # when the cluster started, in seconds since the epoch
    checkpoint: Checkpoint | None = None  # as the first front end opened it


class FrontEnds:
    def __init__(self, actor_class: type, config: Config, environment: Mapping[str, str]) -> None:
        """Raises StartError if the port is taken."""
        self._actor_class = actor_class
        self._environment = environment
        self._sockets = [
            listen(config.server.host, config.server.port, "server.port"),
            listen(LOOPBACK, 0, "the port for jobs"),
        ]
        self.port = port_of(self._sockets[0])
        self._offers = Listener(LOOPBACK, hold_s=HANDOVER_S)
        secret = secrets.token_bytes(32)
        offer_files(self._offers, secret, [FileIO(each.fileno(), closefd=False) for each in self._sockets])
        self._spec = FrontEndSpec(config, Path.cwd(), self._offers.address(secret), int(time.time()))
        self._actors: dict[int, Any] = {}  # by number

    async def open(self) -> Checkpoint:
        """Start the first, which opens the model for the whole cluster. Raises RayError or StartError."""
        checkpoint = await self._open(0)
        self._spec = replace(self._spec, checkpoint=checkpoint)
        return checkpoint

    async def serve(self, head: Address, num_front_ends: int) -> None:
        """Start the others, and return once all of them serve. Raises RayError or StartError."""
        await asyncio.gather(self._serve(0, head), *(self._start(number, head) for number in range(1, num_front_ends)))

    async def keep_alive(self, head: HeadHandle) -> None:
        """Runs until cancelled."""
        await asyncio.gather(*(self._keep_alive(number, head) for number in self._actors))

    async def stop(self) -> None:
        """Close the port, and let the front ends write out the end of each response."""
        self._offers.close()
        for each in self._sockets:
            each.close()
        stopping = asyncio.gather(*(actor.stop.remote() for actor in self._actors.values()), return_exceptions=True)
        await asyncio.wait([stopping], timeout=_EXIT_S)

    async def _keep_alive(self, number: int, head: HeadHandle) -> None:
        backoff = Backoff()
        is_running = True
        while True:
            started_s = time.monotonic()
            try:
                if not is_running:
                    await self._start(number, head.spec.front_ends)
                await self._watch(number)
            except (RayError, StartError) as error:
                head.warn(f"restarting front end {number}: {cause_of(error)}")
            ray.kill(self._actors[number])
            is_running = False
            backoff.ended(time.monotonic() - started_s)
            await asyncio.sleep(backoff.delay_s)

    async def _watch(self, number: int) -> None:
        """Raises once the front end is dead or frozen."""
        while True:
            try:
                await asyncio.wait_for(
                    asyncio.ensure_future(self._actors[number].check.remote(_CHECK_S)), HEAD_SILENCE_S
                )
            except TimeoutError:
                raise StartError(f"it answered nothing for {HEAD_SILENCE_S:g} s") from None

    async def _start(self, number: int, head: Address) -> None:
        await self._open(number)
        await self._serve(number, head)

    async def _open(self, number: int) -> Checkpoint:
        actor = self._actors[number] = start_actor_here(self._actor_class, number)
        checkpoint: Checkpoint = await self._guard(number, actor.open.remote(self._spec, self._environment))
        return checkpoint

    async def _serve(self, number: int, head: Address) -> None:
        await self._guard(number, self._actors[number].serve.remote(head))

    async def _guard(self, number: int, call: Any) -> Any:
        watchdog = Watchdog({f"front end {number}": ping_of(self._actors[number])}, self._spec.config.timeouts)
        try:
            return await watchdog.guard(call)
        finally:
            watchdog.stop()
