"""The process that a cluster lives in: it starts or joins Ray, and runs the supervisor.

Having its own process keeps Ray, and the environment that Ray needs, out of the user's program. It reads its
`DaemonSpec` from a socket, sends blank lines there as heartbeats while it starts, and then a `StartResult`. It stops at
once when that socket closes, as it does if the launcher is killed, or on SIGINT; on SIGTERM it drains first.
"""

import asyncio
import contextlib
import logging
import os
import shutil
import signal
import socket
import sys
import threading

import msgspec
import psutil
import ray

from .cluster.launch.embedded import start_ray
from .cluster.launch.front_ends import FrontEnds
from .cluster.launch.startup import start_cluster
from .cluster.launch.watchdog import PING_S
from .engine.config import Config
from .engine.errors import KvbatonError
from .process.console import log_to_console
from .process.front_end import FrontEnd
from .process.head import Head
from .process.launch import DaemonSpec, StartResult, descendants, end_all

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_VITAL_PROGRAMS = ("gcs_server", "raylet")
_WATCH_S = 0.25


class _StartReporter:
    """Sends the launcher heartbeats, on a thread since starting Ray blocks, until the result is known."""

    def __init__(self, launcher: socket.socket) -> None:
        self._launcher = launcher
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._thread.start()

    def finish(self, result: StartResult) -> None:
        self._finished.set()
        self._thread.join()
        self._send_line(msgspec.json.encode(result))

    def _beat(self) -> None:
        while not self._finished.is_set():
            self._send_line(b"")
            self._finished.wait(PING_S)

    def _send_line(self, line: bytes) -> None:
        with contextlib.suppress(OSError):  # the launcher may be gone
            self._launcher.sendall(line + b"\n")


async def _end_with_ray(folder: str) -> None:
    """An embedded Ray cannot start these again, and its actors would take a minute to find that out."""
    vital = {child: child.name() for child in psutil.Process().children() if child.name() in _VITAL_PROGRAMS}
    while True:
        await asyncio.sleep(_WATCH_S)
        for process, name in vital.items():
            if not process.is_running() or process.status() == psutil.STATUS_ZOMBIE:
                logging.getLogger("kvbaton").error("Ray's %s has ended, so the cluster cannot go on", name)
                end_all(descendants(os.getpid()))
                shutil.rmtree(folder, ignore_errors=True)
                os._exit(1)


async def _serve(spec: DaemonSpec, launcher: socket.socket, reporter: _StartReporter) -> None:
    loop = asyncio.get_running_loop()
    task = asyncio.current_task()
    assert task is not None
    loop.add_reader(launcher, task.cancel)  # the launcher sends nothing more, so this fires when it goes
    for stop_signal in _STOP_SIGNALS:
        loop.add_signal_handler(stop_signal, task.cancel)
    config = Config.parse(spec.settings)
    front_ends = FrontEnds(FrontEnd, config, spec.environment)
    supervisor = await start_cluster(config, Head, front_ends, spec.environment, embedded=spec.address is None)

    if spec.detached:
        loop.remove_reader(launcher)
    terminated = asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, terminated.set)
    reporter.finish(StartResult(front_ends.port))
    async with asyncio.TaskGroup() as tasks:
        keeping_alive = [*map(tasks.create_task, (supervisor.keep_alive(), front_ends.keep_alive(supervisor.head)))]
        if spec.folder is not None:
            keeping_alive.append(tasks.create_task(_end_with_ray(spec.folder)))
        await terminated.wait()
        await supervisor.drain()
        for keeping in keeping_alive:
            keeping.cancel()
    await front_ends.stop()


def main() -> None:
    launcher = socket.socket(fileno=int(sys.argv[1]))
    launcher.set_inheritable(False)
    with launcher.makefile("rb") as lines:
        spec = msgspec.json.decode(lines.readline(), type=DaemonSpec)
    reporter = _StartReporter(launcher)
    log_to_console()
    runner = asyncio.Runner()  # never closed: that would give up the signals, and a stop sends one just then
    try:
        start_ray(spec.address)
        runner.run(_serve(spec, launcher, reporter))
    except KvbatonError as error:
        reporter.finish(StartResult(error=str(error)))
    except (asyncio.CancelledError, KeyboardInterrupt):
        pass
    finally:
        for stop_signal in _STOP_SIGNALS:
            signal.signal(stop_signal, signal.SIG_IGN)
        ray.shutdown(wait_for_processes=True)
        if spec.folder:
            shutil.rmtree(spec.folder, ignore_errors=True)
    os._exit(0)  # Ray's threads can hold up the interpreter's own exit


if __name__ == "__main__":
    main()
