"""One worker in two stages with a core each, against one stage on one core, in alternating rounds."""

import argparse
import os
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from statistics import median

from compare import alternate

from kvbaton import Cluster
from kvbaton.engine.config import Slo
from kvbaton.planner.bench.load import Target
from kvbaton.planner.report import align, figure
from kvbaton.planner.workloads.workload import SYNTHETIC


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workload", default="batch", choices=SYNTHETIC)
    parser.add_argument("--gap-ms", type=float, default=Slo().gap_ms)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    all_cores = sorted(os.sched_getaffinity(0))

    runs = defaultdict(list)
    with ExitStack() as stack:
        targets = {}
        for name, num_stages in (("one stage", 1), ("two stages", 2)):
            os.sched_setaffinity(0, all_cores[:num_stages])  # which the cluster's processes inherit
            state_dir = stack.enter_context(tempfile.TemporaryDirectory())
            settings = {"workers": 1, "pipeline_parallel": num_stages, "slo": {"gap_ms": options.gap_ms}}
            cluster = stack.enter_context(Cluster.start(model=options.model, state_dir=state_dir, **settings))
            targets[name] = Target.find(cluster.url)
        os.sched_setaffinity(0, all_cores)
        for name, run in alternate(targets, SYNTHETIC[options.workload], Slo(), options.rounds):
            runs[name].append(run)

    speeds = {name: [run.output_tokens_per_s for run in each] for name, each in runs.items()}
    rows = [["worker", "tokens/s", "range", "ratio", "gap p50", "failed"]]
    for name, each in runs.items():
        rows.append(
            [
                name,
                figure(median(speeds[name])),
                f"{figure(min(speeds[name]))}-{figure(max(speeds[name]))}",
                f"{median(speeds[name]) / median(speeds['one stage']):.2f}x",
                figure(median(run.gap_ms["p50"] for run in each)),
                str(sum(run.failed for run in each)),
            ]
        )
    print(align(rows))


if __name__ == "__main__":
    main()
