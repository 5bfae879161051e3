"""A process that freezes as it starts is given up, and one that is only slow is not."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest

from kvbaton import Client, StartError
from kvbaton.engine.config import Config
from kvbaton.process.launch import Daemon
from tests.cluster.conftest import EXACT, alive, at_rest, eventually, process_tree, titled, tokens
from tests.hosts.hub import GatedHub

TIMEOUTS = {"step_s": 3, "silence_s": 3}
FROZEN_AFTER_S = sum(TIMEOUTS.values())


@contextmanager
def starting(state_dir, **settings):
    """Yields a daemon, and the future of its URL."""
    common = {"workers": 1, "device": "cpu", "timeouts": TIMEOUTS, "server": {"port": 0}, "state_dir": state_dir}
    daemon = Daemon(Config.parse(common | settings), address=None, verbose=False)
    with ThreadPoolExecutor(1) as pool:
        try:
            yield daemon, pool.submit(daemon.wait_until_serving)
        finally:
            daemon.stop()


def freeze_in_its_imports(daemon, title, besides=()):
    """Freeze the next process of that title to import something heavy, which it does only once it is called."""

    def importing():
        for process in titled(process_tree(daemon.pid), title):
            with suppress(psutil.NoSuchProcess):
                if process not in besides and any("libtorch" in each.path for each in process.memory_maps()):
                    return process
        return None

    process = eventually(importing)
    process.suspend()
    return process


def test_a_frozen_rank_fails_the_start(model, tmp_path):
    with starting(tmp_path, model=model, tensor_parallel=2) as (daemon, url):
        rank = freeze_in_its_imports(daemon, "ray::RankActor")
        with pytest.raises(StartError, match=r"rank [01] of worker 0 answered nothing for 6 s"):
            url.result(60)
        assert not alive([rank])


def test_a_frozen_daemon_fails_the_start(model, tmp_path, monkeypatch):
    monkeypatch.setattr("kvbaton.process.launch._STOP_S", 0.1)
    with starting(tmp_path, model=model) as (daemon, url):
        processes = eventually(lambda: titled(found := process_tree(daemon.pid), "ray::FrontEnd") and found)
        processes[0].suspend()
        with pytest.raises(StartError, match="the cluster's process answered nothing for 6 s"):
            url.result(60)
        assert not alive(processes)


def test_slow_downloads_go_on_and_frozen_replacements_are_replaced(model, tmp_path, monkeypatch):
    def stall(file):
        if file in ("config.json", "model.safetensors"):  # the front end's download, and the worker's
            time.sleep(FROZEN_AFTER_S + 1)

    with GatedHub("127.0.0.1", model, "hf_token") as hub:
        hub.before_download = stall
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", hub.token)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        with starting(tmp_path, model="tests/slow") as (daemon, url), Client(url.result()) as client:
            assert {"config.json", "model.safetensors"} <= {file for _, file in hub.downloads}
            expected = client.generate(tokens(1, 20), max_tokens=4, **EXACT).token_ids

            for title in ("ray::FrontEnd", "ray::RankActor"):
                (first,) = titled(process_tree(daemon.pid), title)
                first.kill()
                second = freeze_in_its_imports(daemon, title, besides=[first])
                eventually(lambda frozen=second: not alive([frozen]), 60)
                assert client.generate(tokens(1, 20), max_tokens=4, **EXACT).token_ids == expected
            assert [worker["id"] for worker in at_rest(client, 1)["workers"]] == [2]
