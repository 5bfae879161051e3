"""The real routes and a real router's status, with workers that exist only as their `Hello`."""

import logging
import time

import pytest

from kvbaton.cluster.head.logs import LineHandler
from kvbaton.cluster.messages import Hello, WorkerStats
from kvbaton.cluster.router.events import EventLog
from kvbaton.cluster.router.latencies import Latencies
from kvbaton.cluster.router.load import RoleLoad
from kvbaton.cluster.router.router import Router
from kvbaton.cluster.router.status import describe
from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.engine.scheduling.cost import StepCost
from kvbaton.engine.step import RunnerInfo
from kvbaton.monitor import add_monitoring
from kvbaton.transfer.fetch.link import Endpoint
from kvbaton.transfer.fetch.tier import Tier
from kvbaton.transfer.fetch.tier_index import TierStats
from tests.checkpoints import tiny_checkpoint
from tests.server.harness import ScriptedService, Served


class WatchedService(ScriptedService):
    def reset(self, backend="cpu", **settings):
        super().reset(**{"workers": 4, "ratio": "1:3"} | settings)
        router, self._latencies = Router(self.config, 1024), Latencies()
        for worker_id in range(4):
            endpoint = Endpoint(f"pool-{worker_id}", "node", None, b"", ("127.0.0.1", 1))
            info = RunnerInfo(backend, b"", num_blocks=1000, block_size=16, max_batch=8, chunk_tokens=64)
            router.join(Hello(worker_id, 100 + worker_id, endpoint, info, b"", StepCost(1, 1, 1, 1, 1), []))
        router.events.clear()
        self.router, self.events, self.stage = router, EventLog(), "started"

    def pretend_traffic(self):
        tiers = {Tier.DISK: TierStats(num_held=40, num_saved=50, num_loaded=9, num_missed=1)}
        self.router.workers[0].stats = WorkerStats(3, 7, 250, 500, num_preemptions=2, tiers=tiers)
        self.router.meter.load = RoleLoad(prefill=2.5, decode=0.4)
        self.router.balancer.last_change = "ratio 2:2 -> 1:3, as it rained"
        totals = self.router.totals
        totals.requests, totals.prompt_tokens, totals.cached_tokens, totals.blocks_moved = 12, 4000, 1000, 90
        for elapsed_ms in (20, 40, 150):
            self._latencies.gap.observe(elapsed_ms, 0)

    async def status(self):
        while self.router.events:
            self.events.add(self.router.events.pop(0), time.time())
        return describe(self.router, self._latencies, self.events, self.stage, 0) | {"refused": {"invalid": 2}}

    async def latencies(self):
        return self._latencies.histograms()

    async def apply(self, changes):
        self.config = self.config.changed(changes)
        self.router.reconfigure(self.config)


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    log = logging.getLogger("kvbaton")
    level, handlers = log.level, list(log.handlers)
    log.setLevel(logging.INFO)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tests.server.harness.ScriptedService", WatchedService)
        served = Served(*open_checkpoint(str(tiny_checkpoint(tmp_path_factory.mktemp("model")))), name="org/tiny")
    add_monitoring(served.app)
    log.addHandler(LineHandler(served.records.log.add))
    yield served
    served.crash()
    log.setLevel(level)
    log.handlers = handlers


@pytest.fixture
def served(server):
    server.service.reset()
    return server
