"""A context of ten pools: its time beside one that fits, another stream's gaps, and a worker's resident memory.

    python benchmarks/overflow.py [MODEL] [--tokens 6000] [--memory-tokens 100000]

Times are at 1:1, with a handoff. Memory is one worker's, on a two-layer model with random weights and 1 KiB a token.
"""

import argparse
import random
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from kvbaton import Client, Cluster
from kvbaton.engine.kv.layout import KvLayout
from kvbaton.engine.model.shard import Shard
from kvbaton.planner.sizing.models import find_spec

ANSWER_TOKENS = 64
PLACES = ("pool", "host", "disk")


class Stream(NamedTuple):
    first_s: float
    gaps_s: list[float]
    token_ids: list[int]


def stream(client: Client, prompt: list[int], max_tokens: int = ANSWER_TOKENS) -> Stream:
    times_s, token_ids = [time.perf_counter()], []
    for piece in client.stream(prompt, max_tokens=max_tokens, temperature=0, ignore_eos=True):
        times_s.append(time.perf_counter())
        token_ids += piece.token_ids
    first_s, *gaps_s = (later - earlier for earlier, later in pairwise(times_s))
    return Stream(first_s, gaps_s, token_ids)


def start(model: str, place: str, length: int, folder: str, **settings: object) -> AbstractContextManager[Cluster]:
    """With a pool of a tenth of the context, and a tier as large as all of it. Or with a pool that holds two."""
    context_bytes = length * KvLayout(Shard.of(find_spec(model)), "bfloat16", 32).token_bytes
    kv = {
        "pool": {"memory": 2 * context_bytes},
        "host": {"memory": context_bytes // 10, "host_memory": context_bytes},
        "disk": {"memory": context_bytes // 10, "disk_path": f"{folder}/kv", "disk_size": context_bytes},
    }[place]
    return Cluster.start(model=model, state_dir=folder, max_model_len=length, kv=kv, **settings)


def prompt_of(num_tokens: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(1000, 30_000), k=num_tokens)


def times(model: str, num_tokens: int) -> None:
    print("| The rest lies in | First token | Gap | Whole | Same tokens | A short stream's p99 gap beside it |")
    print("|---" * 6 + "|")
    prompt = prompt_of(num_tokens, 0)
    for place in PLACES:
        settings = {"local_prefill": "never", "long_prefill": "never"}
        with (
            tempfile.TemporaryDirectory(dir=".") as folder,
            start(model, place, num_tokens + 256, folder, **settings) as cluster,
        ):
            stream(cluster.client, prompt_of(200, 1), 8)
            long = stream(cluster.client, prompt)
            with ThreadPoolExecutor() as threads:
                threads.submit(stream, cluster.client, prompt, 256)
                short = stream(cluster.client, prompt_of(16, 2), 128)
        whole_s = long.first_s + sum(long.gaps_s)
        p99_s = quantiles(short.gaps_s, n=100, method="inclusive")[-1]
        if place == "pool":
            pool_s, expected = whole_s, long.token_ids
        print(
            f"| {place} | {long.first_s:.1f} s | {median(long.gaps_s) * 1000:.0f} ms | {whole_s / pool_s:.2f}x",
            f"| {long.token_ids == expected} | {p99_s * 1000:.0f} ms |",
            flush=True,
        )


def status_mib(pid: int, field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def memory(tokenizer: str, num_tokens: int) -> None:
    length = num_tokens + ANSWER_TOKENS
    with tempfile.TemporaryDirectory() as model:
        words = AutoTokenizer.from_pretrained(tokenizer)
        words.model_max_length = length
        words.save_pretrained(model)
        sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = LlamaConfig(vocab_size=len(words), max_position_embeddings=length, initializer_range=0.2, **sizes)
        LlamaForCausalLM(config).bfloat16().save_pretrained(model)

        print(f"\n{num_tokens:,} tokens have {length / 1024:.0f} MiB of KV")
        for place in PLACES:
            with (
                tempfile.TemporaryDirectory(dir=".") as folder,
                start(model, place, length, folder, workers=1) as cluster,
            ):
                stream(cluster.client, prompt_of(600, 1))
                (worker,) = cluster.client.status()["workers"]
                Path(f"/proc/{worker['pid']}/clear_refs").write_text("5")  # the peak starts again from here
                before_mib = status_mib(worker["pid"], "VmRSS")
                token_ids = stream(cluster.client, prompt_of(num_tokens, 0)).token_ids
                grown_mib = status_mib(worker["pid"], "VmHWM") - before_mib
            if place == "pool":
                expected = token_ids
            print(f"{place}: the peak grew by {grown_mib:.0f} MiB; same tokens: {token_ids == expected}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=6000)
    parser.add_argument("--memory-tokens", type=int, default=100_000)
    options = parser.parse_args()
    times(options.model, options.tokens)
    memory(options.model, options.memory_tokens)


if __name__ == "__main__":
    main()
