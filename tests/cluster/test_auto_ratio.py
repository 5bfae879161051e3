import contextlib
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx

from .conftest import EXACT, at_rest, eventually, tokens


@contextlib.contextmanager
def traffic(client, prompt, max_tokens):
    """Requests one after another from several users. None finds its prompt cached, and all get the same answer."""

    def keep_asking():
        while not enough.is_set():
            salt = secrets.token_hex()
            answers.add(tuple(client.generate(prompt, max_tokens=max_tokens, cache_salt=salt, **EXACT).token_ids))

    answers, enough = set(), threading.Event()
    with ThreadPoolExecutor(6) as threads:
        users = [threads.submit(keep_asking) for _ in range(6)]
        try:
            yield
        finally:
            enough.set()
    assert [user.exception() for user in users] == [None] * 6
    assert len(answers) == 1


def test_roles_follow_the_traffic(cluster, client):
    def num_prefill():
        return sum(worker["role"] == "prefill" for worker in client.status()["workers"])

    slo = client.status()["slo"]
    try:
        assert client.apply({"ratio": "auto", "slo": {"ttft_ms": 100}})["ratio"] == "auto"
        assert (num_prefill(), client.status()["ratio_in_force"]) == (1, "1:2")
        with traffic(client, tokens(1, 2000), max_tokens=2):  # more prompts than even two workers can take
            eventually(lambda: client.status()["ratio_in_force"] == "colocated")
            assert (num_prefill(), client.status()["ratio"]) == (0, "auto")
    finally:
        client.apply({"slo": slo})
    log = "\n".join(line["message"] for line in httpx.get(f"{cluster.url}/logs").json()["lines"])
    assert " -> colocated, as prompts need" in log
    at_rest(client, 3)
