"""Pools and stages as real processes."""

import os
import signal

import psutil
import pytest

from kvbaton import Cluster, KvbatonError
from tests.cluster.conftest import EXACT, at_rest, tokens

CALL = EXACT | {"max_tokens": 600}


def pools(status):
    return sorted((each["pool"], each["role"], each["stages"], len(each["rank_nodes"])) for each in status["workers"])


def earlier_stage_of(leader_pid):
    """The rank whose relay leads to the leader. A prefill worker of one rank has no connection to either."""
    leader = psutil.Process(leader_pid)
    ends = {connection.raddr for connection in leader.net_connections() if connection.raddr}
    ranks = [each for each in leader.parent().children() if "RankActor" in " ".join(each.cmdline()) and each != leader]
    return next(rank for rank in ranks if any(each.laddr in ends for each in rank.net_connections()))


def test_a_lost_stage_costs_a_pause_and_a_ratio_resizes_the_pools(model, tmp_path):
    settings = {"device": "cpu", "local_prefill": "never", "server": {"port": 0}, "state_dir": tmp_path}
    with Cluster.start(model=model, decode={"pipeline_parallel": 2}, **settings) as cluster:
        client = cluster.client
        status = client.status()
        assert pools(status) == [("decode", "decode", 2, 2), ("prefill", "prefill", 1, 1)]
        stage = earlier_stage_of(next(each["pid"] for each in status["workers"] if each["pool"] == "decode"))
        expected = client.generate(tokens(1, 100), **CALL)
        assert expected.trace.blocks_moved

        stream = client.stream(tokens(1, 100), **CALL)
        pieces = [next(stream), next(stream), next(stream)]
        os.kill(stage.pid, signal.SIGKILL)
        pieces += stream
        assert [token for piece in pieces for token in piece.token_ids] == expected.token_ids
        assert client.status()["totals"]["replays"] == 1

        status = client.apply({"ratio": "2:1"})
        assert (status["ratio"], status["last_change"]) == ("2:1", "prefill workers 1 -> 2, as the config asks")
        assert pools(at_rest(client, 3)) == [("decode", "decode", 2, 2), *[("prefill", "prefill", 1, 1)] * 2]
        assert client.generate(tokens(1, 100), cache_salt="new", **CALL).token_ids == expected.token_ids
        with pytest.raises(KvbatonError, match="has a pool for each role"):
            client.set_ratio("colocated")
