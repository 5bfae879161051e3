"""The accepting end of a connection from `connection.dial`, on an event loop."""

import asyncio
import hmac
from abc import ABC, abstractmethod
from typing import cast

from msgspec import msgpack

from .framing import Frames

_SECRET_S = 10.0  # a peer gives the secret as soon as it has connected, and dials again if it is cut off


class GuardedProtocol(asyncio.Protocol, ABC):
    """Nothing is decoded until the peer has given the secret."""

    # asyncio supplies the transport only after construction, in `connection_made`.
    transport: asyncio.Transport
    _secret_timer: asyncio.TimerHandle

    def __init__(self, secret: bytes) -> None:
        self._encoded_secret = msgpack.encode(secret)
        self._frames = Frames(trusted=False)

    @abstractmethod
    def message_received(self, body: bytearray) -> None:
        """Take one message after the secret, still encoded."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._secret_timer = asyncio.get_running_loop().call_later(_SECRET_S, self.transport.abort)

    def data_received(self, data: bytes) -> None:
        try:
            for body in self._frames.feed(data):
                if self.transport.is_closing():
                    return
                if self._frames.trusted:
                    self.message_received(body)
                else:
                    self._authenticate(body)
        except ConnectionError:  # too long a message from a stranger
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._secret_timer.cancel()

    def _authenticate(self, body: bytearray) -> None:
        if hmac.compare_digest(body, self._encoded_secret):
            self._frames.trusted = True
            self._secret_timer.cancel()
        else:
            self.transport.abort()
