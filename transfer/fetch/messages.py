"""The messages of one fetch from a peer. All go through the router, which is how it can number the transfers.

    receiver                 router                  source
       |---- RequestFetch ----->|                       |     the receiver has reserved its blocks
       |                        |--------- Pin -------->|
       |                        |<------- Pinned -------|     the source holds its blocks
       |<--- StartTransfer -----|---- StartTransfer --->|     the link copies
       |---- TransferDone ----->|<--- TransferDone -----|
       |<---- FinishFetch ------|----- FinishFetch ---->|     both let go; the receiver keeps what landed

`FinishFetch` can come at any point, with nothing landed. That is how a fetch fails.

`Connect` and `Connected` belong to no fetch: they open a pair's channel in advance, by a transfer of no blocks.
"""

from typing import NamedTuple

from msgspec import Struct

from ...engine.kv.keys import BlockKey
from ...engine.step import BlockId, SequenceId, WorkerId
from .link import Transfer


class CopyId(NamedTuple):
    """Names a fetch at both of its ends, or a save to a tier."""

    worker: WorkerId  # that began it: the receiver, for a fetch
    serial: int


class Message(Struct, frozen=True, tag=True, array_like=True):
    """Anything that passes between the router and a worker."""


class RequestFetch(Message, frozen=True):
    fetch_id: CopyId
    source: WorkerId
    keys: tuple[BlockKey, ...]
    blocks: tuple[BlockId, ...]
    sequence_id: SequenceId | None  # only says whose trace counts the blocks; a replica has none


class Pin(Message, frozen=True):
    fetch_id: CopyId
    keys: tuple[BlockKey, ...]


class Pinned(Message, frozen=True):
    fetch_id: CopyId
    blocks: tuple[BlockId, ...]  # for as many of the leading keys as are still cached


class StartTransfer(Message, frozen=True):
    fetch_id: CopyId
    peer_id: WorkerId
    transfer: Transfer


class TransferDone(Message, frozen=True):
    fetch_id: CopyId
    error: str | None


class FinishFetch(Message, frozen=True):
    fetch_id: CopyId
    num_landed: int


class Connect(Message, frozen=True):
    peer_id: WorkerId
    transfer: Transfer


class Connected(Message, frozen=True):
    number: int  # of the transfer
    error: str | None


FetchEvent = RequestFetch | Pinned | TransferDone | Connected
FetchCommand = Pin | StartTransfer | FinishFetch | Connect
