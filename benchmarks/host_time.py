"""Times the host's part of a GPU worker's decode step, with no GPU: 256 rows with top-p and a penalty, two steps deep.

    PYTHONPATH=. python benchmarks/host_time.py [--contexts 1024 32768]

The model has Llama-3-8B's shape, on the tests' stand-in that computes nothing. So this leaves out what CUDA and Triton
take to launch, which benchmarks/gpu.py includes. Each figure is a median over steps.
"""

import argparse
import statistics
import time
from itertools import pairwise

import pytest
import torch

from kvbaton.cluster.worker.worker import Worker
from kvbaton.engine.step import Runner
from tests.gpu.dry import MAX_BATCH, STEP_MS, decoding_worker, dry_runner


def step_times_ms(worker: Worker, runner: Runner) -> list[float]:
    """Of planning, launching, collecting and absorbing."""
    marks = [time.perf_counter()]
    plan = worker.plan()
    marks.append(time.perf_counter())
    runner.launch(plan)
    marks.append(time.perf_counter())
    results = runner.collect()
    marks.append(time.perf_counter())
    worker.absorb(results, STEP_MS)
    worker.report()
    marks.append(time.perf_counter())
    return [1000 * (end - start) for start, end in pairwise(marks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--contexts", type=int, nargs="+", default=[1024, 8192, 32768, 126_976])
    parser.add_argument("--steps", type=int, default=256, help="at each context, up to 900")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Context | Plan, ms | Launch, ms | Collect, ms | Absorb, ms |\n|---|---|---|---|---|")
    with pytest.MonkeyPatch.context() as monkeypatch:
        _, runner = dry_runner(monkeypatch, mixed_tokens=(2560,))
        for context in options.contexts:
            worker = decoding_worker(runner, MAX_BATCH, context)
            steps = [step_times_ms(worker, runner) for _ in range(options.steps)]
            runner.collect()
            medians = (f"{statistics.median(times):.2f}" for times in zip(*steps, strict=True))
            print(f"| {context:,} | {' | '.join(medians)} |")


if __name__ == "__main__":
    main()
