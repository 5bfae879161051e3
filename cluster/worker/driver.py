"""Runs a `Worker` on a real runner, real links and real tiers.

One thread steps, one listens to the router, and the links, tiers, adapters and grammars call back on theirs. They share
the worker under one lock, which is never held while the model runs, so a long step delays neither a fetch nor a
heartbeat.
"""

import contextlib
import os
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from ...engine.cores import Cores
from ...engine.sampling.grammar import Grammars
from ...engine.step import Runner
from ...transfer.fetch.link import Links
from ...transfer.fetch.tier import TierResult, Tiers
from ...transfer.io.connection import Address, Connection, dial
from ...transfer.io.waiting import Deadline, LinkError
from ..messages import AdaptersHeld, Command, HoldAdapters, LinkCommand, Prefill, Receive, RemovePeer, decode_commands
from ..shared_fields import FieldReceiver
from .adapters import AdapterChanges, AdapterHolder
from .grammar_gate import GrammarGate
from .worker import Worker

_CONNECT_S = 5.0
_RECONNECT_S = 0.2
_NUM_COMPILERS = 2


class WorkerDriver:
    def __init__(
        self,
        worker: Worker,
        runner: Runner,
        links: Links,
        tiers: Tiers,
        adapters: AdapterHolder,
        grammars: Grammars,
        cores: Cores,
    ) -> None:
        self._worker = worker
        self._runner = runner
        self._links = links
        self._tiers = tiers
        self._adapters = adapters
        self._cores = cores
        self._changed = threading.Condition()  # the one lock
        self._router: Connection | None = None  # while connected
        self._link_commands: list[LinkCommand] = []  # not yet passed on to the links
        self._adapter_changes = AdapterChanges(adapters, self._changed)
        self._adapters_held: AdaptersHeld | None = None  # for the next report, which the next ping brings at the latest
        self._grammars = grammars
        self._compilers = ThreadPoolExecutor(_NUM_COMPILERS, "grammar")
        self._gate = GrammarGate(self._compile_soon, grammars.forget)
        self._stopped = False

    def run(self, router: Address) -> None:
        """Serve until `stop`, outliving routers. An exception means that the worker must be replaced."""
        failures: list[BaseException] = []

        def listen() -> None:
            try:
                while not self._stopped:
                    with contextlib.suppress(LinkError, OSError):  # a router that is gone will have a successor
                        self._serve_router(router)
                    time.sleep(_RECONNECT_S)
            except BaseException as failure:
                failures.append(failure)
                self.stop()

        threading.Thread(target=listen, name="router", daemon=True).start()
        try:
            self._step_until_stopped()
        finally:
            self.stop()
            self._compilers.shutdown(cancel_futures=True)
        if failures:
            raise failures[0]

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()
            if self._router is not None:
                self._router.shutdown()

    def _step_until_stopped(self) -> None:
        launch_times_s: deque[float] = deque()  # of the steps in flight
        collected_s = 0.0
        while not self._stopped:
            if self._adapter_changes.due is not None and not launch_times_s:
                self._change_adapters(self._adapter_changes.due)
            with self._changed:
                if not launch_times_s:
                    self._issue_link_commands()
                # Either has to wait until the steps in flight are collected.
                needs_gap = self._adapter_changes.due is not None or bool(self._link_commands)
                plan = None if needs_gap else self._worker.plan(self._cores.part())
                self._cores.hold(self._worker.gap_to_keep_ms)
                self._flush()
                if plan is None and not launch_times_s:
                    if not (self._stopped or needs_gap):
                        self._changed.wait()
                    continue
            if plan is not None:
                launch_times_s.append(self._cores.clock_s())
                self._runner.launch(plan)
                if len(launch_times_s) < self._runner.info.depth:
                    continue  # plan the next step while this one runs
            results = self._runner.collect()
            # A step that was queued behind another began only when that one ended.
            began_s = max(launch_times_s.popleft(), collected_s)
            collected_s = self._cores.clock_s()
            with self._changed:
                self._worker.absorb(results, (collected_s - began_s) * 1000)

    def _change_adapters(self, change: AdaptersHeld) -> None:
        self._adapters.use_adapters(change.digests)
        with self._changed:
            self._adapter_changes.finish()
            self._adapters_held = change

    def _serve_router(self, router: Address) -> None:
        with dial(router, Deadline.after(_CONNECT_S)) as connection:
            try:
                with self._changed:
                    connection.send(self._worker.hello(os.getpid(), self._links.endpoint))
                    self._router = connection
                fields = FieldReceiver()
                for body in connection.bodies():
                    self._handle([_unpacked(command, fields) for command in decode_commands(body)])
            finally:
                with self._changed:
                    self._router = None
                    self._gate.drop_all()
                    self._worker.drop_all()

    def _handle(self, commands: list[Command | HoldAdapters]) -> None:
        with self._changed:
            for command in commands:
                if isinstance(command, HoldAdapters):
                    self._adapter_changes.add(command)
                    continue
                if self._gate.holds(command):
                    continue
                self._worker.handle(command)
                if isinstance(command, LinkCommand):
                    self._link_commands.append(command)
            # Otherwise only the stepping thread issues, so that all ranks order transfers and steps alike.
            if not self._links.endpoint.takes_turns:
                self._issue_link_commands()
            self._flush()
            self._changed.notify()

    def _compile_soon(self) -> None:
        if not self._stopped:
            self._compilers.submit(self._compile_one)

    def _compile_one(self) -> None:
        with self._changed:
            grammar = self._gate.begin_compiling()
        if grammar is None:
            return
        try:
            self._grammars.prepare(grammar)
        finally:
            with self._changed:
                for command in self._gate.end_compiling(grammar):
                    self._worker.handle(command)
                self._flush()
                self._changed.notify()

    def _transfer_ended(self, number: int, error: str | None) -> None:
        with self._changed:
            self._worker.transfer_ended(number, error)
            self._flush()
            self._changed.notify()

    def _tier_op_ended(self, result: TierResult) -> None:
        with self._changed:
            self._worker.tier_op_ended(result)
            self._flush()
            self._changed.notify()

    def _issue_link_commands(self) -> None:
        for command in self._link_commands:
            if isinstance(command, RemovePeer):
                self._links.remove_peer(command.peer)
            else:
                self._links.start(command.transfer, self._transfer_ended)
        self._link_commands.clear()

    def _flush(self) -> None:
        """Pass on what the worker has decided: operations to the tiers, and a report to the router."""
        for op in self._worker.take_tier_ops():
            self._tiers.submit(op, self._tier_op_ended)
        report = self._worker.report()
        if report is None or self._router is None:
            return
        if self._adapters_held is not None:
            report.events.append(self._adapters_held)
            self._adapters_held = None
        with contextlib.suppress(OSError):  # the listening thread will find the connection broken too
            self._router.send(report)


def _unpacked(command: Command | HoldAdapters, fields: FieldReceiver) -> Command | HoldAdapters:
    if isinstance(command, Prefill | Receive):
        return replace(command, request=fields.unpack(command.request))
    return command
