"""The plain data of jobs: a job's counts, and an item on its way from an uploaded line to a stored result."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from ..server.json_body import Json

JobState = Literal["uploading", "running", "done", "cancelled"]


@dataclass(frozen=True)
class Job:
    """After `id` and `adapters`, the fields are the columns of the `job` table, in their order."""

    id: str
    adapters: Mapping[str, str]  # for each name that its items have used, the digest that the first of them got
    seed: int  # random, so it also tells a job from a deleted one that had the same id
    created: float
    model: str
    identity: str  # of the model's files: see `identity.py`
    state: JobState
    num_lines: int  # blank ones included
    num_items: int
    num_succeeded: int
    num_failed: int


@dataclass(frozen=True)
class UploadedLine:
    """A line that is not blank."""

    number: int  # in the file, from 1
    raw: bytes
    item_id: bytes  # JSON
    prompt: bytes  # equal prefixes here make equal prefixes in tokens


@dataclass(frozen=True)
class Item:
    """A stored line that has no result yet."""

    rank: bytes  # its place in the queue: see `order.py`
    position: int  # among the job's items, from 0
    raw: bytes
    earlier_line_with_id: int | None = None  # looked for only in a batch, whose ids must differ


@dataclass(frozen=True)
class ItemResult:
    item: Item
    content: Json  # the error if it failed, or else the response
    failed: bool
