"""Adapters on a real cluster: at its start, from a config file, and when their files change under it."""

import os
import shutil
import signal

import httpx
import pytest

from kvbaton import Cluster, StartError
from kvbaton.cli import main
from kvbaton.engine.model.checkpoint import open_checkpoint
from tests.adapters import random_adapter
from tests.cluster.conftest import EXACT, at_rest, eventually, process_tree, titled, tokens


@pytest.fixture(scope="module")
def table(model):
    return open_checkpoint(str(model))[0].spec.tensors


def test_a_bad_adapter_fails_the_start(model, table, tmp_path):
    (random_adapter(tmp_path, table) / "adapter_config.json").write_text('{"use_dora": true}')
    with pytest.raises(StartError, match=r"the adapter 'mine' has use_dora \(DoRA\)"):
        Cluster.start(model=model, device="cpu", workers=1, adapters={"mine": tmp_path})


def test_neither_a_new_head_nor_a_new_worker_takes_changed_files_for_the_old_ones(model, table, tmp_path, capsys):
    first, folder, other = (random_adapter(tmp_path / str(seed), table, seed=seed) for seed in range(3))
    settings = {"local_prefill": "never", "kv": {"memory": "4MiB"}, "state_dir": tmp_path / "state"}
    with Cluster.start(model=model, device="cpu", adapters={"first": first}, **settings) as cluster:
        client = cluster.client

        def answer(name):
            return client.generate(tokens(1, 40), model=name, max_tokens=16, **EXACT).token_ids

        def holders():
            return {adapter["name"]: adapter["workers"] for adapter in client.status()["adapters"]}

        assert holders() == {"first": [0, 1]}
        (tmp_path / "new.yaml").write_text(f"model: {model}\nadapters:\n  Mine: {folder}\n")
        assert main(["apply", str(tmp_path / "new.yaml"), "--url", cluster.url]) == 0
        assert "adapters: Mine" in capsys.readouterr().out
        assert holders() == {"Mine": [0, 1]}
        expected = answer("Mine")

        shutil.copytree(other, folder, dirs_exist_ok=True)
        (head,) = titled(process_tree(cluster._daemon.pid), "ray::Head")
        head.kill()
        assert answer("Mine") == expected
        os.kill(at_rest(client, 2)["workers"][1]["pid"], signal.SIGKILL)
        eventually(lambda: "has changed since" in httpx.get(f"{cluster.url}/logs").text)
        assert holders() == {"Mine": [0]}
        assert answer("Mine") == expected

        client.apply({"adapters": {"Mine": str(folder), "other": str(other)}})
        assert holders() == {"Mine": [0, 2], "other": [0, 2]}
        assert answer("Mine") == answer("other") != expected
