"""Two front ends on one port, through a death of each kind and then a drain."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from kvbaton import Cluster
from tests.cluster.conftest import EXACT, eventually, process_tree, titled, tokens

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # completions, in the `openai` package

KEY = {"authorization": "Bearer key"}
LONG = {"model": "", "prompt": tokens(1, 20), "extra_body": EXACT}


@pytest.fixture(scope="module")
def pair(model, tmp_path_factory):
    settings = {"workers": 1, "server": {"processes": 2, "api_key": "key"}, "kv": {"memory": "64MiB"}}
    with Cluster.start(model=model, device="cpu", state_dir=tmp_path_factory.mktemp("state"), **settings) as cluster:
        yield cluster


def pids_of(cluster):
    return [front_end["pid"] for front_end in cluster.client.status()["front_ends"]]


def stop(process):
    """Until the signal has reached every thread, one of them may still accept a connection."""
    process.suspend()
    eventually(lambda: all(stat.read_text().rpartition(") ")[2][0] == "T" for stat in thread_stats(process)))


def thread_stats(process):
    return Path(f"/proc/{process.pid}/task").glob("*/stat")


@contextmanager
def a_client_of_each(cluster):
    """Each has one connection, which it makes while the other front end is stopped."""
    with ExitStack() as stack:
        clients = []
        for other in map(psutil.Process, reversed(pids_of(cluster))):
            http = stack.enter_context(httpx.Client(base_url=cluster.url, headers=KEY, trust_env=False, timeout=60))
            stop(other)
            try:
                http.get("/health").raise_for_status()
            finally:
                other.resume()
            clients.append(openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="key", http_client=http, max_retries=0))
        yield clients


def test_they_behave_as_one(pair):
    with a_client_of_each(pair) as (first, second):
        stored = first.responses.create(model="", input="Hello", max_output_tokens=4)
        assert second.responses.retrieve(stored.id) == stored
        later = second.responses.create(model="", input="Go on", previous_response_id=stored.id, max_output_tokens=4)
        assert later.usage.input_tokens > stored.usage.input_tokens

        job = second._client.post("/jobs", json={}).json()
        assert first._client.get(f"/jobs/{job['id']}").json()["state"] == job["state"]
        assert first.models.list().data == second.models.list().data
        for http in first._client, second._client:
            assert "kvbaton_requests_total 2.0" in http.get("/metrics").text
            assert all(response.id[:29] in http.get("/logs").text for response in (stored, later))
            assert http.get("/jobs", headers={"authorization": "Bearer wrong"}).status_code == 401


def test_a_death_breaks_only_its_own_connections_and_jobs_go_on(pair):
    before = pids_of(pair)
    job = pair.client.submit([tokens(tag, 30) for tag in range(200)], max_tokens=200, **EXACT)
    with a_client_of_each(pair) as clients:
        broken, kept = (client.completions.create(**LONG, max_tokens=3000, stream=True) for client in clients)
        next(broken), next(kept)
        assert [front_end["requests"] > 0 for front_end in pair.client.status()["front_ends"]] == [True, True]
        os.kill(before[0], signal.SIGKILL)
        with pytest.raises((httpx.TransportError, openai.APIConnectionError)):
            list(broken)
        assert len(list(kept)) == 2999
    assert [len(result.token_ids) for result in job.results()] == [200] * 200
    after = pids_of(pair)
    assert (after[0] != before[0], after[1]) == (True, before[1])


def test_the_head_is_light(pair):
    (head,) = titled(process_tree(pair._daemon.pid), "ray::Head")
    assert not any("libtorch" in each.path or "tokenizers" in each.path for each in head.memory_maps())


def test_a_drain_lets_the_streams_of_both_finish(pair):
    with a_client_of_each(pair) as clients, ThreadPoolExecutor(2) as pool:
        streams = [client.completions.create(**LONG, max_tokens=4000, stream=True) for client in clients]
        lengths = pool.map(lambda stream: len(list(stream)), streams)
        pair._daemon.drain()
        eventually(lambda: httpx.get(f"{pair.url}/health").status_code == 503)
        assert list(lengths) == [4000, 4000]
    assert pair._daemon.wait() == 0
