"""Runs beam searches on the cluster, and shows each beam as an ordinary stream that yields once, at the end.

A step is one forking request for each live beam. So the cluster knows nothing of beams: it routes, batches and replays
these requests as any others, and its cache holds their KV from one step to the next.
"""

import asyncio
from collections.abc import Sequence

from ..cluster.service import Service, UpdateStream
from ..cluster.updates import UpdateQueue, next_update
from ..engine.errors import KvbatonError
from ..engine.request import Request, Update
from .beams import Beams


async def open_searches(
    service: Service, requests: Sequence[Request], width: int, length_penalty: float
) -> list[UpdateQueue]:
    """Start a search for each request, all or none. Returns `width` streams for each, best first."""
    all_beams = [Beams(request, width, length_penalty) for request in requests]
    # A search's first step is a single request, which runs the prompt.
    first_steps = await service.open([request for beams in all_beams for request in beams.requests()])
    searches = [_Search(service, beams, stream, width) for beams, stream in zip(all_beams, first_steps, strict=True)]
    return [stream for search in searches for stream in search.results]


class _Search:
    """A task that takes one search from step to step."""

    def __init__(self, service: Service, beams: Beams, first_step: UpdateStream, width: int) -> None:
        # A stream for each place in the ranking. Closing any of them ends the search.
        self.results = [UpdateQueue(self._close) for _ in range(width)]
        self._step_streams: Sequence[UpdateStream] = [first_step]
        self._task = asyncio.create_task(self._run(service, beams))

    def _close(self) -> None:
        self._task.cancel()  # if the task is opening its next step, the service starts none of that
        for stream in self._step_streams:
            stream.close()

    async def _run(self, service: Service, beams: Beams) -> None:
        try:
            await self._step_to_the_end(service, beams)
            for stream, updates in zip(self.results, beams.results(), strict=True):
                for update in updates:
                    stream.put(update)
        except Exception as error:
            for stream in self.results:
                stream.fail(error)

    async def _step_to_the_end(self, service: Service, beams: Beams) -> None:
        while True:
            beams.advance([await _only_update(stream) for stream in self._step_streams])
            requests = beams.requests()
            if not requests:
                return
            self._step_streams = await service.open(requests)


async def _only_update(stream: UpdateStream) -> Update:
    update = await next_update(stream)
    if update.token_id is None:
        raise KvbatonError(update.error)
    return update
