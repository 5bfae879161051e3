"""A generation under way: reads its requests' updates, and has them rendered as events or whole."""

import asyncio
from collections.abc import Callable, Sequence

from ..cluster.service import UpdateStream
from ..cluster.updates import next_update
from ..engine.errors import KvbatonError, RequestError
from ..engine.request import Failure, Trace, Update
from .choice import Choice, Delta, join_deltas
from .dialects.dialect import Renderer, Usage
from .generation import Generation
from .json_body import Json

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
        self._readers = [_ChoiceReader(choice) for choice in choices]
        self.failure: Failure | None = None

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

    @property
    def outcome(self) -> str:
        unfinished = "error" if self.failure else "cancelled"
        return ",".join(sorted({choice.finish or unfinished for choice in self._choices}))

    def close(self) -> None:
        """Cancel the requests that still run."""
        for stream in self._streams:
            stream.close()

    async def _read_all(self, consume: _Consumer) -> None:
        generation = self._generation
        repeats_prompt = generation.echo or generation.num_prompt_logprobs is not None
        prompt = None
        try:
            async with asyncio.TaskGroup() as group:
                for index, (reader, stream) in enumerate(zip(self._readers, self._streams, strict=True)):
                    is_first = index % generation.num_choices == 0
                    if repeats_prompt and is_first:
                        prompt = asyncio.get_running_loop().create_future()
                    group.create_task(reader.read(stream, consume, prompt, is_first))
        except ExceptionGroup as errors:
            self.failure = next((reader.failure for reader in self._readers if reader.failure), Failure.INTERNAL)
            raise errors.exceptions[0] from None


class _ChoiceReader:
    """Takes one request's updates to its choice, and the deltas on to a consumer."""

    __slots__ = ("_choice", "_consume", "failure", "trace")

    _consume: _Consumer  # from `read`

    def __init__(self, choice: Choice) -> None:
        self.trace = Trace()  # the latest that the updates have brought
        self.failure: Failure | None = None
        self._choice = choice

    async def read(
        self, stream: UpdateStream, consume: _Consumer, prompt: asyncio.Future[Delta] | None, is_first: bool
    ) -> None:
        """`prompt` is what the response repeats of it, if anything. A prompt's first choice makes that for them all."""
        self._consume = consume
        if prompt is not None:  # it goes out with the first token, which brings its logprobs
            first = await next_update(stream)
            if first.token_id is None:
                raise self._error_of(first)
            if is_first:
                prompt.set_result(await asyncio.to_thread(self._choice.prompt, first.prompt_logprobs))
            repeated = await asyncio.shield(prompt)
            self._choice.begin_after(repeated)
            consume(self._choice.index, join_deltas([repeated, self._delta_of(first)]))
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
            raise self._error_of(update)
        return self._choice.feed(update.token_id, update.logprobs, update.finish)

    def _error_of(self, update: Update) -> KvbatonError:
        self.failure = update.failure
        return (RequestError if update.failure is Failure.RULES else KvbatonError)(update.error)
