"""A sequence's block table: which block of the pool has the KV of each position."""

from dataclasses import dataclass
from typing import NamedTuple

from ..step import BlockId

NOT_HELD = BlockId(0)  # stands in a table for each skipped block


class BlockCopy(NamedTuple):
    source: BlockId
    target: BlockId


@dataclass
class BlockTable:
    """Only `BlockManager` reads or changes one."""

    blocks: list[BlockId]  # by place, as window.py counts them
    skipped: range  # the indices that have left the window
    spare: list[BlockId]  # the full group's later entries, the last first, while sliding groups keep the table short
    state: list[BlockId]  # of its recurrent state, which it shares with nobody
    snapshots: list[int]  # the positions at which that is to be cached, in rising order
    pending_copies: tuple[BlockCopy, ...] = ()  # of a fork's tail or a snapshot, which the sequence's next step makes
