"""One client's heavy requests, each beside another client's stream: that stream's longest gap, and what came back.

The limit on the gap is twice that of the stream alone, or 100 ms if that is more.
"""

import argparse
import json
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any

import httpx

from kvbaton import Client, Cluster
from kvbaton.planner.report import align

Json = dict[str, Any]
# Takes the cluster's client and URL. What it returns says how it went, and is called when the timing is over.
Load = Callable[[Client, str], Callable[[], str]]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ASK = [{"role": "user", "content": "Pick one."}]
LABELS = [f"label-{number}" for number in range(20_000)]
ENUM = {"enum": LABELS}
SENTENCE = "The harbour was quiet until the boats came back with the tide. "  # of 13 tokens
TIMEOUT_S = 120


def with_schema(schema: Json, **fields: Any) -> Json:
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return {"messages": ASK, "max_tokens": 16, "response_format": response_format} | fields


def post(path: str, body: Json, is_right: Callable[[Json], bool] = lambda choice: True) -> Load:
    """`is_right` judges each choice."""
    content = json.dumps(body).encode()

    def load(_: Client, url: str) -> Callable[[], str]:
        response = httpx.post(url + path, content=content, timeout=TIMEOUT_S, trust_env=False)
        return partial(judge, response, body.get("n", 1), is_right)

    return load


def judge(response: httpx.Response, num_choices: int, is_right: Callable[[Json], bool]) -> str:
    if response.is_error:
        return f"{response.status_code}: {response.json()['error']['message'][:90]}"
    choices = response.json()["choices"]
    return "right" if len(choices) >= num_choices and all(map(is_right, choices)) else "WRONG"


def is_label(text: str) -> bool:
    return json.loads(text) in LABELS


def labelling_job(client: Client, _: str) -> Callable[[], str]:
    job = client.submit([f"Label item {number}." for number in range(300)], **without_messages(with_schema(ENUM)))
    texts = [result.text for result in job.results()]
    return lambda: "right" if len(texts) == 300 and all(map(is_label, texts)) else "WRONG"


def without_messages(body: Json) -> Json:
    return {name: value for name, value in body.items() if name != "messages"}


def after_a_client_that_left(leaving: Json, staying: Json) -> Load:
    content, then = json.dumps(leaving).encode(), post(CHAT, staying)

    def load(client: Client, url: str) -> Callable[[], str]:
        for _ in range(4):
            with suppress(httpx.TimeoutException):
                httpx.post(url + CHAT, content=content, timeout=httpx.Timeout(10, read=0.05), trust_env=False)
        return then(client, url)

    return load


def tool(number: int) -> Json:
    properties = {f"field_{index}": {"type": "string", "description": SENTENCE} for index in range(3)}
    return {"type": "function", "function": {"name": f"tool_{number}", "parameters": {"properties": properties}}}


def object_of(num_properties: int, required: bool) -> Json:
    names = [f"p{number}" for number in range(num_properties)]
    properties = {name: {"type": "integer"} for name in names}
    return {"type": "object", "properties": properties, "required": names if required else []}


def known_faults() -> dict[str, Load]:
    call = {"id": "call", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    results = [{"role": "tool", "tool_call_id": "call", "content": "ok"}] * 90_000
    tool_messages = {"messages": [*ASK, {"role": "assistant", "tool_calls": [call]}, *results]}
    padded = {"messages": ASK, "max_tokens": 4, "user": "x" * (600 << 10)}
    many_keys = dict.fromkeys(map(str, range(1_200_000)), 1)
    whole_bias = dict.fromkeys(map(str, range(49_152)), -1) | {"504": 100}
    short = {"prompt": "Once", "max_tokens": 8}
    return {
        "job of 300, enum of 20,000": labelling_job,
        "enum of 20,000, n=128": post(
            CHAT, with_schema(ENUM, n=128), lambda choice: is_label(choice["message"]["content"])
        ),
        "1 MB pattern, n=32": post(CHAT, with_schema({"type": "string", "pattern": "ab" * 500_000}, n=32)),
        "15 MB description, n=128": post(
            CHAT,
            with_schema({"type": "boolean", "description": "x" * 15_000_000}, n=128),
            lambda choice: choice["message"]["content"] in ("true", "false"),
        ),
        "1,500 optional properties": post(CHAT, with_schema(object_of(1500, required=False))),
        "nested repeats": post(CHAT, with_schema({"type": "string", "pattern": "^(((a{1,99}){1,99}){1,99}){1,99}$"})),
        "1 MB const": post(CHAT, with_schema({"const": "ab" * 500_000})),
        "90,000 tool messages": post(CHAT, tool_messages),
        "600 KB, after four of those left": after_a_client_that_left(tool_messages, padded),
        "1.2 million keys in metadata": post(CHAT, {"messages": ASK, "metadata": many_keys}),
        "1.2 million keys in logit_bias": post(COMPLETIONS, short | {"logit_bias": many_keys}),
        "whole logit_bias, n=128": post(
            COMPLETIONS, short | {"logit_bias": whole_bias, "n": 128}, lambda choice: choice["text"] == "The" * 8
        ),
        "echo, logprobs, n=128": post(
            COMPLETIONS,
            {"prompt": SENTENCE * 40, "max_tokens": 4, "echo": True, "logprobs": 5, "n": 128},
            lambda choice: choice["text"].startswith(SENTENCE * 40) and len(choice["logprobs"]["tokens"]) > 500,
        ),
    }


def ten_times_the_usual() -> dict[str, Load]:
    short = {"prompt": "Once", "max_tokens": 16}
    chat = {"messages": ASK, "max_tokens": 16}
    turns = [{"role": ("user", "assistant")[number % 2], "content": SENTENCE} for number in range(101)]
    words = [f"word{number}" for number in range(500)]
    grammar = "start: " + " ".join(f"r{number}" for number in range(200)) + "\n"
    grammar += "".join(f'r{number}: "a{number}" | "b{number}"\n' for number in range(200))
    return {
        "prompt of 5,000 tokens": post(COMPLETIONS, short | {"prompt": SENTENCE * 385}),
        "40 prompts": post(COMPLETIONS, short | {"prompt": words[:40]}),
        "101 messages": post(CHAT, chat | {"messages": turns}),
        "50 tools, enforced": post(CHAT, chat | {"tools": list(map(tool, range(50))), "tool_choice": "required"}),
        "n=40": post(COMPLETIONS, short | {"n": 40}),
        "n=40, top_p and penalties": post(COMPLETIONS, short | {"n": 40, "top_p": 0.9, "frequency_penalty": 0.5}),
        "40 beams": post(COMPLETIONS, short | {"n": 40, "use_beam_search": True}),
        "20 top_logprobs, n=10": post(CHAT, chat | {"logprobs": True, "top_logprobs": 20, "n": 10}),
        "prompt_logprobs of 2,000 tokens": post(COMPLETIONS, short | {"prompt": SENTENCE * 150, "prompt_logprobs": 10}),
        "40 stop strings": post(COMPLETIONS, short | {"stop": words[:40]}),
        "3,000 in logit_bias": post(COMPLETIONS, short | {"logit_bias": dict.fromkeys(map(str, range(3000)), -5)}),
        "10,000 allowed_token_ids": post(COMPLETIONS, short | {"allowed_token_ids": list(range(10_000))}),
        "100 stop_token_ids": post(COMPLETIONS, short | {"stop_token_ids": list(range(100))}),
        "500 bad_words": post(COMPLETIONS, short | {"bad_words": words}),
        "schema of 200 properties": post(CHAT, with_schema(object_of(200, required=True))),
        "400 optional properties": post(CHAT, with_schema(object_of(400, required=False))),
        "regex of 4,000 characters": post(COMPLETIONS, short | {"structured_outputs": {"regex": "|".join(words)}}),
        "500 choices": post(COMPLETIONS, short | {"structured_outputs": {"choice": words}}),
        "grammar of 200 rules": post(COMPLETIONS, short | {"structured_outputs": {"grammar": grammar}}),
        "metadata, user and cache_salt": post(
            CHAT, chat | {"metadata": dict.fromkeys(words[:160], "x" * 500), "user": "u" * 640, "cache_salt": "s" * 640}
        ),
    }


@contextmanager
def timing_a_stream(client: Client) -> Iterator[list[float]]:
    """Yields the list that gets its gaps, in ms."""
    times_s: list[float] = []
    is_over = threading.Event()

    def read() -> None:
        for _ in client.stream("Once", max_tokens=6000, temperature=0, ignore_eos=True):
            times_s.append(time.perf_counter())
            if is_over.is_set():
                break

    reader = threading.Thread(target=read)
    reader.start()
    while len(times_s) < 5:
        time.sleep(0.01)
    gaps_ms: list[float] = []
    try:
        yield gaps_ms
        time.sleep(0.2)
    finally:
        is_over.set()
        reader.join()
    gaps_ms += [1000 * (later - earlier) for earlier, later in pairwise(times_s[4:])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the cases whose names have one of these in them")
    parser.add_argument("--ratio", default="1:1")
    options = parser.parse_args()
    cases = known_faults() | ten_times_the_usual()
    chosen = [name for name in cases if any(part in name for part in options.only or [""])]
    with (
        tempfile.TemporaryDirectory() as state_dir,
        Cluster.start(model="HuggingFaceTB/SmolLM2-135M-Instruct", ratio=options.ratio, state_dir=state_dir) as cluster,
    ):
        client = cluster.client
        with timing_a_stream(client) as gaps_ms:
            time.sleep(5)
        calm_ms = max(gaps_ms)
        limit_ms = max(2 * calm_ms, 100)
        rows = [
            ["beside", "longest gap, ms", "to calm", "took, s", "answer"],
            ["nothing", f"{calm_ms:.0f}", "", "", ""],
        ]
        for name in chosen:
            with timing_a_stream(client) as gaps_ms:
                began_s = time.perf_counter()
                outcome = cases[name](client, cluster.url)
                took_s = time.perf_counter() - began_s
            gap = f"{max(gaps_ms):.0f}" + (" OVER" if max(gaps_ms) > limit_ms else "")
            rows.append([name, gap, f"{max(gaps_ms) / calm_ms:.1f}x", f"{took_s:.2f}", outcome()])
        print(align(rows, left=True))
        print(f"workers lost: {client.status()['totals']['lost_workers']}")


if __name__ == "__main__":
    main()
