"""Tensor parallelism: makes a worker's ranks look like one runner with one set of links.

Rank 0 has the scheduler. It sends the followers every plan and transfer, in the order that it issues them itself. Each
rank moves its own shard, with the same rank of the peer, and a transfer has ended once it has on all of them.
"""

import contextlib
import hmac
import socket
import threading
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from ..engine.request import Sampling
from ..engine.step import Draw, RowResult, Runner, StepPlan
from ..transfer.link import Endpoint, Links, OnEnd, Transfer
from ..transfer.messages import Message
from . import wire
from .messages import Forget

_ANY_DRAW = Draw(Sampling(), 0)  # followers do not sample, so they are spared grammars and histories


class _Step(Message, frozen=True):
    plan: StepPlan


class _Start(Message, frozen=True):
    transfer: Transfer


_decode_order = msgspec.msgpack.Decoder(_Step | _Start | Forget).decode
_decode_greeting = msgspec.msgpack.Decoder(tuple[int, Endpoint]).decode
_decode_end = msgspec.msgpack.Decoder(tuple[int, str | None]).decode


def gather(listener: socket.socket, secret: bytes, num_followers: int) -> list[tuple[socket.socket, Endpoint]]:
    """Wait for the followers to connect, and return them in the order of rank."""
    joined: dict[int, tuple[socket.socket, Endpoint]] = {}
    while len(joined) < num_followers:
        connection, _ = listener.accept()
        if not hmac.compare_digest(connection.recv(len(secret), socket.MSG_WAITALL), secret):
            connection.close()
            continue
        wire.send_at_once(connection)
        rank, endpoint = _decode_greeting(next(wire.receive(connection)))
        joined[rank] = connection, endpoint
    return [joined[rank] for rank in sorted(joined)]


class Leader:
    """Rank 0's `Runner`, and after `open_links` its `Links`. There may be no followers."""

    def __init__(self, runner: Runner, followers: list[tuple[socket.socket, Endpoint]]) -> None:
        self.info = runner.info
        self._runner = runner
        self._followers = [connection for connection, _ in followers]
        self._endpoints = tuple(endpoint for _, endpoint in followers)
        self._errors: dict[int, list[str | None]] = {}  # by transfer, one for each rank that has ended it
        self._lock = threading.Lock()

    def open_links(self, open_own: Callable[[OnEnd], Links], on_end: OnEnd, on_loss: Callable[[], None]) -> None:
        """`on_loss` is called if a follower ever goes."""
        self._on_end = on_end
        self._links = open_own(self._transfer_ended)
        self.endpoint = replace(self._links.endpoint, followers=self._endpoints)
        for follower in self._followers:
            threading.Thread(target=self._listen, args=(follower, on_loss), name="follower", daemon=True).start()

    def launch(self, plan: StepPlan) -> None:
        if self._followers:
            rows = tuple(replace(row, draw=row.draw and _ANY_DRAW) for row in plan.rows)
            data = wire.frame(_Step(StepPlan(rows, copies=plan.copies)))
            for follower in self._followers:
                follower.sendall(data)
        self._runner.launch(plan)

    def collect(self) -> list[RowResult]:
        """The followers are done with their KV too: the step's last collective comes after that."""
        return self._runner.collect()

    def start(self, transfer: Transfer) -> None:
        for follower, peer in zip(self._followers, transfer.peer.followers, strict=True):
            follower.sendall(wire.frame(_Start(replace(transfer, peer=peer))))
        self._links.start(transfer)

    def forget(self, peer: Endpoint) -> None:
        for follower, rank in zip(self._followers, peer.followers, strict=True):
            follower.sendall(wire.frame(Forget(rank)))
        self._links.forget(peer)

    def close(self) -> None:
        for follower in self._followers:
            with contextlib.suppress(OSError):
                follower.shutdown(socket.SHUT_RDWR)
        self._links.close()

    def _listen(self, follower: socket.socket, on_loss: Callable[[], None]) -> None:
        with contextlib.suppress(OSError):
            for body in wire.receive(follower):
                self._transfer_ended(*_decode_end(body))
        on_loss()

    def _transfer_ended(self, number: int, error: str | None) -> None:
        with self._lock:
            errors = self._errors.setdefault(number, [])
            errors.append(error)
            if len(errors) <= len(self._followers):
                return
            del self._errors[number]
        self._on_end(number, next(filter(None, errors), None))


def follow(rank: int, runner: Runner, open_links: Callable[[OnEnd], Links], leader: wire.Address) -> None:
    """Obey rank 0 until it goes."""
    lock = threading.Lock()
    with wire.connect(leader) as connection:

        def report(number: int, error: str | None) -> None:
            with lock:
                connection.sendall(wire.frame((number, error)))

        links = open_links(report)
        connection.sendall(wire.frame((rank, links.endpoint)))
        for body in wire.receive(connection):
            match _decode_order(body):
                case _Step(plan):
                    runner.launch(plan)
                    runner.collect()
                case _Start(transfer):
                    links.start(transfer)
                case Forget(peer):
                    links.forget(peer)
        links.close()
