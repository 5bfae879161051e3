"""The gaps of eight streams while long prompts keep arriving, against the same streams alone on their worker's cores.

Each figure is the median of alternating rounds. The long prompts' own streams share the steps, but are not counted.
"""

import argparse
import tempfile
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

from kvbaton import Cluster
from kvbaton.engine.config import Slo
from kvbaton.planner.bench.load import Target
from kvbaton.planner.bench.timings import Summary, summarize
from kvbaton.planner.report import align, figure
from kvbaton.planner.workloads.workload import Arrival, Workload

NUM_STREAMS = 8
NUM_SENDERS = 2  # of long prompts, each one at a time, so that a prompt is always waiting
ALONE = "alone, cores: divided"
SETTINGS = {ALONE: {"cores": "divided"}, "default": {}, "ratio: colocated": {"ratio": "colocated"}}


def run(target: Target, streams: Workload, prompt: Workload | None) -> Summary:
    ended = threading.Event()

    def send_prompts() -> None:
        ended.wait(2)  # the streams get under way first
        while not ended.is_set():
            [timing] = target.run(prompt)
            if timing.error:
                raise SystemExit(f"a long prompt failed: {timing.error}")

    with ThreadPoolExecutor(NUM_SENDERS) as pool:
        senders = [pool.submit(send_prompts) for _ in range(NUM_SENDERS if prompt else 0)]
        try:
            timings = target.run(streams)
        finally:
            ended.set()
        for sender in senders:
            sender.result()
    return summarize(streams, timings, Slo())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--stream-tokens", type=int, default=512)
    parser.add_argument("--prompt-tokens", type=int, default=4096)
    parser.add_argument("--answer-tokens", type=int, default=32, help="of each long prompt")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    streams = Workload((Arrival(0, 32, options.stream_tokens),) * NUM_STREAMS)
    prompt = Workload((Arrival(0, options.prompt_tokens, options.answer_tokens),))

    runs = defaultdict(list)
    with ExitStack() as stack:
        targets = {}
        for name, settings in SETTINGS.items():
            state_dir = stack.enter_context(tempfile.TemporaryDirectory())
            cluster = Cluster.start(model=options.model, server={"port": 0}, state_dir=state_dir, **settings)
            targets[name] = Target.find(stack.enter_context(cluster).url)
        for _ in range(options.rounds):
            for name, target in targets.items():
                runs[name].append(run(target, streams, None if name == ALONE else prompt))

    def gap_ms(name: str, percentile: str) -> float:
        return median(summary.gap_ms[percentile] for summary in runs[name])

    rows = [["config", "gap p50", "gap p99", "range", "ratio", "failed"]]
    for name, summaries in runs.items():
        p99s = [summary.gap_ms["p99"] for summary in summaries]
        rows.append(
            [
                name,
                figure(gap_ms(name, "p50")),
                figure(gap_ms(name, "p99")),
                f"{figure(min(p99s))}-{figure(max(p99s))}",
                f"{gap_ms(name, 'p99') / gap_ms(ALONE, 'p99'):.2f}x",
                str(sum(summary.failed for summary in summaries)),
            ]
        )
    print(align(rows))


if __name__ == "__main__":
    main()
