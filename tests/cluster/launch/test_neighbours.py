"""The workers of a real cluster share one copy of the weights and one table of leases, whoever comes and goes."""

import os
import signal
from pathlib import Path

import pytest

from kvbaton.engine.runtime.load import vector_paths
from tests.cluster.conftest import EXACT, at_rest, eventually, tokens

pytestmark = pytest.mark.skipif(
    not Path("/proc/self/maps").exists() or not vector_paths(), reason="reads /proc, and needs the native kernels"
)


def shared_files(status):
    """The sets of files that the workers have mapped, by name, permissions and inode."""

    def of(pid):
        lines = [line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
        named = [line for line in lines if len(line) > 5 and line[5].endswith(("-weights", "-leases"))]
        return frozenset((line[5].rpartition("-")[2], line[1], line[4]) for line in named)

    return {of(worker["pid"]) for worker in status["workers"]}


def test_a_replacement_and_an_added_worker_join_those_that_are_left(client):
    before = at_rest(client, 3)
    (files,) = shared_files(before)
    assert {file[:2] for file in files} == {("weights", "r--s"), ("leases", "rw-s")}
    expected = client.generate(tokens(5, 300), max_tokens=200, **EXACT).token_ids

    stream = client.stream(tokens(5, 300), max_tokens=200, **EXACT)
    first = next(stream)
    oldest = min(before["workers"], key=lambda worker: worker["id"])
    os.kill(oldest["pid"], signal.SIGKILL)
    assert [token for chunk in (first, *stream) for token in chunk.token_ids] == list(expected)

    client.apply({"workers": 4})
    eventually(lambda: oldest["id"] not in {worker["id"] for worker in client.status()["workers"]})
    assert shared_files(at_rest(client, 4)) == {files}
