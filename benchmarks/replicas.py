"""What `kv.replicate` saves when a long stream's worker is killed, and what it costs `batch` when none is.

The kill is on two colocated workers, as after a handoff the prefill worker still has the prompt anyway.
"""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from itertools import pairwise
from statistics import median

from compare import alternate

from kvbaton import Client, Cluster
from kvbaton.engine.config import Slo
from kvbaton.planner.bench.load import Target
from kvbaton.planner.workloads.workload import SYNTHETIC

ANSWER_TOKENS, KILL_AFTER = 96, 48


def start(stack: ExitStack, model: str, replicate: bool, **settings: object) -> Cluster:
    state_dir = stack.enter_context(tempfile.TemporaryDirectory())
    kv = {"replicate": replicate}
    return stack.enter_context(Cluster.start(model=model, state_dir=state_dir, kv=kv, **settings))


def timed_stream(client: Client, prompt: list[int], kill: bool) -> tuple[float, float, list[int]]:
    """The seconds to the first token, the longest pause after it, and the tokens."""
    times_s = [time.perf_counter()]
    token_ids: list[int] = []
    for piece in client.stream(prompt, max_tokens=ANSWER_TOKENS, temperature=0, ignore_eos=True):
        times_s.append(time.perf_counter())
        token_ids += piece.token_ids
        if kill and len(token_ids) >= KILL_AFTER:
            (holder,) = [worker for worker in client.status()["workers"] if worker["running"]]
            os.kill(holder["pid"], signal.SIGKILL)
            kill = False
    first_s, *gaps_s = (later - earlier for earlier, later in pairwise(times_s))
    return first_s, max(gaps_s), token_ids


def pauses(model: str, num_tokens: int) -> None:
    prompt = random.Random(0).choices(range(1000, 30_000), k=num_tokens)
    with ExitStack() as stack:
        *_, expected = timed_stream(start(stack, model, False, workers=1).client, prompt, kill=False)
    for replicate in (False, True):
        with ExitStack() as stack:
            cluster = start(stack, model, replicate, ratio="colocated")
            first_s, pause_s, token_ids = timed_stream(cluster.client, prompt, kill=True)
        print(
            f"replicate: {replicate}: prefill {first_s:.1f} s, pause {pause_s:.2f} s ({pause_s / first_s:.1%}); "
            f"same tokens: {token_ids == expected}",
            flush=True,
        )


def cost(model: str, num_rounds: int) -> None:
    speeds = defaultdict(list)
    with ExitStack() as stack:
        clusters = {"off": start(stack, model, False), "on": start(stack, model, True)}
        targets = {name: Target.find(cluster.url) for name, cluster in clusters.items()}
        for name, run in alternate(targets, SYNTHETIC["batch"], Slo(), num_rounds):
            speeds[name].append(run.output_tokens_per_s)
        num_blocks = clusters["on"].client.status()["totals"]["blocks_replicated"]
    for name, each in speeds.items():
        print(f"batch, replicas {name}: {median(each):.0f} tokens/s ({min(each):.0f}-{max(each):.0f})")
    print(f"{median(speeds['on']) / median(speeds['off']):.2f}x, with {num_blocks:,} blocks copied")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=6000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    pauses(options.model, options.tokens)
    cost(options.model, options.rounds)


if __name__ == "__main__":
    main()
