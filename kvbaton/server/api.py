"""Generating, with no HTTP in it: routes and jobs both come through here, whatever their dialect.

Call an `Api` from the event loop of its `Service`. Nothing slow runs on that loop.
"""

import asyncio
import json
import math
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from msgspec.structs import replace

from ..cluster.service import Service, UpdateStream
from ..engine.errors import UnavailableError
from ..engine.model.spec import Checkpoint
from .choice import Choice
from .dialects.dialect import Parsed, Reader
from .dialects.table import DIALECTS
from .generation import Generation
from .json_body import Json
from .preprocessor import Preprocessor
from .search import open_searches
from .stream import GenerationStream

T = TypeVar("T")

# A thread pool for each size of body, so that a body waits only behind others of about its own size. The first pool is
# wide because a small body can be slow too, in a chat template or a schema. The others are narrow, as each thread
# that runs competes with the event loop for the interpreter's lock.
_THREADS_BY_MAX_BYTES = {16 << 10: 32, 128 << 10: 2, 1 << 20: 1, math.inf: 1}


class Api:
    def __init__(self, service: Service, checkpoint: Checkpoint, tokenizer: Any) -> None:
        config = service.info.config
        self._service = service
        self._preprocessor = Preprocessor(checkpoint, tokenizer, config.served_names, config.limits)
        self._pools = {
            max_bytes: ThreadPoolExecutor(num_threads, "kvbaton-parse")
            for max_bytes, num_threads in _THREADS_BY_MAX_BYTES.items()
        }

    def warm_up(self) -> None:
        self._preprocessor.warm_up()

    async def prepare(self, path: str, body: Mapping[str, Any] | bytes) -> Parsed:
        """Parse a body in the path's dialect, starting nothing. Raises RequestError or NotFoundError for a bad one."""
        # A mapping is written out, so that it meets every check that bytes do.
        raw = body if isinstance(body, bytes) else json.dumps(dict(body)).encode()
        return await self.read(raw, DIALECTS[path].parse)

    async def read(self, raw: bytes, reader: Reader[T]) -> T:
        """Have a dialect or a query read a body, in a thread."""
        info = self._service.info
        max_model_len = info.max_model_len
        if max_model_len is None:
            raise UnavailableError("the cluster is starting: no worker has joined yet")
        preprocessor = self._preprocessor.with_adapters(info.adapters)
        return await self.off_loop(len(raw), lambda: reader(raw, preprocessor, max_model_len))

    async def run(self, parsed: Parsed, *, background: bool = False) -> Json:
        """The unstreamed response. Cancelling this call cancels the requests."""
        async with self.open(parsed, background=background) as stream:
            return await stream.whole()

    @asynccontextmanager
    async def open(self, parsed: Parsed, *, background: bool = False) -> AsyncIterator[GenerationStream]:
        """Start all of the generation's requests or none, and cancel what is left of them on the way out."""
        generation = parsed.generation
        vocabulary = self._preprocessor.vocabulary
        choices = [Choice(generation, index, vocabulary) for index in range(len(generation.requests))]
        if resumed_ids := generation.requests[0].output:  # only a generation with one choice can be resumed
            await self.off_loop(len(resumed_ids), choices[0].catch_up)

        streams = await self._start(generation, background)
        # Nothing may be awaited before the `try`, or a cancellation would leave the streams with no owner.
        stream = GenerationStream(generation, parsed.renderer, choices, streams)
        try:
            yield stream
        finally:
            stream.close()

    async def off_loop(self, num_bytes: int, work: Callable[[], T]) -> T:
        """Run work on an input of this size in a thread."""
        pool = next(pool for max_bytes, pool in self._pools.items() if num_bytes <= max_bytes)
        return await asyncio.get_running_loop().run_in_executor(pool, work)

    async def _start(self, generation: Generation, background: bool) -> Sequence[UpdateStream]:
        requests = [replace(request, background=background) for request in generation.requests]
        if generation.beam_search is None:
            return await self._service.open(requests)
        width = generation.num_choices
        one_for_each_prompt = requests[::width]
        return await open_searches(self._service, one_for_each_prompt, width, generation.beam_search.length_penalty)
