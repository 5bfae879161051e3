"""What the simulator predicts from `kvbaton tune`'s profile, beside what a real cluster then does.

Every prediction is made before anything is measured, and the profile runs none of these workloads.
"""

import argparse
import tempfile
from statistics import median

from kvbaton import Cluster
from kvbaton.cli.bench import open_workload
from kvbaton.cli.tune import profile_here
from kvbaton.engine.config import Config
from kvbaton.planner.load import Target
from kvbaton.planner.outcomes import summarize
from kvbaton.planner.report import align, figure
from kvbaton.planner.simulator import simulate

RATIOS = ("1:1", "colocated")
FIGURES = {
    "tokens/s": lambda run: run.output_tokens_per_s,
    "ttft ms p50": lambda run: run.ttft_ms["p50"],
    "gap ms p50": lambda run: run.gap_ms["p50"],
}
WORKLOADS = {
    "batch": open_workload("batch", 24, 0.75),
    "prefix": open_workload("prefix", 24, 0.75),
    "mixed": open_workload("mixed", 24, 0.5).at_rate(2),
}


def predict(config, machine):
    runs = {}
    for ratio in RATIOS:
        setting = config.model_copy(update={"ratio": ratio})
        for name, workload in WORKLOADS.items():
            runs[name, ratio] = summarize(workload, simulate(setting, machine, workload).outcomes, config.slo)
    return runs


def measure(config, num_rounds):
    runs = {(name, ratio): [] for name in WORKLOADS for ratio in RATIOS}
    with tempfile.TemporaryDirectory() as state, Cluster.start(model=config.model, state_dir=state) as cluster:
        target = Target.find(cluster.url)
        target.run(open_workload("300:16", 4, 1))  # the links open, and the workers see real steps
        for name, ratio in list(runs) * num_rounds:
            cluster.client.set_ratio(ratio)
            runs[name, ratio].append(summarize(WORKLOADS[name], target.run(WORKLOADS[name]), config.slo))
            assert not runs[name, ratio][-1].failed
    return runs


def table(predicted, measured):
    rows = [["workload", "figure", *(heading for ratio in RATIOS for heading in (ratio, "measured", "error"))]]
    rows[0] += ["1:1 / colocated", "measured"]
    for name in WORKLOADS:
        for title, read in FIGURES.items():
            ours = [read(predicted[name, ratio]) for ratio in RATIOS]
            real = [median(map(read, measured[name, ratio])) for ratio in RATIOS]
            cells = [
                cell for a, b in zip(ours, real, strict=True) for cell in (figure(a), figure(b), f"{a / b - 1:+.0%}")
            ]
            rows.append([name, title, *cells, *(f"{split / together:.2f}" for split, together in (ours, real))])
    return align(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=1, help="each measured figure is the median over these")
    options = parser.parse_args()
    config = Config.parse({"model": options.model, "workers": 2})
    machine = profile_here(config)
    predicted = predict(config, machine)
    print(machine, table(predicted, measure(config, options.rounds)), sep="\n\n")


if __name__ == "__main__":
    main()
