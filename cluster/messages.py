"""What the router and a worker say to each other, over one ordered connection. Fetches add their own messages.

A worker opens with `Hello` and then sends reports; the router sends lists of commands. A sequence id names one attempt
at a request. A replay has a new one, so whatever arrives late is simply ignored.
"""

from typing import cast

from msgspec import Struct, field, msgpack

from ..engine.config import PoolName, Slo
from ..engine.kv.keys import BlockKey
from ..engine.model.adapters.adapter import Adapter
from ..engine.request import Request, Update
from ..engine.scheduling.cost import StepCost
from ..engine.scheduling.sequence import PeerPrefix, Priority
from ..engine.scheduling.stage import StagePlan
from ..engine.step import RunnerInfo, SequenceId, WorkerId
from ..transfer.fetch.link import Endpoint
from ..transfer.fetch.messages import Connect, FetchCommand, FetchEvent, Message, StartTransfer
from ..transfer.fetch.tier import Tier
from ..transfer.fetch.tier_index import TierStats

# From the router.


class Prefill(Message, frozen=True):
    """Compute the prompt and sample a token. Then decode, or with `hands_off` keep the blocks until `Release`."""

    sequence_id: SequenceId
    request: Request
    priority: Priority
    hands_off: bool
    peer_prefix: PeerPrefix | None = None
    stage: StagePlan | None = None  # makes it part of a pipeline, of which only the last stage samples


class AdvanceStage(Message, frozen=True):
    """How many blocks the stages before and after this one have computed."""

    sequence_id: SequenceId
    num_announced: int
    num_taken: int


class StopStage(Message, frozen=True):
    """The pipeline is over: its last stage is to compute the rest of the prompt alone."""

    sequence_id: SequenceId


class Receive(Message, frozen=True):
    """The source has admitted this prompt: fetch its blocks as they are announced, then decode."""

    sequence_id: SequenceId
    request: Request
    priority: Priority
    source: WorkerId


class Announce(Message, frozen=True):
    """A handoff's source has computed this many tokens. With the last of them comes the token that it sampled."""

    sequence_id: SequenceId
    num_tokens: int
    next_token: int | None


class Release(Message, frozen=True):
    """Let go of whatever is held for the sequence, in any status."""

    sequence_id: SequenceId


class Replicate(Message, frozen=True):
    """Fetch these blocks into the cache, if nothing else needs the room. There is no answer."""

    source: WorkerId
    keys: tuple[BlockKey, ...]


class RemovePeer(Message, frozen=True):
    """Another worker is gone for good, so the links can unmap its pool."""

    peer: Endpoint


class Ping(Message, frozen=True):
    """Asks for a `Heartbeat`, and carries the settings that can change live."""

    ttft_ms: float
    gap_ms: float

    @property
    def slo(self) -> Slo:
        return Slo(ttft_ms=self.ttft_ms, gap_ms=self.gap_ms)


Command = (
    Prefill | AdvanceStage | StopStage | Receive | Announce | Release | Replicate | RemovePeer | Ping | FetchCommand
)

LinkCommand = StartTransfer | Connect | RemovePeer  # those that the links have to hear of too


class HoldAdapters(Message, frozen=True):
    """Hold these adapters and no others. It is for the worker's driver, as no decision of a worker's depends on it."""

    number: int
    adapters: tuple[Adapter, ...]


# From a worker.


class Admitted(Message, frozen=True):
    """The prompt has its blocks and its cached prefix, and is ready to be computed."""

    sequence_id: SequenceId
    num_cached_tokens: int


class Computed(Message, frozen=True):
    """A chunk of the prompt is done, but not the last."""

    sequence_id: SequenceId
    num_tokens: int


class Produced(Message, frozen=True):
    sequence_id: SequenceId
    update: Update


class Decoded(Message, frozen=True):
    """A run of `Produced` whose updates are tokens and nothing else, such as most of a decode step's."""

    sequence_ids: list[SequenceId]
    token_ids: list[int]


class Received(Message, frozen=True):
    """The handoff is over, and its source is no longer needed."""

    sequence_id: SequenceId
    complete: bool  # if not, this worker computes what it could not fetch


class StageFailed(Message, frozen=True):
    """A stage lacks room for its residuals, or could not fetch from the stage before."""

    sequence_id: SequenceId


class Heartbeat(Message, frozen=True):
    """Counters that tell a slow worker from a stuck one, and the worker's latest costs."""

    num_steps: int
    stepping: bool
    num_transfers: int
    transferring: bool
    cost: StepCost
    tier_block_ms: float  # to load one


class AdaptersHeld(Message, frozen=True):
    """Answers the `HoldAdapters` of that number, once every rank's runner has the adapters."""

    number: int
    digests: tuple[str, ...]
    failures: dict[str, str]  # why each of the others could not be read


SequenceEvent = Admitted | Computed | Produced | Received
Event = SequenceEvent | Decoded | StageFailed | Heartbeat | AdaptersHeld | FetchEvent


def pack(events: list[Event]) -> list[Event]:
    """The same events in the same order, with `Decoded` wherever it can stand in."""
    packed: list[Event] = []
    for event in events:
        if not isinstance(event, Produced) or not event.update.is_bare:
            packed.append(event)
            continue
        run = packed[-1] if packed else None
        if not isinstance(run, Decoded):
            run = Decoded([], [])
            packed.append(run)
        run.sequence_ids.append(event.sequence_id)
        run.token_ids.append(cast(int, event.update.token_id))
    return packed


class WorkerStats(Struct, frozen=True, array_like=True):
    num_running: int = 0
    num_waiting: int = 0
    num_used_blocks: int = 0
    num_cached_blocks: int = 0
    num_preemptions: int = 0
    tiers: dict[Tier, TierStats] = field(default_factory=dict)
    in_long_step: bool = False  # it was planned with no stream here, so one that comes now may wait for it
    num_overflow_blocks: int = 0  # in use


class Report(Struct, frozen=True, array_like=True):
    """All that a worker has to say at one moment, such as the end of a step."""

    events: list[Event]
    stats: WorkerStats
    stored: list[BlockKey]  # in the pool
    evicted: list[BlockKey]  # from the pool
    saved: list[BlockKey]  # to a tier
    lost: list[BlockKey]  # by the last tier that had it


class Hello(Struct, frozen=True):
    """A worker's first message to a router. It holds no request, but may bring a warm cache."""

    worker_id: WorkerId
    pid: int
    endpoint: Endpoint
    info: RunnerInfo
    key_root: bytes  # the same on every worker of a cluster
    cost: StepCost
    keys: list[BlockKey]
    tier_keys: list[BlockKey] = field(default_factory=list)
    peers: dict[WorkerId, Endpoint] = field(default_factory=dict)  # that its links know, from under an earlier router
    pool_name: PoolName | None = None


decode_hello = msgpack.Decoder(Hello).decode
decode_report = msgpack.Decoder(Report).decode
decode_commands = msgpack.Decoder(list[Command | HoldAdapters]).decode
