"""What a worker knows of the processors that its steps run on, which on a CPU it may share with its neighbours."""

import time
from typing import Protocol

from .placement import Relay


class Cores(Protocol):
    """Only the thread that runs the steps calls it."""

    def clock_s(self) -> float:
        """Core time, which steps are timed by: a step takes as long by it as it would have on all of the cores."""

    def part(self) -> float:
        """The part of the cores that a step would get now."""

    def hold(self, duration_ms: float) -> None:
        """Keep that part for the next step, for at most this long, even if a neighbour wakes."""


class OwnCores:
    """A GPU, or cores that nobody shares."""

    def clock_s(self) -> float:
        return time.perf_counter()

    def part(self) -> float:
        return 1.0

    def hold(self, duration_ms: float) -> None:
        pass


class StageCores(OwnCores):
    """Those of a worker's last stage. Its clock stands still while it waits for the stage before."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay

    def clock_s(self) -> float:
        return super().clock_s() - self._relay.waited_s
