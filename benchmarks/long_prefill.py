"""The time to the first token of one long prompt on an idle cluster, with `long_prefill` at `auto` and at `never`."""

import argparse
import random
import statistics
import tempfile
import time

from kvbaton import Cluster
from kvbaton.engine.config import Config
from kvbaton.planner.simulator.simulator import simulate
from kvbaton.planner.sizing.gpus import estimate, find_gpu
from kvbaton.planner.sizing.models import find_spec
from kvbaton.planner.workloads.workload import Arrival, Workload

SETTINGS = ("never", "auto")
NUM_OUTPUT_TOKENS = 16


def run_once(options: argparse.Namespace, long_prefill: str, prompt: list[int]) -> tuple[float, list[int]]:
    """The seconds to the first token on a new cluster, and all the tokens."""
    settings = {"workers": options.workers, "ratio": options.ratio, "cores": "divided", "long_prefill": long_prefill}
    with (
        tempfile.TemporaryDirectory() as state,
        Cluster.start(model=options.model, state_dir=state, **settings) as cluster,
    ):
        cluster.client.generate([1] * 64, max_tokens=4)  # the first request pays for set-up
        sent_s = time.perf_counter()
        stream = cluster.client.stream(prompt, max_tokens=NUM_OUTPUT_TOKENS, temperature=0, ignore_eos=True)
        pieces = [next(stream)]
        first_s = time.perf_counter() - sent_s
        pieces += stream
    trace = pieces[-1].trace
    workers = list(trace.pipeline_workers) or trace.prefill_worker
    print(f"{long_prefill}: {first_s:.2f} s on {workers}, then a handoff of {trace.handoff_ms:.0f} ms", flush=True)
    return first_s, [token for piece in pieces for token in piece.token_ids]


def measured(options: argparse.Namespace) -> dict[str, float]:
    rng = random.Random(0)
    prompt = [rng.randrange(1000, 30000) for _ in range(options.tokens)]
    times_s = {setting: [] for setting in SETTINGS}
    outputs = []
    for _ in range(options.runs):
        for setting in SETTINGS:
            first_s, output = run_once(options, setting, prompt)
            times_s[setting].append(first_s)
            outputs.append(output)
    if any(output != outputs[0] for output in outputs):
        raise SystemExit(f"the tokens differ between runs: {outputs}")
    print(f"the same {NUM_OUTPUT_TOKENS} tokens in every run")
    return {setting: statistics.median(times_s[setting]) for setting in SETTINGS}


def simulated(options: argparse.Namespace) -> dict[str, float]:
    spec = find_spec(options.model)
    workload = Workload((Arrival(0, options.tokens, NUM_OUTPUT_TOKENS),))
    times_s = {}
    for setting in SETTINGS:
        config = Config(model=options.model, workers=options.workers, ratio=options.ratio, long_prefill=setting)
        machine = estimate(spec, config, find_gpu(options.gpu))
        (timing,) = simulate(config, machine, workload).timings
        if timing.error:
            raise SystemExit(timing.error)
        times_s[setting] = timing.ttft_ms / 1000
    return times_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--ratio", default="1:1")
    parser.add_argument("--runs", type=int, default=3, help="of each setting, in turn")
    parser.add_argument("--gpu", help="simulate workers on this GPU, such as h100, by its estimated costs")
    options = parser.parse_args()
    times_s = simulated(options) if options.gpu else measured(options)
    never_s, auto_s = times_s["never"], times_s["auto"]
    print(f"first token: {never_s:.2f} s with never, {auto_s:.2f} s with auto: {never_s / auto_s:.2f}x sooner")


if __name__ == "__main__":
    main()
