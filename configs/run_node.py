"""One node of a cluster, in the foreground: what a Kubernetes pod or a Slurm job runs.

    python run_node.py [--nodes N] CONFIG ray start --head ...        Ray's head, and `kvbaton serve CONFIG` on it
    python run_node.py CONFIG ray start --address HEAD:PORT ...       any other node

Ray asks for a token, sends no usage statistics and asks no metadata address. If Ray or kvbaton ends, so does this, so
that whoever started it can tell.

SIGTERM drains. Schedulers send it to every node at once, so the other nodes keep their workers until the head has
finished with them. Ray is stopped by its pid: `ray stop` would also end the user's other Rays.
"""

import argparse
import contextlib
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil

from kvbaton import KvbatonError
from kvbaton.config_file import read_config

_RAY_ENVIRONMENT = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",  # kvbaton has drained by then, and Ray's would wait for a gone head
}
_OBJECT_STORE_BYTES = 100 << 20  # only start-up data goes through it; Ray's default is 30% of the memory
_MAX_OPEN_FILES = 65536
_EXIT_S = 5.0  # that the head takes to end, after draining
_POLL_S = 0.1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

Process = subprocess.Popen[bytes]


class _Stopped(Exception):
    """A stop signal came."""


def run_head(ray_start: Sequence[str], folder: Path, config_path: str, num_nodes: int) -> None:
    _prevent_metadata_requests()
    address_file = folder / "ray_current_cluster"  # Ray writes it once the node is up
    # The monitor is for Ray's autoscaler, and opens a port that asks for no token.
    with _running([*ray_start, "--include-dashboard=false", "--no-monitor"]) as ray:
        _wait_until(lambda: address_file.exists() and bool(address_file.read_text()), ray)
        address = address_file.read_text()
        os.environ["RAY_ADDRESS"] = address
        if num_nodes > 1:
            _run([sys.executable, str(Path(__file__).with_name("wait_for_nodes.py")), config_path, str(num_nodes)], ray)
        _run(["kvbaton", "serve", "--config", config_path, "--address", address], ray)


def run_other_node(ray_start: Sequence[str], drain_s: float) -> None:
    with _running(ray_start) as ray:
        try:
            _wait_until(lambda: False, ray)
        except _Stopped:
            deadline_s = time.monotonic() + drain_s + _EXIT_S
            _wait_until(lambda: not _has_workers() or time.monotonic() > deadline_s, ray)


def _prevent_metadata_requests() -> None:
    """A head asks which cloud it is on, even with usage statistics off, unless it finds this file."""
    with contextlib.suppress(FileExistsError), (Path.home() / "ray_bootstrap_config.yaml").open("x") as file:
        file.write("{}\n")


def _has_workers() -> bool:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith("ray::Rank"):
                return True
    return False


@contextlib.contextmanager
def _running(command: Sequence[str]) -> Iterator[Process]:
    """The command has a session of its own, so that only this program tells it when to stop."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def _run(command: Sequence[str], ray: Process) -> None:
    """Run a command that needs Ray. If it fails it has said why, and this program ends with its status."""
    with _running(command) as process:
        _wait_until(lambda: process.poll() is not None, ray)
    if process.returncode:
        sys.exit(process.returncode)


def _wait_until(condition: Callable[[], bool], ray: Process) -> None:
    while not condition():
        if ray.poll() is not None:
            raise KvbatonError(f"Ray ended on this node, with status {ray.returncode}")
        time.sleep(_POLL_S)


def _stop_once(*_: object) -> None:
    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_IGN)
    raise _Stopped


def _raise_open_files_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(_MAX_OPEN_FILES, hard)), hard))


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=1, help="how many the head waits for, counting itself")
    parser.add_argument("config", help="what to serve, as a YAML file")
    parser.add_argument("ray_start", nargs=argparse.REMAINDER, help="this node's `ray start` command")
    options = parser.parse_args()
    if options.ray_start[:2] != ["ray", "start"]:
        parser.error("the config must be followed by a `ray start` command")
    return options


def main() -> None:
    options = _parse_options()
    config = read_config(options.config)
    os.environ.update(_RAY_ENVIRONMENT)
    _raise_open_files_limit()
    folder = Path(tempfile.mkdtemp(prefix="kvbaton-", dir="/tmp"))  # short, as Ray puts Unix sockets deep inside
    ray_start = [*options.ray_start, "--block", f"--temp-dir={folder}", f"--object-store-memory={_OBJECT_STORE_BYTES}"]
    print(f"Ray's logs are in {folder}/session_latest/logs, and stay there after a failure", flush=True)

    with contextlib.suppress(_Stopped):
        for stop_signal in _STOP_SIGNALS:
            signal.signal(stop_signal, _stop_once)
        if "--head" in ray_start:
            run_head(ray_start, folder, options.config, options.nodes)
        else:
            run_other_node(ray_start, config.timeouts.drain_s)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    try:
        main()
    except KvbatonError as error:
        sys.exit(f"kvbaton: {error}")
