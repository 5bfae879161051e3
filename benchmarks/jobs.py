"""Memory of the client and of the front end while a large job is uploaded, and then while it runs.

    python benchmarks/jobs.py [--items 200000] [--system-tokens 2000] [--run-s 30]

A small job goes first, so that the figures leave out what is loaded once.
"""

import argparse
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from kvbaton import Cluster


class Meter:
    """Prints each process's greatest resident memory since the line before."""

    def __init__(self, **processes: psutil.Process) -> None:
        self._processes = processes
        self._started_s = time.monotonic()
        self._peaks = dict.fromkeys(processes, 0)
        threading.Thread(target=self._watch, daemon=True).start()

    def report(self, label: str) -> None:
        self._sample()
        peaks = self._peaks
        self._peaks = dict.fromkeys(self._processes, 0)
        sizes = "".join(f"  {name} {size / 2**20:6.1f} MiB" for name, size in peaks.items())
        print(f"{label:24}{time.monotonic() - self._started_s:6.1f} s{sizes}", flush=True)

    def _sample(self) -> None:
        for name, process in self._processes.items():
            self._peaks[name] = max(self._peaks[name], process.memory_info().rss)

    def _watch(self) -> None:
        try:
            while True:
                self._sample()
                time.sleep(0.02)
        except psutil.NoSuchProcess:
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--items", type=int, default=200_000)
    parser.add_argument("--system-tokens", type=int, default=2000)
    parser.add_argument("--run-s", type=float, default=30)
    options = parser.parse_args()
    settings = {"system": "word" + " word" * (options.system_tokens - 1), "max_tokens": 1}

    with tempfile.TemporaryDirectory() as folder, Cluster.start(model=options.model, state_dir=folder) as cluster:
        [first] = cluster.client.submit(["Hello"], **settings).results()
        print(f"a prompt has about {first.usage.prompt_tokens} tokens")
        front_end = psutil.Process(cluster.client.status()["front_ends"][0]["pid"])
        meter = Meter(client=psutil.Process(), front_end=front_end)
        meter.report("before")

        def items() -> Iterator[str]:
            for index in range(options.items):
                if index and index % max(1, options.items // 4) == 0:
                    meter.report(f"{index} uploaded")
                yield f"Review {index}: it came on time, and it works. Is this review positive or negative?"

        job = cluster.client.submit(items(), **settings)
        meter.report(f"{job.progress().total} accepted")
        print(f"on disk: {sum(path.stat().st_size for path in Path(folder).rglob('*.sqlite')) / 2**20:.0f} MiB")
        for _ in range(3):
            time.sleep(options.run_s / 3)
            meter.report(f"{job.progress().succeeded} answered")


if __name__ == "__main__":
    main()
