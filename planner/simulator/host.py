"""One simulated worker: the real `Worker`, with what its driver, runner and links do around it.

An hour of traffic is millions of decode steps, most of them just like the one before. So a step that only decodes is
repeated without being planned again, until a sequence finishes or the router has news. The router hears of those tokens
up to a tick late, but each keeps its own time: its id is the number of the step that sampled it.
A worker with stages plans every step, as it deals its streams among them anew.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate

from msgspec.structs import replace

from ...cluster.messages import Command, Ping, Report
from ...cluster.worker.worker import Worker
from ...decode.speculation.policy import DraftPolicy
from ...engine.config import PoolName
from ...engine.scheduling.block_manager import BlockManager
from ...engine.scheduling.budget import Budget
from ...engine.scheduling.cost import CostFit
from ...engine.scheduling.sequence import Sequence
from ...engine.step import RowResult, RunnerInfo, StepPlan, WorkerId
from ...transfer.fetch.messages import Connect, StartTransfer
from .clock import Clock
from .link import Link
from .machine import Machine, plan_of

_KEY_ROOT = b""
_PROBE_SHAPES = ((1, 0, 1), (1, 0, 64), (8, 0, 1), (1, 1024, 16), (1, 1024, 1))  # as a real worker's at start-up


@dataclass
class WorkerUsage:
    """What one worker did."""

    busy_ms: float = 0.0
    prefill_tokens: int = 0  # computed, so not those found in the cache
    output_tokens: int = 0


@dataclass
class _Step:
    plan: StepPlan
    timed_ms: float  # its first repeat, by the worker's own clock
    times_ms: list[float]  # when it begins on the last stage, then when each of its repeats ends


class _RepeatPolicy(DraftPolicy):
    """Takes the place of speculation, which is the worker's way to get several tokens from one planned step."""

    def __init__(self, info: RunnerInfo, horizon_ms: float) -> None:
        super().__init__(info)
        self._horizon_ms = horizon_ms
        self.num_steps = 1  # how often the latest plan may be run
        self.results: list[RowResult] = []  # one for each time that it was

    def plan(self, decoding: list[Sequence], budget: Budget, blocks: BlockManager) -> dict[Sequence, int]:
        cost = budget.cost
        step_ms = cost.weights_ms(len(decoding)) + len(decoding) * cost.of_row(decoding[0].num_computed, 1)
        num_steps = min(sequence.max_slots - sequence.num_computed for sequence in decoding)
        num_steps = min(num_steps, 1 + int(self._horizon_ms / step_ms))
        if num_steps > 1:
            for sequence in decoding:
                num_steps = blocks.make_room(sequence, num_steps)
        self.num_steps = num_steps
        return {}

    def absorb(self, sequence: Sequence, result: RowResult) -> Iterable[RowResult]:
        return (result,) if result.token_id is None else self.results


class Host:
    def __init__(
        self,
        worker_id: WorkerId,
        machine: Machine,
        clock: Clock,
        hosts: list["Host"],
        send_report: Callable[[WorkerId, Report], None],
        horizon_ms: float,
        pool_name: PoolName | None = None,
    ) -> None:
        """`hosts` will have every host, by id. One plan is repeated for up to `horizon_ms`."""
        info = replace(machine.info, depth=machine.info.num_stages, max_draft_tokens=0)
        probes = [plan_of(*shape) for shape in _PROBE_SHAPES]
        timings = [(plan, machine.timed_ms(machine.time_ms(plan), machine.crowding)) for plan in probes]
        fit = CostFit(timings, info.chosen_share)
        self._repeats = _RepeatPolicy(info, horizon_ms if info.num_stages == 1 else 0.0)
        self.worker = Worker(
            worker_id,
            info,
            _KEY_ROOT,
            fit,
            draft_policy=self._repeats,
            takes_turns=machine.takes_turns,
            pool_name=pool_name,
        )
        self.usage = WorkerUsage()
        self.endpoint = machine.endpoint(worker_id)
        self._machine = machine
        self._clock = clock
        self._hosts = hosts
        self._send_report = send_report
        self._running: deque[_Step] = deque()
        self._link = Link(machine, clock, is_stepping=lambda: bool(self._running), on_end=self._transfer_ended)
        self._earlier_stages_free_ms = [float("-inf")] * (info.num_stages - 1)

    def handle(self, commands: list[Command]) -> None:
        for command in commands:
            self.worker.handle(command)
            if isinstance(command, StartTransfer | Connect):
                self._link.start(command.transfer, self._hosts[command.peer_id]._link)
        if not all(isinstance(command, Ping) for command in commands):
            self._stop_repeating()
        self._work()

    def _transfer_ended(self, number: int) -> None:
        self.worker.transfer_ended(number, None)
        self._stop_repeating()
        self._work()

    def _work(self) -> None:
        while len(self._running) < self._machine.info.num_stages:
            self._repeats.num_steps = 1
            plan = self.worker.plan(self._machine.core_part(self._slowdown()))
            if plan is None:
                break
            self._launch(plan)
        report = self.worker.report()
        if report is not None:
            self._send_report(self.worker.id, report)

    def _launch(self, plan: StepPlan) -> None:
        cost = self._machine.cost
        first_ms = self._machine.time_ms(plan)
        growth_ms = len(plan.rows) * (cost.key_ms + cost.pair_ms)  # each repeat attends to one more token
        slowdown = self._slowdown()
        durations_ms = (slowdown * (first_ms + growth_ms * number) for number in range(self._repeats.num_steps))
        times_ms = list(accumulate(durations_ms, initial=self._pass_earlier_stages(first_ms)))
        step = _Step(plan, self._machine.timed_ms(first_ms, slowdown), times_ms)
        self._running.append(step)
        self._clock.at(times_ms[-1], self._collect, step)

    def _pass_earlier_stages(self, stage_ms: float) -> float:
        """Returns when the last stage can begin the step."""
        ready_ms = self._clock.now_ms
        for stage, free_ms in enumerate(self._earlier_stages_free_ms):
            ready_ms = self._earlier_stages_free_ms[stage] = max(ready_ms, free_ms) + stage_ms
        return max(ready_ms, self._running[-1].times_ms[-1]) if self._running else ready_ms

    def _slowdown(self) -> float:
        """Workers on one machine slow each other, by `Machine.crowding` when all are busy."""
        if self._machine.crowding <= 1:
            return 1.0
        busy = [host for host in self._hosts if host._running]
        if not busy:
            return 1.0
        return 1.0 + (self._machine.crowding - 1) * len(busy) / (len(self._hosts) - 1)

    def _stop_repeating(self) -> None:
        """Plan again as soon as the step under way is over."""
        if not self._running:
            return
        step = self._running[0]
        current = bisect_left(step.times_ms, self._clock.now_ms, lo=1)
        if current < len(step.times_ms) - 1:
            del step.times_ms[current + 1 :]
            self._clock.at(step.times_ms[-1], self._collect, step)

    def _collect(self, step: _Step) -> None:
        if not self._running or step is not self._running[0]:  # it was stopped early
            return
        plan = self._running.popleft().plan
        began_ms, *ends_ms = step.times_ms
        sampled = [RowResult(token_id=number) for number in self._clock.record_steps(ends_ms)]
        self._repeats.results = sampled

        self.usage.busy_ms += ends_ms[-1] - began_ms
        for row in plan.rows:
            if row.sample is not None:
                self.usage.output_tokens += len(sampled)
            is_helper = row.stage is not None and not row.stage.layers.are_last
            if not is_helper and (row.sample is None or row.sample.position == 0):
                self.usage.prefill_tokens += len(row.token_ids)

        self.worker.absorb([sampled[0] if row.sample else RowResult() for row in plan.rows], step.timed_ms)
        self._link.advance()
        self._work()
