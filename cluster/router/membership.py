"""Which workers are in the cluster, and in which role. A worker that has been removed never joins again."""

from collections.abc import Iterable

from ...engine.config import PoolSizes, Timeouts, num_prefill_workers
from ...engine.step import WorkerId
from ...transfer.fetch.coordinator import Send
from ..messages import Hello, RemovePeer
from .worker_state import Role, WorkerState

_FIRST_TO_PREFILL = [Role.PREFILL, Role.COLOCATED, Role.DECODE]


class Membership:
    def __init__(self, timeouts: Timeouts, send: Send) -> None:
        self.workers: dict[WorkerId, WorkerState] = {}
        self.removed: dict[WorkerId, str] = {}  # with the reason; the supervisor stops these
        self._timeouts = timeouts
        self._send = send

    def join(self, hello: Hello) -> None:
        assert hello.worker_id not in self.removed
        self.workers[hello.worker_id] = WorkerState(hello, self._timeouts)
        self._remove_earlier_peers()

    def remove(self, worker: WorkerState, reason: str) -> None:
        self.removed[worker.id] = reason
        del self.workers[worker.id]
        for peer in self.workers.values():
            peer.earlier_peers.pop(worker.id, None)
            self._send(peer.id, RemovePeer(worker.endpoint))

    def bar(self, worker_ids: Iterable[WorkerId], reason: str) -> None:
        """Count as removed workers that are not here, such as one that died together with the last router."""
        for worker_id in worker_ids:
            assert worker_id not in self.workers
            self.removed.setdefault(worker_id, reason)
        self._remove_earlier_peers()

    def _remove_earlier_peers(self) -> None:
        for worker in self.workers.values():
            for peer_id in [peer_id for peer_id in worker.earlier_peers if peer_id in self.removed]:
                self._send(worker.id, RemovePeer(worker.earlier_peers.pop(peer_id)))

    def check_health(self) -> dict[WorkerId, str]:
        """Call every `TICK_S`. Returns the workers that should be given up, with the reason."""
        reasons = {worker.id: worker.health.tick() for worker in self.workers.values()}
        return {worker_id: reason for worker_id, reason in reasons.items() if reason is not None}

    def assign_roles(self, ratio: str | None, wanted: PoolSizes) -> None:
        """A pool's workers have its role. Without pools the ratio is applied, changing as few roles as possible.

        With either role gone the survivors become colocated, so the cluster serves on.
        """
        staying = self._drain_surplus(wanted)
        if None not in wanted:
            has_both = len({worker.pool_name for worker in staying}) > 1
            for worker in staying:
                worker.role = Role(worker.pool_name) if worker.pool_name and has_both else Role.COLOCATED
            return

        staying.sort(key=lambda worker: (_FIRST_TO_PREFILL.index(worker.role), len(worker.decode_ms)))
        num_prefill = num_prefill_workers(ratio, len(staying))
        for worker in staying[:num_prefill]:
            worker.role = Role.PREFILL
        for worker in staying[num_prefill:]:
            worker.role = Role.DECODE if num_prefill else Role.COLOCATED

    def _drain_surplus(self, wanted: PoolSizes) -> list[WorkerState]:
        """Returns the workers that stay. If too few are left, one that was draining does."""
        num_places = dict(wanted)
        by_seniority = sorted(self.workers.values(), key=lambda worker: (worker.draining, worker.id))
        for worker in by_seniority:
            worker.draining = num_places[worker.pool_name] <= 0
            num_places[worker.pool_name] -= 1
        return [worker for worker in by_seniority if not worker.draining]
