"""Streams under disconnects, ratio changes and a SIGKILL every 30 s. Every token is checked against a calm run."""

import argparse
import os
import random
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import cycle, pairwise

import psutil

from kvbaton import Client, Cluster, KvbatonError

NUM_CLIENTS = 4
KILL_EVERY_S = 30


@dataclass
class StreamResult:
    verdict: str = "right"
    times_s: list[float] = field(default_factory=list)


def make_calls() -> list[dict]:
    rng = random.Random(0)
    stems = [[rng.randrange(1000, 30000) for _ in range(64)] for _ in range(3)]
    prompts = [rng.choice(stems) + [rng.randrange(1000, 30000) for _ in range(rng.randint(8, 96))] for _ in range(16)]
    settings = {"max_tokens": 64, "ignore_eos": True}
    return [{"prompt": prompt, "temperature": seed % 2, "seed": seed} | settings for seed, prompt in enumerate(prompts)]


def user(client: Client, calls: list[dict], expected: list[list[int]], seed: int, end_s: float) -> list[StreamResult]:
    rng = random.Random(seed)
    results = []
    while time.monotonic() < end_s:
        index = rng.randrange(len(calls))
        result = StreamResult()
        token_ids = []
        num_wanted = len(expected[index])
        if rng.random() < 0.2:  # this client disconnects early
            num_wanted = rng.randint(1, 30)
        try:  # one salt in two is new, so that the caches fill up and evict
            for piece in client.stream(**calls[index], cache_salt=rng.choice(["warm", str(rng.random())])):
                result.times_s.append(time.monotonic())
                token_ids += piece.token_ids
                if len(token_ids) == num_wanted < len(expected[index]):
                    result.verdict = "disconnected"
                    break
            if token_ids != expected[index][:num_wanted]:
                result.verdict = "wrong"
        except KvbatonError:
            result.verdict = "failed"
        results.append(result)
    return results


def memory_mib() -> tuple[int, int]:
    """The memory of all the cluster's processes, and of the head and front ends, which are never replaced."""
    total_bytes = 0
    head_bytes = 0
    for process in psutil.Process().children(recursive=True):
        rss = process.memory_info().rss
        total_bytes += rss
        if " ".join(process.cmdline()).startswith(("ray::Head", "ray::FrontEnd")):
            head_bytes += rss
    return total_bytes >> 20, head_bytes >> 20


def longest_pause_s(results: list[StreamResult], kill_s: float) -> float:
    """The longest gap between two tokens of a stream, of those that overlap the 0.2 s after the kill."""
    gaps = [gap for result in results for gap in pairwise(result.times_s)]
    return max((end_s - start_s for start_s, end_s in gaps if start_s < kill_s + 0.2 and end_s > kill_s), default=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=600)
    options = parser.parse_args()
    calls = make_calls()
    kills_s = []
    rng = random.Random(1)
    settings = {"workers": 3, "local_prefill": "never", "kv": {"memory": "64MiB"}}
    with Cluster.start(model=options.model, **settings) as cluster, ThreadPoolExecutor(NUM_CLIENTS) as pool:
        client = Client(cluster.url, retry_s=0)  # so the cluster alone has to recover
        expected = list(pool.map(lambda call: client.generate(**call).token_ids, calls))
        end_s = time.monotonic() + options.seconds
        ratios = cycle(["2:1", "colocated", "1:2"])
        users = [pool.submit(user, client, calls, expected, seed, end_s) for seed in range(NUM_CLIENTS)]
        while time.monotonic() + KILL_EVERY_S <= end_s + 5:
            time.sleep(KILL_EVERY_S / 2)
            client.set_ratio(next(ratios))
            time.sleep(KILL_EVERY_S / 2 - 0.2)
            victim = rng.choice(client.status()["workers"])
            print(
                "memory {} MiB, head and front ends {} MiB;".format(*memory_mib()),
                f"killing a {victim['role']} worker",
                flush=True,
            )
            kills_s.append(time.monotonic())
            os.kill(victim["pid"], signal.SIGKILL)
        results = [result for future in users for result in future.result()]
        time.sleep(1)
        status = client.status()

    verdicts = [result.verdict for result in results]
    print({verdict: verdicts.count(verdict) for verdict in ("right", "disconnected", "wrong", "failed")})
    print(status["totals"], "blocks still used:", sum(worker["blocks"]["used"] for worker in status["workers"]))
    pauses_s = [longest_pause_s(results, kill_s) for kill_s in kills_s]
    median_s = statistics.median(pauses_s)
    print(f"longest pause at each of {len(kills_s)} kills: median {median_s:.2f} s, most {max(pauses_s):.2f} s")
    if "wrong" in verdicts or "failed" in verdicts:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
