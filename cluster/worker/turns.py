"""Keeps steps and transfers apart, on a worker whose steps use NCCL too.

Two communicators on one GPU can deadlock unless all GPUs launch on them in one order. So a transfer begins between two
steps, on all ranks, and the next step waits for its end. The end that is there first then waits out the other's step.
That should be the one that only prefills, whose steps are long and which keeps no stream waiting. So it lets a fetch
go ahead only between steps, and then stays there:

    prefill worker   [ chunk         ] Pinned ....... [transfer] [ chunk         ]
    decode worker    [step][step][step][step][step]   [transfer] [step][step]
"""

from ...engine.scheduling.queues import SequenceQueues
from ...transfer.fetch.fetcher import Fetcher
from ...transfer.fetch.messages import FetchEvent


class Turns:
    def __init__(self, fetcher: Fetcher, queues: SequenceQueues) -> None:
        self._fetcher = fetcher
        self._queues = queues
        self._unsent: list[FetchEvent] = []

    @property
    def may_step(self) -> bool:
        if self._fetcher.transferring:
            return False
        return not (self._fetcher.awaits_router and self._only_prefills())

    def hold(self, event: FetchEvent) -> None:
        """Keep the worker's word on a fetch until the router may hear it."""
        self._unsent.append(event)

    def take_events(self, is_stepping: bool) -> list[FetchEvent]:
        if is_stepping and self._only_prefills():
            return []
        events, self._unsent = self._unsent, []
        return events

    def router_lost(self) -> None:
        self._unsent.clear()

    def _only_prefills(self) -> bool:
        return not self._queues.decode and all(sequence.handoff is None for sequence in self._queues.fetching)
