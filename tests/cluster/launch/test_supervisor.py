"""The wait for the first workers to join, against views that real processes give only by a race."""

import asyncio
from pathlib import Path

import pytest

from kvbaton.cluster.launch.actors import WorkerActors
from kvbaton.cluster.launch.head_handle import HeadSpec
from kvbaton.cluster.launch.supervisor import Supervisor
from kvbaton.cluster.router.driver import ClusterView
from kvbaton.engine.config import Config
from kvbaton.engine.errors import StartError
from kvbaton.transfer.io.connection import Address

CONFIG = Config.parse({"model": "tiny", "workers": 2, "timeouts": {"step_s": 1}})


class ScriptedHead:
    spec = HeadSpec(CONFIG, Address("127.0.0.1", 0, b""), Address("127.0.0.1", 0, b""), Path())

    def __init__(self, removed):
        self.removed = frozenset(removed)
        self.num_views = 0

    async def view(self, retired):
        await asyncio.sleep(0)
        self.num_views += 1
        assert self.num_views < 1000, "the wait has no end"
        return ClusterView(CONFIG, {None: 2}, frozenset({0}), self.removed)


class SilentWorker(WorkerActors):
    """It has no actors, so `serve` neither returns nor raises."""

    async def serve(self, key_root, router):
        self._serving_since_s = 0.0
        await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("removed", "error", "num_views"),
    [({1}, "the router gave up worker 1", 1), ((), "worker 1 did not reach the router at 127.0.0.1", 31)],
)
def test_a_worker_that_will_never_join_fails_the_start(removed, error, num_views):
    head = ScriptedHead(removed)

    async def start():
        workers = [SilentWorker(worker_id, None, CONFIG.timeouts) for worker_id in range(2)]
        await Supervisor(head, None, workers, {None: b""}).wait_until_joined()

    with pytest.raises(StartError, match=error):
        asyncio.run(start())
    assert head.num_views == num_views
