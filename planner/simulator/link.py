"""One simulated worker's link. It carries one transfer at a time, once that is first in line at both ends."""

from collections import deque
from collections.abc import Callable

from ...transfer.fetch.link import Transfer
from .clock import Clock
from .machine import Machine


class Link:
    def __init__(
        self, machine: Machine, clock: Clock, is_stepping: Callable[[], bool], on_end: Callable[[int], None]
    ) -> None:
        self._machine = machine
        self._clock = clock
        self._is_stepping = is_stepping
        self._on_end = on_end
        self._line: deque[tuple[Transfer, Link]] = deque()  # each with the peer's link
        self._is_busy = False

    def start(self, transfer: Transfer, peer: "Link") -> None:
        self._line.append((transfer, peer))
        self.advance()

    def advance(self) -> None:
        """Begin the next transfer, if both ends can. Call this when a step has ended, too."""
        if not self._line:
            return
        transfer, peer = self._line[0]
        if not (self._is_ready_for(transfer.number) and peer._is_ready_for(transfer.number)):
            return
        duration_ms = len(transfer.source_blocks) * max(self._machine.block_ms, peer._machine.block_ms)
        if transfer.channel == transfer.number:
            duration_ms += self._machine.connect_ms
        for end in (self, peer):
            end._is_busy = True
            self._clock.after(duration_ms, end._end)

    def _is_ready_for(self, number: int) -> bool:
        if self._is_busy or (self._machine.takes_turns and self._is_stepping()):
            return False
        return bool(self._line) and self._line[0][0].number == number

    def _end(self) -> None:
        transfer, _ = self._line.popleft()
        self._is_busy = False
        self._on_end(transfer.number)
        self.advance()
