"""Starting and stopping, each on a cluster of its own: errors name their cause, and nothing is left behind."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from kvbaton import Client, Cluster, ConfigError, StartError, UnavailableError
from kvbaton.cluster.launch.supervisor import Backoff

from .conftest import EXACT, alive, at_rest, eventually, process_tree, titled, tokens


def shared_memory():
    """Without the semaphores of `kvbaton tune`, whose tests may run meanwhile."""
    return set(Path("/dev/shm").glob("*")) - set(Path("/dev/shm").glob("sem.mp-*"))


@contextmanager
def command(*arguments):
    """Runs kvbaton. `process.note()` records its process tree, and none of that may outlast the block."""
    segments, processes, folders = shared_memory(), [], []
    process = subprocess.Popen(
        [sys.executable, "-m", "kvbaton", *map(str, arguments)],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    )

    def note():
        processes[:] = process_tree(process.pid)
        folders[:] = [Path(child.environ()["HOME"]) for child in processes[0].children()]
        return processes

    process.note = note
    try:
        yield process
        process.wait(60)
        eventually(lambda: not alive(processes) and not any(folder.exists() for folder in folders), 30)
        assert processes and shared_memory() <= segments
    finally:
        process.kill()
        process.communicate()


@pytest.fixture
def config(model, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(f"model: {model}\nworkers: 1\ndevice: cpu\nserver: {{port: 0}}\nstate_dir: {tmp_path}")
    return path


def test_sigterm_drains(config):
    with command("serve", config) as serve, Client(serve.stdout.readline().split()[-1], retry_s=0) as client:
        serve.note()
        stream = client.stream(tokens(1, 10), max_tokens=6000, **EXACT)
        pieces = [next(stream)]
        serve.terminate()
        pieces += stream
        assert (pieces[-1].finish_reason, pieces[-1].usage.completion_tokens) == ("length", 6000)
        assert serve.wait() == 0
        with pytest.raises(UnavailableError):
            client.generate("Hello")


def test_sigkill_leaves_nothing(config):
    config.write_text(config.read_text().replace("workers: 1", "workers: 2\nlocal_prefill: never"))
    with command("serve", config) as serve, Client(serve.stdout.readline().split()[-1]) as client:
        assert client.generate(tokens(1, 100), max_tokens=2, **EXACT).trace.blocks_moved
        titled(serve.note(), "ray::RankActor")[0].kill()
        serve.kill()


@pytest.mark.parametrize("victim", ["gcs_server", "raylet", "daemon"])
def test_without_ray_or_the_daemon_it_ends_and_leaves_nothing(config, victim):
    with command("serve", config) as serve, Client(serve.stdout.readline().split()[-1], retry_s=0) as client:
        client.generate("Hello", max_tokens=1)
        processes = serve.note()
        [daemon] = processes[0].children()
        next((process for process in processes if process.name() == victim), daemon).kill()
        assert serve.wait(30) != 0
        with pytest.raises(UnavailableError):
            client.status()


def test_ctrl_c_during_start_up_leaves_nothing(config):
    with command("generate", "Hello", "--config", config) as generate:
        eventually(lambda: titled(generate.note(), "ray::RankActor"))
        generate.send_signal(signal.SIGINT)
        assert generate.wait() == 130


def test_too_few_gpus_is_an_error_and_the_environment_is_untouched(model):
    environment = dict(os.environ)
    with pytest.raises(StartError, match=r"GPUs: 64 needed for 32 workers, \d+ available"):
        Cluster.start(model=model, device="cuda", workers=32, tensor_parallel=2)
    assert dict(os.environ) == environment


def test_a_port_in_use_is_named(model):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(StartError, match=r"server\.port.*in use"):
        Cluster.start(model=model, workers=1, server={"port": taken.getsockname()[1]})


def test_listening_beyond_loopback_needs_a_key_or_an_opt_in(model, monkeypatch):
    monkeypatch.delenv("KVBATON_API_KEY", raising=False)
    with pytest.raises(ConfigError, match="allow_keyless"):
        Cluster.start(model=model, server={"host": "0.0.0.0"})


def test_a_crash_loop_backs_off_and_a_stable_run_forgives_it():
    backoff, delays = Backoff(), []
    for lived_s in [1] * 9 + [100]:
        backoff.ended(lived_s)
        delays.append(backoff.delay_s)
    assert delays == [0, 0, 1, 2, 4, 8, 16, 30, 30, 0]


def test_tensor_parallel_matches_one_rank_and_a_dead_rank_replaces_its_worker(client, model, capfd):
    settings = EXACT | {"max_tokens": 4, "logprobs": 1}
    expected = client.generate(tokens(7, 100), **settings)
    with Cluster.start(
        model=model, device="cpu", tensor_parallel=2, local_prefill="never", kv={"block_size": 16}
    ) as cluster:
        result = cluster.client.generate(tokens(7, 100), **settings)
        assert (result.token_ids, result.trace.blocks_moved) == (expected.token_ids, 7)
        assert result.logprobs["token_logprobs"] == pytest.approx(expected.logprobs["token_logprobs"], abs=0.05)

        before = {worker["pid"] for worker in cluster.client.status()["workers"]}
        ranks = titled(process_tree(cluster._daemon.pid), "ray::RankActor")
        next(rank for rank in ranks if rank.pid not in before).kill()
        assert cluster.client.generate(tokens(7, 100), **settings).token_ids == expected.token_ids
        eventually(lambda: len(alive(ranks)) == 2)
        assert len(before & {worker["pid"] for worker in at_rest(cluster.client, 2)["workers"]}) == 1
    assert (os.cpu_count() or 1) >= 4 or "4 worker processes share" in capfd.readouterr().err
