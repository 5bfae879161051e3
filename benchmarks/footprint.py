"""What a cluster costs: the time to start, memory, CPU when idle and for a token, and the gap that a handoff leaves."""

import argparse
import random
import statistics
import subprocess
import sys
import time
from itertools import pairwise

import psutil

from kvbaton import Client


def cpu_s(processes: list[psutil.Process]) -> float:
    times = [process.cpu_times() for process in processes]
    return sum(each.user + each.system for each in times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", default="configs/demo.yaml")
    began_s = time.perf_counter()
    command = [sys.executable, "-m", "kvbaton", "serve", parser.parse_args().config]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as serve:
        try:
            assert serve.stdout
            client = Client(serve.stdout.readline().split()[-1])
            stream = client.stream([{"role": "user", "content": "Why is the sky blue?"}], max_tokens=128)
            next(stream)
            print(f"serve to first token: {time.perf_counter() - began_s:.1f} s")
            list(stream)

            processes = [psutil.Process(serve.pid), *psutil.Process(serve.pid).children(recursive=True)]
            rss = sum(process.memory_info().rss for process in processes)
            print(f"memory: {rss / 1e9:.2f} GB in {len(processes)} processes, shared pages counted in each")
            time.sleep(3)
            before_s = cpu_s(processes)
            time.sleep(10)
            print(f"idle: {(cpu_s(processes) - before_s) / 10:.1%} of a core")

            around = [process for process in processes if "RankActor" not in " ".join(process.cmdline())]
            before_s, began_s = cpu_s(around), time.perf_counter()
            num_tokens = len(list(client.stream("Once upon a time", max_tokens=512, ignore_eos=True)))
            rate = num_tokens / (time.perf_counter() - began_s)
            token_ms = 1000 * (cpu_s(around) - before_s) / num_tokens
            print(f"a lone stream: {rate:.0f} tokens/s, and {token_ms:.2f} ms of CPU for each outside the workers")

            for _ in range(3):
                prompt = [random.randrange(1000, 30000) for _ in range(4096)]
                times_s = [time.perf_counter() for _ in client.stream(prompt, max_tokens=16, ignore_eos=True)]
                handoff_ms, *gaps_ms = (1000 * (later - earlier) for earlier, later in pairwise(times_s))
                steps = handoff_ms / statistics.median(gaps_ms)
                print(f"after 4,096 tokens, first token to second: {handoff_ms:.0f} ms, or {steps:.2f} decode steps")
        finally:
            serve.terminate()


if __name__ == "__main__":
    main()
