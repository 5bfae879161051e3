"""Carries residuals from one stage of a worker to the next, over TCP, so stages may be on any nodes.

The bytes are never rounded, so a cut between layers changes no bit. Under tensor parallelism every rank of a stage has
the same residuals: each sends only its share of the columns, and the next stage's ranks gather them.
"""

import contextlib
import time
from collections.abc import Iterator
from functools import partial
from typing import TypeVar

import msgspec
import torch
from torch import Tensor

from ...engine.placement import RankGroup
from ..io.connection import Connection
from ..io.executor import SerialExecutor
from ..io.waiting import LinkError

_T = TypeVar("_T")


class _Adjacent:
    """The stage on one side. Waits have no deadline: the router gives up a worker whose step does not end."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._bodies: Iterator[bytearray] = connection.bodies()
        self._sender = SerialExecutor("relay")  # so that a stage can begin its next step while this one's are unread

    def send(self, message: object) -> None:
        self._sender.submit(partial(self._send_now, message))

    def receive(self, kind: type[_T]) -> _T:
        body = next(self._bodies, None)
        if body is None:
            raise LinkError("another stage of this worker is gone")
        return msgspec.msgpack.decode(body, type=kind)

    def close(self) -> None:
        self._connection.shutdown()
        self._sender.submit(self._connection.close)
        self._sender.stop()

    def _send_now(self, message: object) -> None:
        with contextlib.suppress(OSError):  # the leader finds that the stage is gone, and ends the worker
            self._connection.send(message)


class StageRelay:
    """A `Relay`."""

    def __init__(
        self, stage: int, num_stages: int, earlier: Connection | None, later: Connection | None, group: RankGroup | None
    ) -> None:
        self.stage = stage
        self.num_stages = num_stages
        self.waited_s = 0.0
        self._earlier = None if earlier is None else _Adjacent(earlier)
        self._later = None if later is None else _Adjacent(later)
        self._group = group

    def send(self, residuals: Tensor) -> None:
        assert self._later is not None
        share = residuals.view(torch.uint8)
        if self._group is not None:
            padded = torch.nn.functional.pad(share, (0, -share.shape[1] % self._group.size))
            share = padded.chunk(self._group.size, dim=1)[self._group.rank]
        self._later.send(share.cpu().numpy().tobytes())

    def receive(self, residuals: Tensor) -> None:
        assert self._earlier is not None
        began_s = time.perf_counter()
        data = self._earlier.receive(bytearray)
        self.waited_s += time.perf_counter() - began_s
        received = torch.frombuffer(data, dtype=torch.uint8).view(len(residuals), -1).to(residuals.device)
        if self._group is not None:
            received = self._group.all_gather(received)
        target = residuals.view(torch.uint8)
        target.copy_(received[:, : target.shape[1]])

    def least(self, value: int) -> int:
        """The least so far goes on to the last stage, and the least of all comes back."""
        if self._earlier is not None:
            value = min(value, self._earlier.receive(int))
        if self._later is not None:
            self._later.send(value)
            value = self._later.receive(int)
        if self._earlier is not None:
            self._earlier.send(value)
        return value

    def close(self) -> None:
        for adjacent in filter(None, (self._earlier, self._later)):
            adjacent.close()
