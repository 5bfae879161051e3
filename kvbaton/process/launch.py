"""Launches the daemon that a cluster lives in, and ends it. The caller imports neither Ray nor torch."""

import contextlib
import ipaddress
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import BinaryIO

import msgspec
import psutil

from ..cluster.launch.embedded import quiet_environment
from ..cluster.launch.watchdog import BOOT_S, frozen_after_s, frozen_error
from ..engine.config import Config
from ..engine.errors import ConfigError, StartError
from .console import LEVEL_VARIABLE

# What actors on other nodes need of the user's environment. Paths are left to each node.
_FORWARDED = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE")
_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_STOP_S = 15
_MAX_FOLDER_LENGTH = 32  # Ray puts Unix sockets deep inside it, and their paths are limited to about 104 bytes


class DaemonSpec(msgspec.Struct, frozen=True):
    """What the launcher tells the daemon, as one line of JSON."""

    settings: dict[str, object]
    address: str | None  # of the Ray to join, or None for an embedded one
    environment: dict[str, str]  # for the actors
    detached: bool  # it outlives the launcher, once it has started
    folder: str | None  # the embedded Ray's, to be removed at the end


class StartResult(msgspec.Struct, frozen=True):
    """The daemon's reply: the HTTP port, or why there is none."""

    port: int | None = None
    error: str | None = None


class Daemon:
    """The launcher's handle on a daemon process."""

    def __init__(self, config: Config, address: str | None, verbose: bool, log: BinaryIO | None = None) -> None:
        """Launch the daemon. With a `log` to write to, it is detached: once started, it outlives this process."""
        self.config = _with_keys(config)
        actor_environment = {name: os.environ[name] for name in _FORWARDED if name in os.environ}
        actor_environment[LEVEL_VARIABLE] = "INFO" if verbose else "WARNING"
        environment = os.environ | actor_environment | {"RAY_IGNORE_UNHANDLED_ERRORS": "1", "RAY_DEDUP_LOGS": "0"}
        self._folder = None
        if address is None:
            self._folder = _private_folder()
            environment |= quiet_environment(self._folder)
            actor_environment["HOME"] = str(Path.home())
        self._channel, daemons_end = socket.socketpair()
        with daemons_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kvbaton.daemon", str(daemons_end.fileno())],
                env=environment,
                pass_fds=[daemons_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log or 2,  # standard output is the caller's own
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the caller to handle
            )
        self.pid = self._process.pid
        self._is_stopped = False
        folder = str(self._folder) if self._folder else None
        spec = DaemonSpec(self.config.model_dump(), address, actor_environment, detached=log is not None, folder=folder)
        self._channel.sendall(msgspec.json.encode(spec) + b"\n")

    def wait_until_serving(self) -> str:
        """The cluster's URL. If the cluster does not get that far, for any reason, nothing of it is left."""
        try:
            result = self._read_result()
            if result.port is None:
                raise StartError(result.error)
        except BaseException:
            self.stop()
            raise
        return _url(self.config.server.host, result.port)

    def drain(self) -> None:
        """Ask the cluster to finish the requests under way, and then to end."""
        self._process.terminate()

    def wait(self) -> int:
        return self._process.wait()

    def stop(self) -> None:
        """End the cluster now. Afterwards none of its processes or files remain. Twice does no harm."""
        if self._is_stopped:
            return
        children = []
        if self._process.poll() is None:  # once it has been reaped, its pid may be another's
            children = descendants(self.pid)
        self._channel.close()
        self._process.send_signal(signal.SIGINT)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_S)
        finally:  # also after a second Ctrl-C
            self._process.kill()
            self._process.wait()
            end_all([*children, *in_session(self.pid)])
            self._is_stopped = True
            if self._folder:
                shutil.rmtree(self._folder, ignore_errors=True)

    def _read_result(self) -> StartResult:
        """Wait for as long as the daemon sends heartbeats, which are blank lines."""
        limit_s = frozen_after_s(self.config.timeouts) + BOOT_S
        with self._channel.makefile("rb") as lines:
            while True:
                self._channel.settimeout(limit_s)
                try:
                    line = lines.readline()
                except TimeoutError:
                    raise frozen_error("the cluster's process", limit_s) from None
                if not line:
                    return StartResult(error="the cluster's process ended while starting: see its output")
                if line.strip():
                    return msgspec.json.decode(line, type=StartResult)
                limit_s = frozen_after_s(self.config.timeouts)


def descendants(pid: int) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def in_session(daemon_pid: int) -> list[psutil.Process]:
    """What a daemon that has ended left behind. Its pid names their session, and so is nobody else's."""
    if psutil.pid_exists(daemon_pid):
        return []
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            if os.getsid(process.pid) == daemon_pid:
                found.append(process)
    return found


def end_all(processes: list[psutil.Process]) -> None:
    """Kill the processes that still run. psutil checks that a pid has not been reused."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=2)


def _url(listening_host: str, port: int) -> str:
    host = _LOOPBACK_FOR_WILDCARD.get(listening_host, listening_host)
    if ":" in host:
        return f"http://[{host}]:{port}"
    return f"http://{host}:{port}"


def _private_folder() -> Path:
    parent = tempfile.gettempdir()
    if len(f"{parent}/kvbaton-12345678") > _MAX_FOLDER_LENGTH:
        parent = "/tmp"
    return Path(tempfile.mkdtemp(prefix="kvbaton-", dir=parent))


def _with_keys(config: Config) -> Config:
    """Fill in the keys from the environment, and refuse to be open to the network by accident."""
    server = config.server
    api_key = server.api_key or os.environ.get("KVBATON_API_KEY") or None
    admin_key = server.admin_key or os.environ.get("KVBATON_ADMIN_KEY") or None
    if not (api_key or server.allow_keyless or _is_loopback(server.host)):
        raise ConfigError(
            f"server.host is {server.host}, which other machines can reach, and there is no key: "
            "set server.api_key or KVBATON_API_KEY, or `server.allow_keyless: true`"
        )
    server = server.model_copy(update={"api_key": api_key, "admin_key": admin_key})
    return config.model_copy(update={"server": server})


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
