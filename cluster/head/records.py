"""The cluster's `Records`, in the head's memory. All kinds are bounded."""

from collections import Counter, OrderedDict, deque
from itertools import islice

from ...engine.errors import REASONS
from ..service import LogExcerpt, RequestRecord, StoredResponse
from .logs import LogRing

MAX_REQUESTS = 10_000
MAX_RESPONSES = 10_000
MAX_BYTES = 128 << 20


class MemoryRecords:
    def __init__(self) -> None:
        self.log = LogRing()
        self.refusals = Counter(dict.fromkeys(REASONS, 0))
        self._requests: deque[RequestRecord] = deque(maxlen=MAX_REQUESTS)  # the latest first
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()  # the least recently used first
        self._num_bytes = 0

    async def read_log(self, cursor: str) -> LogExcerpt:
        return self.log.read(cursor)

    def note_request(self, record: RequestRecord) -> None:
        self._requests.appendleft(record)
        if record.outcome == "refused" and record.reason is not None:
            self.refusals[record.reason] += 1

    async def find_request(self, any_id: str) -> RequestRecord | None:
        return next((each for each in self._requests if any_id in (each.id, each.response_id, each.request_id)), None)

    async def recent_requests(self, count: int) -> list[RequestRecord]:
        return list(islice(self._requests, count))

    async def store_response(self, response_id: str, response: StoredResponse) -> None:
        if _size_of(response) > MAX_BYTES:  # it would push out all the others, and then itself
            return
        self._remove(response_id)
        self._responses[response_id] = response
        self._num_bytes += _size_of(response)
        while len(self._responses) > MAX_RESPONSES or self._num_bytes > MAX_BYTES:
            self._remove(next(iter(self._responses)))

    async def find_response(self, response_id: str, with_history: bool) -> StoredResponse | None:
        response = self._responses.get(response_id)
        if response is None:
            return None
        self._responses.move_to_end(response_id)
        return response if with_history else StoredResponse(response.body)

    async def delete_response(self, response_id: str) -> bool:
        return self._remove(response_id)

    def _remove(self, response_id: str) -> bool:
        response = self._responses.pop(response_id, None)
        if response is None:
            return False
        self._num_bytes -= _size_of(response)
        return True


def _size_of(response: StoredResponse) -> int:
    return len(response.body) + len(response.history)
