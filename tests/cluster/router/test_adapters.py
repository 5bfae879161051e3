"""The router's decisions about adapters, with workers that answer only when a test says so."""

import pytest

from kvbaton.cluster.messages import AdaptersHeld, Hello, HoldAdapters, Prefill, Report, WorkerStats
from kvbaton.cluster.router.router import Router
from kvbaton.engine.config import Config
from kvbaton.engine.errors import UnavailableError
from kvbaton.engine.model.adapters.adapter import Adapter
from kvbaton.engine.request import Finish, Request
from kvbaton.engine.scheduling.cost import StepCost
from kvbaton.engine.step import RunnerInfo
from kvbaton.transfer.fetch.link import Endpoint

OLD, NEW = (Adapter(digest, "folder", None, "/folder", {}) for digest in ("old", "new"))
CONFIG = Config.parse({"model": "m", "workers": 3, "ratio": "colocated", "timeouts": {"silence_s": 1000}})


class Harness:
    def __init__(self):
        self.router = Router(CONFIG, 1024, adapters={"a": OLD})
        self.adapters = self.router.adapters
        self.asked = {}  # each worker's latest `HoldAdapters`
        for worker_id in range(2):
            self.join(worker_id)

    def join(self, worker_id):
        endpoint = Endpoint(f"pool-{worker_id}", "node", None, b"", ("127.0.0.1", 1))
        info = RunnerInfo("none", b"", num_blocks=100, block_size=16, max_batch=8, chunk_tokens=64)
        self.router.join(Hello(worker_id, 0, endpoint, info, b"", StepCost(1, 1, 1, 1, 1), []))
        self.flush()

    def flush(self):
        """Returns the worker and the adapter of each request that has been sent."""
        self.router.dispatch(0)
        sent = []
        for worker_id, commands in self.router.take_commands().items():
            for command in commands:
                if isinstance(command, HoldAdapters):
                    self.asked[worker_id] = command
                elif isinstance(command, Prefill):
                    sent.append((worker_id, command.request.adapter))
        return sent

    def answer(self, worker_id, command=None, **failures):
        command = command or self.asked[worker_id]
        digests = tuple(adapter.digest for adapter in command.adapters if adapter.digest not in failures)
        report = Report([AdaptersHeld(command.number, digests, failures)], WorkerStats(), [], [], [], [])
        self.router.receive(worker_id, report, 0)

    def submit(self, adapter):
        return self.router.submit([Request((1, 2, 3), 5, adapter=adapter)], 0)[0]

    def wait(self, seconds):
        for _ in range(4 * seconds):
            self.router.tick(0)
        self.flush()


@pytest.fixture
def cluster():
    return Harness()


def test_a_request_waits_for_a_worker_with_its_adapter_and_holds_up_nobody(cluster):
    for adapter in ("old", "old", "old", None):
        cluster.submit(adapter)
    assert [adapter for _, adapter in cluster.flush()] == [None]
    cluster.answer(1)
    assert cluster.flush() == [(1, "old")] * 3


def test_an_answer_to_an_earlier_command_does_not_count(cluster):
    cluster.adapters.propose({"a": NEW})
    cluster.flush()
    earlier = dict(cluster.asked)
    cluster.adapters.withdraw()
    cluster.adapters.propose({"a": NEW})
    cluster.flush()
    for worker_id in range(2):
        cluster.answer(worker_id, earlier[worker_id])
    assert not cluster.adapters.are_held({"a": NEW})
    cluster.answer(0)
    assert not cluster.adapters.are_held({"a": NEW})
    cluster.answer(1)
    assert cluster.adapters.are_held({"a": NEW})


def test_a_replaced_adapter_is_held_while_a_request_needs_it(cluster):
    cluster.adapters.propose({"a": NEW})
    with pytest.raises(UnavailableError):
        cluster.submit("new")
    cluster.adapters.accept()
    cluster.wait(1)
    late = cluster.submit("old")  # it was parsed before the change
    cluster.wait(60)
    cluster.join(2)
    assert [{adapter.digest for adapter in asked.adapters} for asked in cluster.asked.values()] == [{"old", "new"}] * 3

    cluster.router.cancel(late.id)
    cluster.wait(6)
    assert [asked.adapters for asked in cluster.asked.values()] == [(NEW,)] * 3
    with pytest.raises(UnavailableError, match="removed or replaced"):
        cluster.submit("old")


def test_a_request_fails_only_once_no_worker_can_load_its_adapter(cluster):
    cluster.submit("old")
    cluster.answer(0, old="the file has changed")
    cluster.wait(1)
    assert not cluster.router.take_updates()

    cluster.answer(1, old="the file has changed")
    cluster.wait(1)
    [(_, update)] = cluster.router.take_updates()
    assert update.finish is Finish.ERROR and "the file has changed" in update.error
    with pytest.raises(UnavailableError, match="the file has changed"):
        cluster.submit("old")


def test_a_proposal_outlives_one_death_but_not_two(cluster):
    cluster.adapters.propose({"a": NEW})
    cluster.router.lose(0, "it was killed", 0)
    assert cluster.adapters.obstacle({"a": NEW}) is None
    cluster.router.lose(1, "it was killed", 0)
    assert "2 workers died" in cluster.adapters.obstacle({"a": NEW})
    assert not cluster.adapters.are_held({"a": NEW})
