"""Which adapters are served, and which of them each worker holds. A request goes only to workers that hold its own.

    proposed --every worker holds it--> served --removed or replaced--> retired --unused for a while--> dropped

Every worker is asked to hold all but the dropped ones. Workers read them while they serve, so one that has just joined
holds none yet, and one that finds an adapter's file changed or gone serves on without it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import count

from ...engine.errors import UnavailableError
from ...engine.model.adapters.adapter import Adapter
from ...engine.step import WorkerId
from ...transfer.fetch.coordinator import Send
from ..messages import AdaptersHeld, HoldAdapters
from .health import TICK_S
from .request_state import RequestState
from .worker_state import WorkerState

# A request is given its digest while it is parsed, and a beam search has no request here between two of its steps.
_LINGER_S = 5.0
# One death may be chance. With more, the proposed adapters are the likely cause, as when they do not fit in memory.
_MAX_DEATHS = 2


@dataclass
class _Retired:
    adapter: Adapter
    unused_s: float = 0.0


class Adapters:
    def __init__(
        self, served: Mapping[str, Adapter], workers: Mapping[WorkerId, WorkerState], send: Send, first_number: int
    ) -> None:
        # Both are by name, and are replaced, never changed.
        self.served = served
        self.digests = _digests_of(served)
        self._proposed: Mapping[str, Adapter] = {}
        self._retired: dict[str, _Retired] = {}  # by digest
        self._num_deaths = 0  # of workers that were loading, since the proposal
        self._workers = workers
        self._send = send
        self._numbers = count(first_number)

    # Changing what is served.

    def propose(self, adapters: Mapping[str, Adapter]) -> None:
        """Have the workers load these too. One that has failed to load any adapter tries it again."""
        self._proposed = adapters
        self._num_deaths = 0
        self._ask_all()

    def accept(self) -> None:
        """Serve the proposed adapters, and no others."""
        for adapter in self.served.values():
            self._retired[adapter.digest] = _Retired(adapter)
        self.served = self._proposed
        self.digests = _digests_of(self.served)
        self._proposed = {}
        for digest in self.digests.values():
            self._retired.pop(digest, None)

    def withdraw(self) -> None:
        self._proposed = {}
        self._ask_all()

    def are_held(self, adapters: Mapping[str, Adapter]) -> bool:
        """Whether every worker holds them all. With no worker, nothing shows that they can be loaded."""
        digests = {adapter.digest for adapter in adapters.values()}
        if digests and not self._workers:
            return False
        return all(digests <= worker.adapters for worker in self._workers.values())

    def obstacle(self, adapters: Mapping[str, Adapter]) -> str | None:
        """Why they will not all be held, however long one waits."""
        if self._proposed and self._num_deaths >= _MAX_DEATHS:
            return f"{self._num_deaths} workers died while loading the adapters, which may not fit in their memory"
        for name, adapter in adapters.items():
            for worker in self._workers.values():
                if adapter.digest in worker.adapter_failures:
                    cause = worker.adapter_failures[adapter.digest]
                    return f"worker {worker.id} cannot load the adapter {name!r}: {cause}"
        return None

    # Requests.

    def admit(self, digest: str) -> None:
        """Raise UnavailableError unless a request can have this adapter. Once let in, it keeps the adapter held."""
        if digest in self._retired:
            self._retired[digest].unused_s = 0.0
        elif digest not in self.digests.values():
            raise UnavailableError("the request's adapter has just been removed or replaced: send it again")
        error = self.why_unrunnable(digest)
        if error is not None:
            raise UnavailableError(error)

    def why_unrunnable(self, digest: str) -> str | None:
        """None unless every worker that takes requests has failed to load the adapter."""
        causes = [worker.adapter_failures.get(digest) for worker in self._workers.values() if not worker.draining]
        if not causes or None in causes:
            return None
        return f"no worker can load this adapter ({causes[0]}): apply `adapters` again"

    def tick(self, requests: Iterable[RequestState]) -> None:
        """Call every `TICK_S`, with all that are queued or running."""
        if not self._retired:
            return
        in_use = {state.request.adapter for state in requests}
        for digest, retired in self._retired.items():
            retired.unused_s = 0.0 if digest in in_use else retired.unused_s + TICK_S
        kept = {digest: retired for digest, retired in self._retired.items() if retired.unused_s < _LINGER_S}
        if len(kept) < len(self._retired):
            self._retired = kept
            self._ask_all()

    # Workers.

    def joined(self, worker: WorkerState) -> None:
        if self._wanted():
            self._ask(worker)

    def lost(self, worker: WorkerState) -> None:
        if worker.awaited_adapters is not None:
            self._num_deaths += 1

    def held(self, worker: WorkerState, answer: AdaptersHeld) -> None:
        """Only the answer to the latest command counts: after an earlier one, the worker may yet drop an adapter."""
        if answer.number == worker.awaited_adapters:
            worker.awaited_adapters = None
            worker.adapters = frozenset(answer.digests)
            worker.adapter_failures = answer.failures

    def _ask_all(self) -> None:
        for worker in self._workers.values():
            self._ask(worker)

    def _ask(self, worker: WorkerState) -> None:
        wanted = self._wanted()
        worker.awaited_adapters = next(self._numbers)
        worker.adapters = worker.adapters.intersection(wanted)
        worker.adapter_failures = {}
        self._send(worker.id, HoldAdapters(worker.awaited_adapters, tuple(wanted.values())))

    def _wanted(self) -> dict[str, Adapter]:
        """By digest. Where the same content has two places, the one that was opened last counts."""
        retired = [each.adapter for each in self._retired.values()]
        return {adapter.digest: adapter for adapter in (*retired, *self.served.values(), *self._proposed.values())}


def _digests_of(adapters: Mapping[str, Adapter]) -> dict[str, str]:
    return {name: adapter.digest for name, adapter in adapters.items()}
