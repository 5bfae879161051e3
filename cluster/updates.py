"""An `UpdateStream` that is filled from its reader's own event loop."""

import asyncio
from collections.abc import AsyncIterator, Callable

from ..engine.request import Update
from .service import UpdateStream


class UpdateQueue:
    """Updates wait here only while nobody follows. A follower gets each within `put`, with no task to wake."""

    __slots__ = ("_error", "_followed", "_take", "_unread", "close")

    _followed: asyncio.Future[None]  # from `follow`

    def __init__(self, close: Callable[[], None]) -> None:
        self.close = close
        self._unread: list[Update] = []
        self._take: Callable[[Update], bool] | None = None
        self._error: Exception | None = None

    def put(self, update: Update) -> None:
        if self._take is None:
            self._unread.append(update)
            return
        try:
            if not self._take(update):
                self._stop_following(None)
        except Exception as error:  # it is the follower's, and must not stop the other streams
            self._stop_following(error)

    def fail(self, error: Exception) -> None:
        """Have `follow` raise the error, now or when it is called."""
        self._error = error
        if self._take is not None:
            self._stop_following(error)

    async def follow(self, take: Callable[[Update], bool]) -> None:
        if self._error is not None:
            raise self._error
        self._followed = asyncio.get_running_loop().create_future()
        self._take = take
        unread, self._unread = self._unread, []
        try:
            for update in unread:
                self.put(update)
            await self._followed
        finally:
            self._take = None

    async def __aiter__(self) -> AsyncIterator[list[Update]]:
        """Yield all the updates that have arrived since the last time, until the one with `finish`."""
        while True:
            updates = [await next_update(self), *self._unread]
            self._unread = []
            yield updates
            if updates[-1].finish:
                return

    def _stop_following(self, error: Exception | None) -> None:
        self._take = None
        if self._followed.cancelled():
            return
        if error is None:
            self._followed.set_result(None)
        else:
            self._followed.set_exception(error)


async def next_update(stream: UpdateStream) -> Update:
    taken = []

    def take(update: Update) -> bool:
        taken.append(update)
        return False

    await stream.follow(take)
    return taken[0]
