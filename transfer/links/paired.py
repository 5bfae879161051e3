"""The link over a two-rank communicator, for gloo and NCCL. Blocks pass through two bounded staging buffers.

A communicator matches sends to receives by order alone, so before each transfer the two ends swap a header over TCP and
go on only if they agree. That is also where an end waits for its peer: on a socket, where the wait can be called off
and the peer's death shows at once, and not inside NCCL. Any failure poisons the channel and hangs up, which poisons the
other end too. A communicator never sees the pool, and only a piece that has arrived whole is copied into it.

The buffers take turns, so that one piece is copied while the other is on its way. They hold only the part of each block
that both ends have. A new channel proves itself, by carrying known bytes each way, before it is given any KV.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import cycle

import msgspec
import torch
from torch import Tensor

from ...engine.defaults import NUM_STAGING_BUFFERS
from ..fetch.link import Endpoint, Transfer
from ..io.connection import Address, dial
from ..io.copying import Copier
from ..io.listener import Listener
from ..io.waiting import Deadline, LinkError
from .communicator import Connect
from .sliced import SlicedPool

_PROOF_BYTES = 1 << 16

_FinishPiece = Callable[[], None]
"""Waits for a piece that is on its way. Its buffer may then be given the next."""


class _Header(msgspec.Struct, frozen=True):
    number: int
    sender_rank: int
    num_blocks: int
    block_bytes: int
    blocks_per_piece: int


def _channel_secret(dialer_name: str, listener_name: str, number: int) -> bytes:
    """Endpoints' names are random, and known only within the cluster."""
    return f"{dialer_name} {listener_name} {number}".encode()


def _known_bytes(rank: int) -> Tensor:
    return torch.randint(256, (1, _PROOF_BYTES), dtype=torch.uint8, generator=torch.Generator().manual_seed(rank))


class _Channel:
    """One end of a pair's communicator. Each end dials the other, so each finds out at once if the other is dead."""

    def __init__(
        self, name: str, peer: Endpoint, number: int, listener: Listener, connect: Connect, deadline: Deadline
    ) -> None:
        self.number = number
        self.rank = 0 if name < peer.name else 1
        self.peer_rank = 1 - self.rank
        with contextlib.ExitStack() as on_failure:
            self._outgoing = dial(Address(*peer.rendezvous, _channel_secret(name, peer.name, number)), deadline)
            on_failure.callback(self._outgoing.close)
            deadline = self.watch(deadline)
            self._incoming = listener.take(_channel_secret(peer.name, name, number), deadline)
            on_failure.callback(self._incoming.close)
            self.communicator = connect(self.rank, partial(self.exchange, deadline=deadline), deadline)
            on_failure.pop_all()

    def watch(self, deadline: Deadline) -> Deadline:
        """A deadline that also ends when the peer hangs up."""
        return deadline.with_alarm(self._outgoing.hung_up)

    def exchange(self, message: bytes, deadline: Deadline) -> list[bytes]:
        """Swap messages with the peer, and return both by rank."""
        self._outgoing.send(message, deadline)
        theirs = self._incoming.receive(bytes, deadline)
        return [message, theirs] if self.rank == 0 else [theirs, message]

    def agree_on(self, ours: _Header, deadline: Deadline) -> None:
        """Wait until the peer has come to the same transfer."""
        headers = self.exchange(msgspec.msgpack.encode(ours), deadline)
        theirs = msgspec.msgpack.decode(headers[self.peer_rank], type=_Header)
        if theirs != ours:
            raise LinkError(f"the two ends are out of step: this one has {ours}, and the peer {theirs}")

    def close(self) -> None:
        self._outgoing.close()
        self._incoming.close()
        self.communicator.abort()


class PairedLink:
    """One thread runs every transfer, in the order given, and every release."""

    def __init__(
        self, name: str, pool: SlicedPool, listener: Listener, copier: Copier, connect: Connect, piece_bytes: int
    ) -> None:
        self._name = name
        self._pool = pool
        self._listener = listener
        self._copier = copier
        self._connect = connect
        self._piece_bytes = piece_bytes
        self._channels: dict[str, _Channel] = {}  # by peer: a new channel takes the place of the last
        self._poisoned: dict[str, dict[int, str]] = {}  # by peer and channel: what went wrong

    def prepare(self, transfer: Transfer) -> Callable[[Deadline], None]:
        """This end of the transfer, to run on the link's thread. After it returns or raises, no block is touched."""
        wait_for_steps = self._copier.fence()

        def run(deadline: Deadline) -> None:
            poisoned = self._poisoned.setdefault(transfer.peer.name, {})
            if transfer.channel in poisoned:
                raise LinkError(f"channel {transfer.channel} failed earlier: {poisoned[transfer.channel]}")
            try:
                deadline.check()
                self._move(transfer, self._channel(transfer, deadline), wait_for_steps, deadline)
            except Exception as error:
                poisoned[transfer.channel] = str(error)
                self._hang_up(transfer.peer.name)
                raise
            finally:
                self._copier.finish()

        return run

    def release(self, peer_name: str) -> None:
        self._poisoned.pop(peer_name, None)
        self._hang_up(peer_name)

    def release_all(self) -> None:
        for peer_name in list(self._channels):
            self.release(peer_name)

    @cached_property
    def _buffers(self) -> list[Tensor]:
        num_bytes = max(self._piece_bytes, self._pool.blocks.shape[1])
        return [self._copier.empty(1, num_bytes).view(-1) for _ in range(NUM_STAGING_BUFFERS)]

    def _channel(self, transfer: Transfer, deadline: Deadline) -> _Channel:
        peer = transfer.peer
        channel = self._channels.get(peer.name)
        if channel is None or channel.number != transfer.channel:
            self._hang_up(peer.name)
            channel = _Channel(self._name, peer, transfer.channel, self._listener, self._connect, deadline)
            self._channels[peer.name] = channel
            self._prove(channel, deadline)
        return channel

    def _prove(self, channel: _Channel, deadline: Deadline) -> None:
        sent, received = (self._copier.empty(1, _PROOF_BYTES) for _ in range(2))
        self._copier.copy(sent, [0], _known_bytes(channel.rank), [0])
        channel.communicator.transmit(channel.watch(deadline), send=sent, receive=received)()
        found = torch.empty(1, _PROOF_BYTES, dtype=torch.uint8)
        self._copier.copy(found, [0], received, [0])
        self._copier.finish()
        if not torch.equal(found, _known_bytes(channel.peer_rank)):
            raise LinkError("known bytes arrived changed, so this link cannot be trusted with KV")

    def _hang_up(self, peer_name: str) -> None:
        channel = self._channels.pop(peer_name, None)
        if channel is not None:
            channel.close()

    def _move(
        self, transfer: Transfer, channel: _Channel, wait_for_steps: Callable[[], None], deadline: Deadline
    ) -> None:
        sending = transfer.target_blocks is None
        blocks = transfer.source_blocks if transfer.target_blocks is None else transfer.target_blocks
        sender_rank = channel.rank if sending else channel.peer_rank
        common = self._pool.slice and transfer.peer.slice and self._pool.slice.overlap(transfer.peer.slice)
        block_bytes = common.num_bytes if common else self._pool.blocks.shape[1]
        header = _Header(
            transfer.number, sender_rank, len(blocks), block_bytes, max(self._piece_bytes // block_bytes, 1)
        )
        channel.agree_on(header, deadline)
        transmit = partial(channel.communicator.transmit, channel.watch(deadline))

        def send(piece: Sequence[int], staging: Tensor) -> _FinishPiece:
            SlicedPool(staging, common).copy_from(self._pool, piece, range(len(piece)), self._copier)
            return transmit(send=staging, receive=None)

        def receive(piece: Sequence[int], staging: Tensor) -> _FinishPiece:
            wait_for_arrival = transmit(send=None, receive=staging)

            def finish() -> None:
                wait_for_arrival()
                wait_for_steps()
                self._pool.copy_from(SlicedPool(staging, common), range(len(piece)), piece, self._copier)

            return finish

        self._in_pieces(blocks, header, send if sending else receive)

    def _in_pieces(
        self, blocks: Sequence[int], header: _Header, begin: Callable[[Sequence[int], Tensor], _FinishPiece]
    ) -> None:
        """Keep a piece under way in every buffer."""
        under_way: deque[_FinishPiece] = deque()
        for start, buffer in zip(range(0, len(blocks), header.blocks_per_piece), cycle(self._buffers)):
            if len(under_way) == len(self._buffers):
                under_way.popleft()()
            piece = blocks[start : start + header.blocks_per_piece]
            under_way.append(begin(piece, buffer[: len(piece) * header.block_bytes].view(len(piece), -1)))
        for finish in under_way:
            finish()
