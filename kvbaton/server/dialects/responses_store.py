"""The responses that a later request may go on from. The head keeps them as JSON, so any front end finds them."""

import asyncio
import secrets
from collections.abc import Sequence

import msgspec

from ...cluster.service import Records, StoredResponse
from ...engine.errors import NotFoundError
from ..json_body import Json
from .responses_items import Item


class _Body(msgspec.Struct):
    """As much of a response as a later one needs."""

    output: list[Json]


class ResponseStore:
    def __init__(self, records: Records) -> None:
        self._records = records

    async def put(self, response: Json, history: bytes) -> None:
        await self._records.store_response(response["id"], StoredResponse(msgspec.json.encode(response), history))

    async def get(self, response_id: str, with_history: bool = False) -> StoredResponse:
        stored = await self._records.find_response(response_id, with_history)
        if stored is None:
            raise _not_stored(response_id)
        return stored

    async def delete(self, response_id: str) -> None:
        if not await self._records.delete_response(response_id):
            raise _not_stored(response_id)


class StoreReader:
    """A store as a parser sees it, from its thread. `loop` is the store's."""

    def __init__(self, store: ResponseStore, loop: asyncio.AbstractEventLoop) -> None:
        self.store = store
        self._loop = loop

    def conversation(self, response_id: str) -> list[Item]:
        """All the items that led to a response, and then its output."""
        stored = self._get(response_id, with_history=True)
        return [*msgspec.json.decode(stored.history, type=list[Item]), *_output_of(stored).values()]

    def item(self, item_id: str) -> Item:
        output = _output_of(self._get(_response_id_of(item_id), with_history=False))
        if item_id not in output:
            raise NotFoundError(f"no stored response has the item {item_id[:100]!r}")
        return output[item_id]

    def _get(self, response_id: str, with_history: bool) -> StoredResponse:
        return asyncio.run_coroutine_threadsafe(self.store.get(response_id, with_history), self._loop).result()


def history_of(items: Sequence[Item]) -> bytes:
    """A response keeps all the items that led to it, so that it does not depend on earlier ones staying stored."""
    return msgspec.json.encode(items)


def new_response_id(log_id: str) -> str:
    """Whoever knows a response's id can read its text, so the log has only the start of it."""
    return log_id + secrets.token_hex(12)


def item_id_of(response_id: str, prefix: str, index: int) -> str:
    """An item's id holds its response's, so the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def _response_id_of(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


def _output_of(stored: StoredResponse) -> dict[str, Item]:
    """The items by id."""
    return {item["id"]: msgspec.convert(item, Item) for item in msgspec.json.decode(stored.body, type=_Body).output}


def _not_stored(response_id: str) -> NotFoundError:
    return NotFoundError(
        f"the response {response_id[:100]!r} is not stored: only recent ones are kept, until a restart, "
        "and none with `store: false`. Send the whole conversation as `input`"
    )
