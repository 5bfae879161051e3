"""The cluster's `Records`, in the head's memory. Both kinds are bounded."""

from collections import OrderedDict

from ..service import LogExcerpt, StoredResponse
from .logs import LogRing

MAX_RESPONSES = 10_000
MAX_BYTES = 128 << 20


class MemoryRecords:
    def __init__(self) -> None:
        self.log = LogRing()
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()  # the least recently used first
        self._num_bytes = 0

    async def read_log(self, cursor: str) -> LogExcerpt:
        return self.log.read(cursor)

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
