"""What a worker's leader (rank 0) and its followers say to each other, over one connection each."""

from msgspec import Struct, msgpack

from ...engine.kv.keys import BlockKey
from ...engine.model.adapters.adapter import Adapter
from ...engine.step import StepPlan
from ...transfer.fetch.link import Endpoint, Transfer
from ...transfer.fetch.messages import Message
from ...transfer.fetch.tier import Tier, TierOp, TierResult
from ..messages import RemovePeer

# From the leader.


class RunStep(Message, frozen=True):
    plan: StepPlan


class StartShardTransfer(Message, frozen=True):
    transfer: Transfer  # its peer is one rank of the other worker. A rank may get several for one transfer


class ReadAdapters(Message, frozen=True):
    number: int
    adapters: tuple[Adapter, ...]


class UseAdapters(Message, frozen=True):
    digests: tuple[str, ...]


LeaderCommand = RunStep | StartShardTransfer | RemovePeer | ReadAdapters | UseAdapters | TierOp

# From a follower.


class RankHello(Struct, frozen=True):
    """A follower's first message, once it has loaded."""

    endpoint: Endpoint
    tier_contents: dict[Tier, list[BlockKey]]


class TransferEnded(Message, frozen=True):
    number: int
    error: str | None


class TierOpEnded(Message, frozen=True):
    result: TierResult


class AdaptersRead(Message, frozen=True):
    number: int
    failures: dict[str, str]


FollowerEvent = TransferEnded | TierOpEnded | AdaptersRead

decode_leader_command = msgpack.Decoder(LeaderCommand).decode
decode_follower_event = msgpack.Decoder(FollowerEvent).decode
