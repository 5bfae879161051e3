"""Runs a workload on the real router and workers, on a virtual clock. Only the model and the links are stood in for."""

import gc
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from ...cluster.messages import Report
from ...cluster.router.health import TICK_S
from ...cluster.router.request_state import RequestId, RequestState
from ...cluster.router.router import Router, Totals
from ...engine.config import Config, PoolName
from ...engine.errors import KvbatonError
from ...engine.request import Request
from ...engine.step import WorkerId
from ..bench.timings import RequestTiming
from ..workloads.workload import Workload
from .clock import Clock
from .host import Host, WorkerUsage
from .machine import Machine

_TICK_MS = TICK_S * 1000
_HOP_MS = 0.2  # for a message between the router and a worker


@dataclass(frozen=True)
class Run:
    timings: list[RequestTiming]  # one for each arrival
    totals: Totals
    usage: list[WorkerUsage]  # by worker
    notes: list[tuple[float, str]]  # what the router logged, and at which second


def simulate(
    config: Config,
    machine: Machine,
    workload: Workload,
    router_type: type[Router] = Router,
    every_step: bool = False,
    prefill_machine: Machine | None = None,
) -> Run:
    """The config's counts of workers must be numbers. `every_step` plans each step anew, which is many times slower.

    `prefill_machine` is for the workers of a prefill pool.
    """
    machines = dict.fromkeys(config.pool_names, machine)
    if prefill_machine is not None:
        machines["prefill"] = prefill_machine
    collecting = gc.isenabled()
    gc.disable()  # a run makes no cycles as it goes, and searching the pools for them takes a fifth of its time
    try:
        horizon_ms = 0.0 if every_step else _TICK_MS
        return _Simulation(config, machines, workload, router_type, horizon_ms).run()
    finally:
        if collecting:
            gc.enable()


class _OpenRequest(NamedTuple):
    arrival: int  # its index in the workload
    sent_ms: float
    state: RequestState


class _Simulation:
    """The head and the users."""

    def __init__(
        self,
        config: Config,
        machines: dict[PoolName | None, Machine],
        workload: Workload,
        router_type: type[Router],
        horizon_ms: float,
    ) -> None:
        assert config.written_workers == config.most_workers
        any_machine = next(iter(machines.values()))
        self._entry_ms = any_machine.entry_ms
        self._workload = workload
        self._clock = Clock()
        self._router = router_type(config, any_machine.max_positions)
        self._hosts: list[Host] = []
        for name, machine in machines.items():
            for _ in range(config.count_range(name).least):
                number = WorkerId(len(self._hosts))
                self._hosts.append(Host(number, machine, self._clock, self._hosts, self._send_report, horizon_ms, name))
        self._num_arrived = 0
        self._num_sent = 0  # fewer, while the workload's concurrency holds some back
        self._open: dict[RequestId, _OpenRequest] = {}
        self._unanswered: set[RequestId] = set()  # open, with no token delivered yet
        self._held_back: set[int] = set()  # the arrivals whose first token went out with their second
        self._timings: dict[int, RequestTiming] = {}  # by arrival
        self._notes: list[tuple[float, str]] = []

    def run(self) -> Run:
        for host in self._hosts:
            self._router.join(host.worker.hello(pid=0, endpoint=host.endpoint))
        if self._router.is_connecting:  # a new cluster takes no request until that is over
            self._flush()
            self._clock.run_prelude()
        self._tick()
        self._clock.at(0.0, self._arrive)
        while len(self._timings) < len(self._workload.arrivals):
            self._clock.run_next()
        timings = [self._timings[arrival] for arrival in range(len(self._timings))]
        return Run(timings, self._router.totals, [host.usage for host in self._hosts], self._notes)

    # The head.

    def _send_report(self, worker_id: WorkerId, report: Report) -> None:
        self._clock.after(_HOP_MS, self._receive_report, worker_id, report)

    def _receive_report(self, worker_id: WorkerId, report: Report) -> None:
        self._router.receive(worker_id, report, self._clock.now_ms)
        self._flush()

    def _tick(self) -> None:
        self._router.tick(self._clock.now_ms)
        self._flush()
        self._clock.after(_TICK_MS, self._tick)

    def _flush(self) -> None:
        router = self._router
        router.dispatch(self._clock.now_ms)
        for worker_id, commands in router.take_commands().items():
            self._clock.after(_HOP_MS, self._hosts[worker_id].handle, commands)
        for request_id, update in router.take_updates():
            if request_id in self._unanswered:
                self._first_update(request_id)
            if update.finish:
                arrival, sent_ms, state = self._open.pop(request_id)
                self._finish(arrival, sent_ms, state.tokens[len(state.request.prompt) :], update.error)
                self._clock.after(0.0, self._send_requests)
        for note in (*(event.message for event in router.events), *router.balancer.notes):
            self._notes.append((self._clock.now_ms / 1000, note))
        router.events.clear()
        router.balancer.notes.clear()

    # The users.

    def _arrive(self) -> None:
        self._num_arrived += 1
        self._send_requests()
        if self._num_arrived < len(self._workload.arrivals):
            self._clock.at(self._workload.arrivals[self._num_arrived].at_s * 1000, self._arrive)

    def _send_requests(self) -> None:
        workload = self._workload
        now_ms = self._clock.now_ms
        while self._num_sent < self._num_arrived and len(self._open) != workload.concurrency:
            arrival = self._num_sent
            self._num_sent += 1
            request = Request(workload.outline(arrival), workload.arrivals[arrival].num_output_tokens)
            try:
                [state] = self._router.submit([request], now_ms)
            except KvbatonError as error:
                self._finish(arrival, now_ms, [], str(error))
            else:
                self._open[state.id] = _OpenRequest(arrival, now_ms, state)
                self._unanswered.add(state.id)
                self._flush()

    def _first_update(self, request_id: RequestId) -> None:
        self._unanswered.remove(request_id)
        arrival, _, state = self._open[request_id]
        if len(state.tokens) > len(state.request.prompt) + 1:
            self._held_back.add(arrival)

    def _finish(self, arrival: int, sent_ms: float, output: Sequence[int], error: str | None) -> None:
        """A simulated token's id is the number of its step."""
        token_times_ms = map(self._clock.step_ends_ms.__getitem__, output)
        times_ms = [sent_ms - self._entry_ms, *token_times_ms]
        if arrival in self._held_back:
            times_ms[1] = times_ms[2]
        waits_ms = array("d", [later - earlier for earlier, later in pairwise(times_ms)])
        ended_s = self._clock.now_ms / 1000
        self._timings[arrival] = RequestTiming(sent_ms / 1000, ended_s, waits_ms, len(output), error)
