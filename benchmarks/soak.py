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

NUM_CLIENTS, KILL_EVERY_S = 4, 30


@dataclass
class Outcome:
    verdict: str = "right"
    times_s: list[float] = field(default_factory=list)


def make_calls() -> list[dict]:
    rng = random.Random(0)
    stems = [[rng.randrange(1000, 30000) for _ in range(64)] for _ in range(3)]
    prompts = [rng.choice(stems) + [rng.randrange(1000, 30000) for _ in range(rng.randint(8, 96))] for _ in range(16)]
    settings = {"max_tokens": 64, "ignore_eos": True}
    return [{"prompt": p, "temperature": seed % 2, "seed": seed} | settings for seed, p in enumerate(prompts)]


def user(client: Client, calls: list[dict], expected: list[list[int]], seed: int, end_s: float) -> list[Outcome]:
    rng, outcomes = random.Random(seed), []
    while time.monotonic() < end_s:
        index, outcome, token_ids = rng.randrange(len(calls)), Outcome(), []
        num_wanted = rng.randint(1, 30) if rng.random() < 0.2 else len(expected[index])
        try:  # one salt in two is new, so that the caches fill up and evict
            for piece in client.stream(**calls[index], cache_salt=rng.choice(["warm", str(rng.random())])):
                outcome.times_s.append(time.monotonic())
                token_ids += piece.token_ids
                if len(token_ids) == num_wanted < len(expected[index]):
                    outcome.verdict = "disconnected"
                    break
            if token_ids != expected[index][:num_wanted]:
                outcome.verdict = "wrong"
        except KvbatonError:
            outcome.verdict = "failed"
        outcomes.append(outcome)
    return outcomes


def memory_mb() -> tuple[int, int]:
    """Of all the cluster's processes, and of the head, which is never replaced."""
    sizes = {" ".join(p.cmdline()) + str(p.pid): p.memory_info().rss for p in psutil.Process().children(recursive=True)}
    return sum(sizes.values()) >> 20, sum(size for name, size in sizes.items() if name.startswith("ray::Head")) >> 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=600)
    options = parser.parse_args()
    calls, kills_s, rng = make_calls(), [], random.Random(1)
    settings = {"workers": 3, "local_prefill": "never", "kv": {"memory": "64MiB"}}
    with Cluster.start(model=options.model, **settings) as cluster, ThreadPoolExecutor(NUM_CLIENTS) as pool:
        client = Client(cluster.url, retry_s=0)  # so the cluster alone has to recover
        expected = list(pool.map(lambda call: client.generate(**call).token_ids, calls))
        end_s, ratios = time.monotonic() + options.seconds, cycle(["2:1", "colocated", "1:2"])
        users = [pool.submit(user, client, calls, expected, seed, end_s) for seed in range(NUM_CLIENTS)]
        while time.monotonic() + KILL_EVERY_S <= end_s + 5:
            time.sleep(KILL_EVERY_S / 2)
            client.set_ratio(next(ratios))
            time.sleep(KILL_EVERY_S / 2 - 0.2)
            victim = rng.choice(client.status()["workers"])
            print("memory {} MiB, head {} MiB;".format(*memory_mb()), f"killing a {victim['role']} worker", flush=True)
            kills_s.append(time.monotonic())
            os.kill(victim["pid"], signal.SIGKILL)
        outcomes = [outcome for future in users for outcome in future.result()]
        time.sleep(1)
        status = client.status()

    verdicts = [outcome.verdict for outcome in outcomes]
    print({verdict: verdicts.count(verdict) for verdict in ("right", "disconnected", "wrong", "failed")})
    print(status["totals"], "blocks still used:", sum(worker["blocks"]["used"] for worker in status["workers"]))
    gaps = [pair for outcome in outcomes for pair in pairwise(outcome.times_s)]
    pauses_s = [max((b - a for a, b in gaps if a < kill_s + 0.2 and b > kill_s), default=0) for kill_s in kills_s]
    median_s = statistics.median(pauses_s)
    print(f"longest pause at each of {len(kills_s)} kills: median {median_s:.2f} s, most {max(pauses_s):.2f} s")
    raise SystemExit("wrong" in verdicts or "failed" in verdicts)


if __name__ == "__main__":
    main()
