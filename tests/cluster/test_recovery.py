"""Real processes are killed and frozen under real streams."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from .conftest import EXACT, alive, at_rest, eventually, process_tree, titled, tokens

SEEDED = {"temperature": 1, "seed": 3, "ignore_eos": True}
CALLS = [
    (tokens(1, 50), EXACT | {"max_tokens": 3000}),
    (tokens(2, 70), SEEDED | {"max_tokens": 40, "allowed_token_ids": list(range(60, 90)), "bad_words": ["ab", "c"]}),
    (tokens(3, 10_000), EXACT | {"max_tokens": 40}),
]


def rest_of(stream):
    return [token for piece in stream for token in piece.token_ids]


@pytest.fixture(scope="module")
def undisturbed(cluster):
    return [cluster.client.generate(prompt, **settings).token_ids for prompt, settings in CALLS]


@pytest.mark.parametrize("victim", ["prefill", "decode"])
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=lambda fault: fault.name)
def test_streams_at_every_stage_outlive_a_worker(cluster, undisturbed, victim, fault):
    client = cluster.client
    client.apply({"workers": 2, "ratio": "1:1"})
    before = at_rest(client, 2)
    pids = {worker["role"]: worker["pid"] for worker in before["workers"]}
    decoding, handing_off, prefilling = (
        client.stream(prompt, **settings, cache_salt=f"{victim} {fault}") for prompt, settings in CALLS
    )
    with ThreadPoolExecutor(1) as pool:
        outputs = [next(decoding).token_ids + next(decoding).token_ids]
        os.kill(pids["decode"], signal.SIGSTOP)  # holds the first two streams where they are
        outputs.append(next(handing_off).token_ids)
        long = pool.submit(rest_of, prefilling)
        eventually(lambda: any(w["running"] for w in client.status()["workers"] if w["pid"] == pids["prefill"]))
        process = psutil.Process(pids[victim])
        process.send_signal(fault)
        if victim == "prefill":
            os.kill(pids["decode"], signal.SIGCONT)
        outputs = [outputs[0] + rest_of(decoding), outputs[1] + rest_of(handing_off), long.result()]

    after = at_rest(client, 2)
    assert outputs == undisturbed
    assert after["totals"]["replays"] - before["totals"]["replays"] >= (3 if victim == "decode" else 2)
    assert sorted(worker["role"] for worker in after["workers"]) == ["decode", "prefill"]
    eventually(lambda: not alive([process]))


def test_a_stream_and_a_job_outlive_the_router(cluster, client):
    client.set_ratio("2:1")
    schema = {"type": "array", "items": {"enum": ["left", "right"]}, "minItems": 300, "maxItems": 300}
    settings = {"temperature": 1, "seed": 3, "max_tokens": 6000}
    settings["response_format"] = {"type": "json_schema", "json_schema": {"name": "turns", "schema": schema}}
    expected = client.generate(tokens(5, 500), **settings)
    pids = {worker["pid"] for worker in client.status()["workers"]}
    job = client.submit([tokens(tag, 30) for tag in range(40)], max_tokens=500, **EXACT)
    stream = client.stream(tokens(5, 500), **settings)
    pieces = [next(stream), next(stream)]
    (head,) = titled(process_tree(cluster._daemon.pid), "ray::Head")
    head.kill()
    pieces += stream
    assert "".join(piece.text for piece in pieces) == expected.text
    assert [len(result.token_ids) for result in job.results()] == [500] * 40
    status = at_rest(client, 3)
    assert status["ratio"] == "2:1" and {worker["pid"] for worker in status["workers"]} == pids
    assert client.generate(tokens(5, 500), max_tokens=2).usage.cached_tokens == 496


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_openai_package_never_notices_the_router_s_death(cluster, client):
    settings = {"model": "", "prompt": tokens(6, 100), "max_tokens": 3000, "temperature": 1, "seed": 5, "n": 2}
    settings["extra_body"] = {"ignore_eos": True}

    def pieces(chunks):
        choices = [chunk.choices[0] for chunk in chunks]
        return [[choice.text for choice in choices if choice.index == index] for index in range(2)]

    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused", max_retries=0) as theirs:
        expected = pieces(list(theirs.completions.create(**settings, stream=True)))
        stream = theirs.completions.create(**settings, stream=True)
        begun = [next(stream) for _ in range(10)]
        (head,) = titled(process_tree(cluster._daemon.pid), "ray::Head")
        head.kill()
        during = theirs.completions.create(**settings | {"max_tokens": 3})
        assert pieces([*begun, *stream]) == expected
    assert during.usage.completion_tokens == 6
    totals = at_rest(client, 3)["totals"]
    assert (totals["requests"], totals["output_tokens"] < 6000) == (4, True)  # both choices were resumed, part-way
