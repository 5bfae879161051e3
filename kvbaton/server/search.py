"""Runs beam searches on the cluster, and shows each as `n` ordinary streams that yield once, at the end.

A step is one forking request for each live beam. So the cluster knows nothing of beams: it routes, batches and replays
these as any others, and its cache holds their KV from one step to the next.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence

from ..cluster.service import Service, Stream
from ..engine.errors import KvbatonError
from ..engine.request import Request, Update
from .beams import Beams


def open_searches(service: Service, requests: Sequence[Request], width: int, length_penalty: float) -> list[Stream]:
    """Start a search for each request, all or none. Returns `width` streams for each, best first."""
    all_beams = [Beams(request, width, length_penalty) for request in requests]
    firsts = service.open([request for beams in all_beams for request in beams.requests()])
    searches = [_Search(service, beams, first) for beams, first in zip(all_beams, firsts, strict=True)]
    return [_Ranked(search, rank) for search in searches for rank in range(width)]


class _Search:
    def __init__(self, service: Service, beams: Beams, first: Stream) -> None:
        self.trace = first.trace  # the step that ran the prompt
        self._step = [first]
        self.answers = asyncio.create_task(self._run(service, beams))

    def close(self) -> None:
        self.answers.cancel()
        for stream in self._step:
            stream.close()

    async def _run(self, service: Service, beams: Beams) -> list[list[Update]]:
        while True:
            beams.advance([await _token_of(stream) for stream in self._step])
            if not (requests := beams.requests()):
                return beams.answers()
            self._step = service.open(requests)


class _Ranked:
    def __init__(self, search: _Search, rank: int) -> None:
        self.trace, self.close = search.trace, search.close
        self._search, self._rank = search, rank

    async def __aiter__(self) -> AsyncIterator[list[Update]]:
        yield (await self._search.answers)[self._rank]


async def _token_of(stream: Stream) -> Update:
    [update] = [update async for updates in stream for update in updates]
    if update.token_id is None:
        raise KvbatonError(update.error)
    return update
