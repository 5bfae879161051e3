"""A generation under way: reads its requests' updates, has them rendered as events or whole, and logs how it ended."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from ..cluster.service import UpdateStream
from ..cluster.updates import next_update
from ..engine.errors import KvbatonError
from ..engine.request import Trace, Update
from .choice import Choice, Delta, join_deltas
from .dialects.dialect import Renderer, Usage
from .generation import Generation
from .json_body import Json

log = logging.getLogger("kvbaton")

_Consumer = Callable[[int, Delta], None]  # takes a choice's index and its next delta


class GenerationStream:
    """Call either `whole` or `write_events`, once, and then `close`. This is the `Progress` that a renderer sees."""

    def __init__(
        self, generation: Generation, renderer: Renderer, choices: Sequence[Choice], streams: Sequence[UpdateStream]
    ) -> None:
        self._generation = generation
        self._renderer = renderer
        self._choices = choices
        self._streams = streams
        owes_prompt = generation.echo or generation.num_prompt_logprobs is not None
        self._readers = [_ChoiceReader(choice, owes_prompt) for choice in choices]
        self._started_s = time.monotonic()
        self._failed = False

    async def whole(self) -> Json:
        """The unstreamed response."""
        deltas_by_choice: list[list[Delta]] = [[] for _ in self._choices]

        def keep(index: int, delta: Delta) -> None:
            deltas_by_choice[index].append(delta)

        def render() -> Json:
            return self._renderer.response([join_deltas(deltas) for deltas in deltas_by_choice], self)

        await self._read_all(keep)
        if self._generation.has_logprobs:  # naming every alternative of every token would hold up the loop
            return await asyncio.to_thread(render)
        return render()

    async def write_events(self, write: Callable[[bytes], None]) -> None:
        """Write each token's events as it arrives."""
        events = self._renderer.events
        await self._read_all(lambda index, delta: write(events(index, delta, self)))

    def usage(self) -> Usage:
        num_prompt_tokens = 0
        num_cached_tokens = 0
        # A prompt counts once, however many choices it has.
        for index in range(0, len(self._choices), self._generation.num_choices):
            prompt_length = len(self._generation.requests[index].prompt)
            num_prompt_tokens += prompt_length
            # A replayed request finds its own output in the cache too.
            num_cached_tokens += min(prompt_length, self.trace(index).cached_tokens)
        return Usage(num_prompt_tokens, num_cached_tokens, sum(choice.num_tokens for choice in self._choices))

    def trace(self, index: int) -> Trace:
        return self._readers[index].trace

    def close(self, log_level: int) -> None:
        """Cancel the requests that still run. The log gets counts and ids, never text."""
        for stream in self._streams:
            stream.close()
        if not log.isEnabledFor(log_level):
            return
        unfinished = "error" if self._failed else "cancelled"
        endings = {choice.finish or unfinished for choice in self._choices}
        usage = self.usage()
        log.log(
            log_level,
            "%s finish=%s prompt_tokens=%d cached_tokens=%d completion_tokens=%d prefill=%s decode=%s ms=%.0f",
            self._renderer.id,
            ",".join(sorted(endings)),
            usage.num_prompt_tokens,
            usage.num_cached_tokens,
            usage.num_output_tokens,
            self.trace(0).prefill_worker,
            self.trace(0).decode_worker,
            1000 * (time.monotonic() - self._started_s),
        )

    async def _read_all(self, consume: _Consumer) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for reader, stream in zip(self._readers, self._streams, strict=True):
                    group.create_task(reader.read(stream, consume))
        except ExceptionGroup as errors:
            self._failed = True
            raise errors.exceptions[0] from None


class _ChoiceReader:
    """Takes one request's updates to its choice, and the deltas on to a consumer."""

    __slots__ = ("_choice", "_consume", "_owes_prompt", "trace")

    _consume: _Consumer  # from `read`

    def __init__(self, choice: Choice, owes_prompt: bool) -> None:
        self.trace = Trace()  # the latest that the updates have brought
        self._choice = choice
        self._owes_prompt = owes_prompt

    async def read(self, stream: UpdateStream, consume: _Consumer) -> None:
        self._consume = consume
        if self._owes_prompt:  # it goes out with the first token, which brings its logprobs
            first = await next_update(stream)
            prompt = Delta() if first.error else await asyncio.to_thread(self._choice.prompt, first.prompt_logprobs)
            consume(self._choice.index, join_deltas([prompt, self._delta_of(first)]))
        if not self._choice.finish:
            await stream.follow(self._take)
        stream.close()  # the cluster knows nothing of stop strings, and the other choices may go on for long

    def _take(self, update: Update) -> bool:
        delta = self._delta_of(update)
        self._consume(self._choice.index, delta)
        return delta.finish is None

    def _delta_of(self, update: Update) -> Delta:
        if update.trace is not None:
            self.trace = update.trace
        if update.token_id is None:
            raise KvbatonError(update.error)
        return self._choice.feed(update.token_id, update.logprobs, update.finish)
