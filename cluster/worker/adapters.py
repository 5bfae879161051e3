"""Changes the adapters that a worker holds, while it serves.

    HoldAdapters --> every rank reads, on a thread of its own --> every rank's runner takes them, between two steps

Changes are made one at a time and in order, so a rank never reads for one while its runner takes another.
"""

import threading
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from ...engine.model.adapters.adapter import Adapter
from ...engine.model.factors import AdapterWeights
from ..messages import AdaptersHeld, HoldAdapters

Failures = dict[str, str]  # why an adapter could not be read, by its digest
OnRead = Callable[[int, Failures], None]


class AdapterHolder(Protocol):
    """A rank, or all of a worker's ranks together."""

    def read_adapters(self, number: int, adapters: Sequence[Adapter], on_read: OnRead) -> None:
        """Return at once. `on_read` is called with the number, on another thread."""

    def use_adapters(self, digests: Collection[str]) -> None:
        """Keep just these, which have been read. Call it on the thread that runs steps, with no step in flight."""


class RankAdapters:
    """An `AdapterHolder` for one rank."""

    def __init__(
        self, read: Callable[[Adapter], AdapterWeights], install: Callable[[Mapping[str, AdapterWeights]], None]
    ) -> None:
        self._read = read
        self._install = install  # into the runner, in place of all that it has
        self._weights: dict[str, AdapterWeights] = {}
        self._installed: set[str] = set()

    def read_adapters(self, number: int, adapters: Sequence[Adapter], on_read: OnRead) -> None:
        def read_all() -> None:
            on_read(number, self._read_missing(adapters))

        threading.Thread(target=read_all, name="adapters", daemon=True).start()

    def use_adapters(self, digests: Collection[str]) -> None:
        self._weights = {digest: self._weights[digest] for digest in digests}
        if self._weights.keys() != self._installed:
            self._install(self._weights.copy())
            self._installed = set(digests)

    def _read_missing(self, adapters: Sequence[Adapter]) -> Failures:
        failures = {}
        for adapter in adapters:
            if adapter.digest in self._weights:
                continue
            try:
                self._weights[adapter.digest] = self._read(adapter)
            except Exception as error:  # whatever it is, the router waits for an answer
                failures[adapter.digest] = str(error) or type(error).__name__
        return failures


class AdapterChanges:
    """The router's commands that a worker has yet to answer. Its methods are called under the driver's lock."""

    def __init__(self, holder: AdapterHolder, changed: threading.Condition) -> None:
        self.due: AdaptersHeld | None = None  # the change that has been read, and waits for a gap between steps
        self._holder = holder
        self._changed = changed
        self._commands: deque[HoldAdapters] = deque()

    def add(self, command: HoldAdapters) -> None:
        self._commands.append(command)
        if len(self._commands) == 1:
            self._read_next()

    def finish(self) -> None:
        """The runners have taken the change that was due."""
        self.due = None
        self._commands.popleft()
        if self._commands:
            self._read_next()

    def _read_next(self) -> None:
        command = self._commands[0]
        self._holder.read_adapters(command.number, command.adapters, self._on_read)

    def _on_read(self, number: int, failures: Failures) -> None:
        with self._changed:
            digests = tuple(adapter.digest for adapter in self._commands[0].adapters if adapter.digest not in failures)
            self.due = AdaptersHeld(number, digests, failures)
            self._changed.notify()
