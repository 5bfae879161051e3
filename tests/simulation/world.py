"""The real router and workers on a virtual clock, with a fake model, network and supervisor around them."""

import copy
import heapq
import random
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from kvbaton.cluster import messages
from kvbaton.cluster.messages import decode_commands, decode_report
from kvbaton.cluster.router.health import TICK_S
from kvbaton.cluster.router.router import Router
from kvbaton.cluster.worker.worker import Worker
from kvbaton.engine.config import Config
from kvbaton.engine.kv.overflow import plan_overflow
from kvbaton.engine.model.adapters.adapter import Adapter
from kvbaton.engine.request import Finish, Request
from kvbaton.engine.step import RunnerInfo
from kvbaton.transfer.fetch.link import Endpoint
from kvbaton.transfer.fetch.messages import Connect, StartTransfer
from kvbaton.transfer.io.framing import frame

from .fakes import FakeLinks, FakeModel, FakeTiers, cost_fit, reference, step_ms

FIT = cost_fit()


@dataclass(eq=False)
class Call:
    """A user's view of one request."""

    request: Request
    output: list = field(default_factory=list)
    times_ms: list = field(default_factory=list)
    sent_ms: float = 0.0
    last: object = None
    state: object = None
    aborted: bool = False

    @property
    def trace(self):
        return self.state.trace


class Pipe:
    """One direction of a connection: late, but in order, until it is cut."""

    def __init__(self, world, deliver):
        self.world, self.deliver = world, deliver
        self.cut = False
        self._free_ms = 0.0

    def send(self, data):
        if not self.cut:
            self._free_ms = max(self._free_ms, self.world.now_ms + self.world.delay_ms())
            self.world.at(self._free_ms, self.deliver, data)


class Host:
    """A worker's process."""

    def __init__(self, world, worker_id, pool_name=None):
        self.world, self.id, self.pool_name = world, worker_id, pool_name
        info = world.info_of(pool_name)
        self.takes_turns = world.on_gpus and world.config.of_pool(pool_name).tensor_parallel > 1
        node, gpu = f"node {worker_id % world.num_nodes}", f"GPU {worker_id}" if world.on_gpus else None
        self.endpoint = Endpoint(str(worker_id), node, gpu, b"", ("", 0), takes_turns=self.takes_turns)
        self.disk = world.spare_disks.pop() if world.spare_disks else OrderedDict()
        self.tiers = FakeTiers(self, world.tier_sizes, self.disk)
        fit = copy.deepcopy(FIT)
        self.worker = Worker(
            worker_id, info, b"root", fit, self.tiers.contents, takes_turns=self.takes_turns, pool_name=pool_name
        )
        self.model = FakeModel(info)
        self.links = FakeLinks(self)
        self.alive, self.frozen, self.stuck = True, False, False
        self.up = self.down = None
        self.adapters = ()
        self._adapter_changes = deque()
        self._launched = deque()
        self._unissued = []  # transfers
        self._missed = []

    @property
    def awake(self):
        return self.alive and not self.frozen

    def after(self, delay_ms, action, *args):
        self.world.at(self.world.now_ms + delay_ms, self._act, action, *args)

    def _act(self, action, *args):
        if self.awake:
            action(*args)
        elif self.alive:
            self._missed.append((action, args))

    def thaw(self):
        self.frozen = False
        missed, self._missed = self._missed, []
        for action, args in missed:
            self._act(action, *args)

    def kill(self):
        if self.alive:
            self.world.spare_disks.append(self.disk)
        self.alive = False
        if self.up:
            self.up.send(None)

    def connect(self):
        router = self.world.router
        self.up = Pipe(self.world, lambda data: self.world.hear(router, self, data))
        self.down = down = Pipe(self.world, lambda data: self._act(self._hear, down, data))
        self.up.send(self.worker.hello(self.id, self.endpoint))

    def _hear(self, pipe, data):
        if pipe is not self.down:
            return
        if data is None:
            self.up = self.down = None
            self.worker.drop_all()
            self._work()
            self.after(200, self.connect)
            return
        commands = decode_commands(data[4:])
        for command in commands:
            if isinstance(command, messages.HoldAdapters):
                self._adapter_changes.append(command)
                self.after(5 * self.world.delay_ms(), self._change_adapters)
                continue
            self.worker.handle(command)
            if isinstance(command, StartTransfer | Connect):
                self.links.peers.add(command.transfer.peer.name)
                self._unissued.append(command.transfer)
                self._issue()
            elif isinstance(command, messages.RemovePeer):
                self.links.peers.discard(command.peer.name)
        was_stepping = bool(self._launched)
        self._work()
        if all(isinstance(command, messages.Ping) for command in commands):
            assert was_stepping or not self._launched, "the worker had work, but slept until a ping"

    def _issue(self):
        while self._unissued and not (self.takes_turns and self._launched):
            self.links.start(self._unissued.pop(0))

    def _change_adapters(self):
        command = self._adapter_changes.popleft()
        self.adapters = tuple(adapter.digest for adapter in command.adapters)
        if self.up:
            held = messages.AdaptersHeld(command.number, self.adapters, {})
            self.up.send(frame(messages.Report([held], self.worker._reported_stats, [], [], [], [])))

    def _core_part(self):
        if not self.world.info.shares_cores:
            return 1.0
        others = [host for host in self.world.hosts if host is not self and host.endpoint.node == self.endpoint.node]
        return 1 / (1 + sum(1 for host in others if host.awake and host._launched))

    def transfer_ended(self, number, error):
        self.worker.transfer_ended(number, error)
        self._work()

    def tier_op_ended(self, result):
        self.worker.tier_op_ended(result)
        self._work()

    def _work(self):
        self._issue()
        while plan := self.worker.plan(self._core_part()):
            assert not (self.takes_turns and self.links.open), "a step ran during a transfer"
            assert all(row.adapter in (None, *self.adapters) for row in plan.rows), "the worker lacks an adapter"
            for row in plan.rows:  # a history is the sequence's own list, which holds only until the launch
                assert not row.sample or len(row.sample.history) + row.sample.awaits_token == row.start + len(
                    row.token_ids
                )
            self._launched.append(plan)
            if len(self._launched) == 1:
                self.after(step_ms(plan), self._collect)
        for op in self.worker.take_tier_ops():
            self.tiers.submit(op)
        if self.up and (report := self.worker.report()):
            self.up.send(frame(report))

    def _collect(self):
        if self.stuck:
            return
        plan = self._launched.popleft()
        if any(self.world.poison in row.token_ids for row in plan.rows):
            self.kill()
            return
        touched = self.links.touched_blocks() | self.tiers.touched_blocks()
        assert touched.isdisjoint(self.model.written_blocks(plan)), "wrote to a block in transfer"
        self.worker.absorb(self.model.run(plan), step_ms(plan))
        if self._launched:
            self.after(step_ms(self._launched[0]), self._collect)
        self.worker.check()
        self._work()


class World:
    def __init__(
        self, seed=0, *, num_nodes=1, max_delay_ms=1.0, loss_rate=0.0, info=None, tiers=None, connect_ms=0, **settings
    ):
        """`tiers` gives each one's size in blocks. With `connect_ms`, each worker has GPUs of its own."""
        self.connect_ms, self.on_gpus = connect_ms, connect_ms > 0
        self.tier_sizes, self.spare_disks, self.load_ms = tiers or {}, [], 0.1
        self.rng = random.Random(seed)
        self.num_nodes, self.max_delay_ms, self.loss_rate = num_nodes, max_delay_ms, loss_rate
        defaults = {"num_blocks": 64, "block_size": 4, "max_batch": 32, "chunk_tokens": 16}
        self.info = RunnerInfo("fake", b"fake", **defaults | (info or {}))
        timeouts = {"silence_s": 1, "step_s": 2, "transfer_s": 2}
        workers = {} if "prefill" in settings else {"workers": 2}
        self.config = Config.parse(
            {"model": "fake", "local_prefill": "never", "timeouts": timeouts} | workers | settings
        )
        self.now_ms = 0.0
        self.adapters = {}  # that are served
        self.poison = None  # a token that kills whichever worker runs it
        self.hosts, self.calls, self.history = [], [], []
        self._events, self._order, self._epochs = [], count(), count()
        self._open, self._unsent, self._doomed, self._retired = {}, [], set(), []
        self.router = Router(self.config, 100_000, next(self._epochs))
        self._tick()
        self.run_until(lambda: len(self.router.workers) == self.config.written_workers)

    def info_of(self, pool_name):
        own = self.config.of_pool(pool_name)
        info = replace(self.info, fingerprint=b"%d %d" % (own.tensor_parallel, own.pipeline_parallel))
        if pool_name == "decode":
            info = replace(info, num_blocks=info.num_blocks * own.num_ranks)
        in_tier = {"host": self.config.kv.host_memory}  # a block is a byte here
        info = replace(info, overflow=plan_overflow(info, self.config.max_model_len, in_tier))
        if own.pipeline_parallel == 1:
            return info
        return replace(info, depth=own.pipeline_parallel, num_stages=own.pipeline_parallel, max_draft_tokens=0)

    # Time.

    def at(self, when_ms, action, *args):
        heapq.heappush(self._events, (when_ms, next(self._order), action, args))

    def delay_ms(self):
        return self.max_delay_ms * self.rng.random() ** 3

    def loses_transfer(self):
        return self.rng.random() < self.loss_rate

    def run_until(self, done, within_ms=300_000):
        deadline_ms = self.now_ms + within_ms
        while not done():
            self.now_ms, _, action, args = heapq.heappop(self._events)
            assert self.now_ms < deadline_ms, "the cluster did not get there"
            action(*args)

    def run_for(self, duration_ms):
        end_ms = self.now_ms + duration_ms
        self.run_until(lambda: self._events[0][0] > end_ms)
        self.now_ms = end_ms

    def drain(self):
        """Run until all is over, and check every output and pool."""
        self.run_until(
            lambda: (
                not (self._open or self._unsent)
                and self.router.idle
                and len(self.router.workers) == len(self.living) == self.config.written_workers
                and all(host.worker.idle for host in self.living)
                and all(self.hosts[int(name)].alive for host in self.living for name in host.links.peers)
            )
        )
        for host in self.living:
            host.worker.check()
        for worker in self.router.workers.values():
            assert not (worker.num_sequences or worker.index.expected or worker.overflowing), (
                "the router still charges a worker"
            )
            assert not (worker.unfetched(background=False) or worker.unfetched(background=True))
        for call in self.calls:
            expected = reference(call.request, self.info)
            whole = not call.aborted and call.last.finish is not Finish.ERROR
            assert call.output == (expected if whole else expected[: len(call.output)]), "wrong tokens"

    # Users.

    def submit(self, prompt, max_tokens=4, **fields):
        return self.submit_all([Request(tuple(prompt), max_tokens, **fields)])[0]

    def submit_all(self, requests):
        calls = [Call(request, output=list(request.output), sent_ms=self.now_ms) for request in requests]
        self._open_calls(calls) if self.router.workers else self._unsent.extend(calls)
        self.calls += calls
        return calls

    def _open_calls(self, calls):
        for call in calls:  # as it is refused, if its adapter went while it waited for a router
            call.aborted = call.request.adapter not in (None, *self.adapters)
        calls = [call for call in calls if not call.aborted]
        requests = [replace(call.request, output=tuple(call.output)) for call in calls]
        for call, state in zip(calls, self.router.submit(requests, self.now_ms), strict=True):
            call.state, self._open[state.id] = state, call
        self._flush()

    def abort(self, call):
        if call.last is not None or call.aborted:
            return
        call.aborted = True
        if call in self._unsent:
            self._unsent.remove(call)
        else:
            del self._open[call.state.id]
            self.router.cancel(call.state.id)
            self._flush()

    def apply(self, **changes):
        self.config = self.config.changed(changes) if self.config.has_pools else self.config.model_copy(update=changes)
        self.router.reconfigure(self.config)
        self._flush()

    def serve_adapters(self, digests):
        proposed = {digest: Adapter(digest, "", None, None, {}) for digest in digests}
        self.router.adapters.propose(proposed)
        self._flush()
        self.run_until(lambda: self.router.adapters.are_held(proposed))
        self.router.adapters.accept()
        self.adapters = proposed

    # The head and the supervisor.

    @property
    def living(self):
        return [host for host in self.hosts if host.alive]

    def restart_router(self):
        for host in self.living:
            if host.down:
                host.up.cut = True
                host.down.send(None)
        self._unsent += self._open.values()  # their clients resume them
        self._open = {}
        self.router = Router(self.config, 100_000, next(self._epochs), self.adapters)

    def hear(self, router, host, data):
        if router is not self.router:
            return
        if data is None:
            router.lose(host.id, "its connection closed", self.now_ms)
        elif not isinstance(data, messages.Hello):
            router.receive(host.id, decode_report(data[4:]), self.now_ms)
        elif router.join(data):
            unsent, self._unsent = self._unsent, []
            self._open_calls(unsent)
        self._flush()

    def _flush(self):
        self.router.dispatch(self.now_ms)
        for worker_id, commands in self.router.take_commands().items():
            if down := self.hosts[worker_id].down:
                down.send(frame(commands))
        for request_id, update in self.router.take_updates():
            call = self._open[request_id]  # so nothing comes after the end, or after an abort
            self.history.append((self.now_ms, request_id, update.token_id))
            if call.request.score_prompt and not call.output and update.token_id is not None:
                assert [-score.chosen for score in update.prompt_logprobs] == list(call.request.prompt[1:])
            call.output += [] if update.token_id is None else [update.token_id]
            call.times_ms.append(self.now_ms)
            if update.finish:
                call.last = update
                del self._open[request_id]

    def _wanted(self):
        return {name: self.config.count_range(name).least for name in self.config.pool_names}

    def _tick(self):
        self.router.tick(self.now_ms)
        self.router.retire(self._retired, self.now_ms)
        self._retired = [host.id for host in self.hosts if not host.alive]  # the supervisor is a tick late
        self._flush()
        for host in self.living:
            unjoined = host.id not in self.router.workers and (host.frozen or (host.up and host.up.cut))
            if (host.id in self.router.removed or unjoined) and host.id not in self._doomed:
                self._doomed.add(host.id)
                self.at(self.now_ms + self.rng.uniform(0, 1500), host.kill)
        for name, num_wanted in self._wanted().items():
            staying = [host for host in self.living if host.pool_name == name and host.id not in self._doomed]
            for _ in range(num_wanted - len(staying)):
                self.hosts.append(Host(self, len(self.hosts), name))
                self.hosts[-1].after(self.rng.uniform(0, 500), self.hosts[-1].connect)
        self.at(self.now_ms + TICK_S * 1000, self._tick)
