"""An `UpdateStream` that is filled from its reader's own event loop."""

import asyncio
from collections.abc import AsyncIterator, Callable

from ..engine.request import Update


class UpdateQueue:
    """Every streamed token passes through here, so a bare future wakes the reader: an `Event` costs twice as much."""

    def __init__(self, close: Callable[[], None]) -> None:
        self.close = close
        self._unread: list[Update] = []
        self._arrived: asyncio.Future[None] | None = None  # while the reader waits

    def put(self, update: Update) -> None:
        self._unread.append(update)
        if self._arrived is not None and not self._arrived.done():
            self._arrived.set_result(None)

    async def __aiter__(self) -> AsyncIterator[list[Update]]:
        loop = asyncio.get_running_loop()
        while True:
            if not self._unread:
                self._arrived = loop.create_future()
                await self._arrived
            updates = self._unread
            self._unread = []
            yield updates
            if updates[-1].finish:
                return
