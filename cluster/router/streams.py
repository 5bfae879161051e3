"""The requests that a router has under way, as their readers have them: it passes on each update, and times it."""

import logging
from collections.abc import Callable, Iterable
from itertools import groupby

from ...engine.config import Slo
from ...engine.request import Failure, PackedUpdate, Update
from .health import TICK_S
from .latencies import Latencies, TimedStream
from .request_state import RequestId, RequestState

log = logging.getLogger("kvbaton")

Reader = Callable[[tuple[int, PackedUpdate]], None]  # takes its own id for a stream, and that stream's next update


class _Stream(TimedStream):
    __slots__ = ("id", "read")

    def __init__(self, id: int, read: Reader, state: RequestState, resumed: bool, now_ms: float) -> None:
        super().__init__(state, resumed, now_ms)
        self.id = id
        self.read = read


class Streams:
    def __init__(self) -> None:
        self.latencies = Latencies()
        self.last_interactive_ms = 0.0  # when an interactive request last got a token
        self._streams: dict[RequestId, _Stream] = {}

    @property
    def has_only_job_items(self) -> bool:
        return all(stream.background for stream in self._streams.values())

    def add(self, stream_id: int, read: Reader, state: RequestState, resumed: bool, now_ms: float) -> None:
        self._streams[state.id] = _Stream(stream_id, read, state, resumed, now_ms)

    def cancel(self, request_id: RequestId, slo: Slo, now_ms: float) -> bool:
        """Returns whether it was under way."""
        stream = self._streams.pop(request_id, None)
        if stream is not None:
            self.latencies.ended(stream, slo, now_ms)
        return stream is not None

    def tick(self, slo: Slo, now_ms: float) -> None:
        self.latencies.tick(self._streams.values(), slo, now_ms, TICK_S * 1000)

    def deliver(self, updates: Iterable[tuple[RequestId, PackedUpdate]], slo: Slo, now_ms: float) -> None:
        gap_starts_ms = []
        late_before_ms = now_ms - slo.gap_ms
        for request_id, update in updates:
            stream = self._streams[request_id]
            stream.read((stream.id, update))
            if not stream.background:
                if not stream.had_first_token:
                    self._time_first_token(stream, slo, now_ms)
                else:
                    gap_starts_ms.append(stream.last_update_ms)
                    if stream.last_update_ms < late_before_ms:
                        stream.is_late = True
                stream.last_update_ms = self.last_interactive_ms = now_ms
            if type(update) is Update and update.finish:
                self._end(self._streams.pop(request_id), update, slo, now_ms)
        # Most of a step's streams had their last token together, in the step before.
        for start_ms, same in groupby(gap_starts_ms):
            self.latencies.gap.observe(now_ms - start_ms, now_ms, times=len(list(same)))

    def _time_first_token(self, stream: _Stream, slo: Slo, now_ms: float) -> None:
        stream.had_first_token = True
        stream.is_late = now_ms - stream.arrival_ms > slo.ttft_ms
        self.latencies.first_token.observe(now_ms - stream.arrival_ms, now_ms)

    def _end(self, stream: _Stream, last: Update, slo: Slo, now_ms: float) -> None:
        has_failed = last.error is not None
        if has_failed:
            failure = last.failure or Failure.INTERNAL
            self.latencies.failures[failure] += 1
            if stream.background:  # any other has a line from its front end
                log.info("a job's item failed: reason=%s", failure)
        self.latencies.ended(stream, slo, now_ms, has_failed)
