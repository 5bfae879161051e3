"""Each kind of KV that is not plain attention's meets a killed process, on a cluster of its own."""

import os
import signal

import pytest

from kvbaton import Client, Cluster
from tests.cluster.conftest import EXACT, tokens


@pytest.mark.parametrize("family", ["gemma4", "qwen3_next", "deepseek_v3"])
def test_a_stream_outlives_its_decode_worker(saved, tmp_path, family):
    settings = {"device": "cpu", "local_prefill": "never", "server": {"port": 0}, "state_dir": str(tmp_path)}
    call = EXACT | {"max_tokens": 900}
    with Cluster.start(model=str(saved(family)), **settings) as cluster, Client(cluster.url) as client:
        expected = client.generate(tokens(1, 100), **call).token_ids
        [pid] = [worker["pid"] for worker in client.status()["workers"] if worker["role"] == "decode"]
        stream = client.stream(tokens(1, 100), **call)
        pieces = [next(stream), next(stream)]
        os.kill(pid, signal.SIGKILL)
        pieces += stream
        assert [token for piece in pieces for token in piece.token_ids] == expected
        assert client.status()["totals"]["replays"] == 1
