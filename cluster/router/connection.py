"""The router's end of a worker's connection.

A worker sends the cluster's secret, then `Hello`, then reports. The router sends lists of commands.
"""

from typing import TYPE_CHECKING

from ...engine.step import WorkerId
from ...transfer.io.protocol import GuardedProtocol
from ..messages import decode_hello, decode_report

if TYPE_CHECKING:
    from .driver import RouterDriver


class WorkerConnection(GuardedProtocol):
    def __init__(self, driver: "RouterDriver", secret: bytes) -> None:
        super().__init__(secret)
        self._driver = driver
        self._worker_id: WorkerId | None = None  # once it has joined

    def message_received(self, body: bytearray) -> None:
        if self._worker_id is None:
            self._join(body)
        else:
            self._driver.receive(self._worker_id, decode_report(body))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._worker_id is not None:
            self._driver.lose(self._worker_id)

    def _join(self, body: bytearray) -> None:
        hello = decode_hello(body)
        if self._driver.join(hello, self.transport):
            self._worker_id = hello.worker_id
        else:
            self.transport.abort()
