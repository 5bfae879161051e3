"""The goodput of `ratio: auto`, the best fixed split and colocated, for each trace and `slo.gap_ms`, in the simulator.

Goodput is the highest rate at which 90% of all requests meet both limits. Rates are tried on a ladder with rungs 1.5%
apart, by speeding a trace up or slowing it down.
"""

import argparse
import json
import math
from bisect import bisect_left
from functools import cache
from pathlib import Path

from kvbaton.cli.bench import open_workload
from kvbaton.engine.config import AUTO, COLOCATED, Config
from kvbaton.planner.bench.timings import GOOD_SHARE
from kvbaton.planner.plots import check_plot
from kvbaton.planner.simulator.simulator import simulate
from kvbaton.planner.sizing.gpus import GPUS, estimate
from kvbaton.planner.sizing.models import PRESETS

RUNG = 1.015
FIRST_STRIDE = 2  # in rungs
RATES = (0.01, 10_000)  # beyond these the search gives up


class Case:
    """One trace under one `gap_ms`. A rung stands for `RUNG ** rung` requests/s."""

    def __init__(self, options: argparse.Namespace, trace: str, gap_ms: float) -> None:
        path, _, count = trace.partition(":")
        self.name = Path(path).stem
        self.workload = open_workload(path, int(count) if count else None, scale=1)
        self.gap_ms = gap_ms
        self.options = options
        self.good_share = cache(self._good_share)

    def config(self, ratio: str) -> Config:
        options = self.options
        settings = {"workers": options.workers, "ratio": ratio, "slo": {"gap_ms": self.gap_ms}}
        return Config.parse({"model": options.model, "kv": {"block_size": options.block_size}} | settings)

    def machine(self):
        return estimate(PRESETS[self.options.model], self.config(AUTO), GPUS[self.options.gpu])

    def split(self, num_prefill: int) -> str:
        return f"{num_prefill}:{self.options.workers - num_prefill}"

    def _good_share(self, ratio: str, rung: int) -> float:
        config = self.config(ratio)
        run = simulate(config, self.machine(), self.workload.at_rate(RUNG**rung))
        share = sum(timing.meets(config.slo) for timing in run.timings) / len(run.timings)
        if self.options.verbose:
            print(f"{self.name}, {self.gap_ms:g} ms, {ratio} at {RUNG**rung:.2f}/s: {share:.1%} good", flush=True)
            for at_s, note in run.notes:
                print(f"  {at_s:6.1f} s  {note}")
        return share

    def passes(self, ratio: str, rung: int) -> bool:
        if not RATES[0] < RUNG**rung < RATES[1]:
            raise SystemExit(f"{self.name} has no goodput between {RATES[0]} and {RATES[1]} requests/s under {ratio}")
        return self.good_share(ratio, rung) >= GOOD_SHARE

    def goodput_rung(self, ratio: str, start: int, stride: int = FIRST_STRIDE) -> int:
        """A rung that passes below one that does not: ever longer strides from `start`, and then bisection."""
        start_passes = self.passes(ratio, start)
        if not start_passes:
            stride = -stride
        while self.passes(ratio, start + stride) == start_passes:
            start += stride
            stride *= 2
        low, high = sorted((start, start + stride))
        return low + bisect_left(range(low + 1, high), True, key=lambda rung: not self.passes(ratio, rung))

    def first_guess(self) -> tuple[int, int]:
        """The number of prefill workers and the rung at which the mean request would keep every worker full."""
        cost = self.machine().cost
        arrivals = self.workload.arrivals
        prefill_ms = sum(cost.of_row(0, each.num_prompt_tokens) for each in arrivals)
        rows_ms = sum(cost.of_row(each.num_prompt_tokens, 1) * each.num_output_tokens for each in arrivals)
        all_ms = prefill_ms + rows_ms / max(0.1, 1 - cost.base_ms / self.gap_ms)
        workers = self.options.workers
        num_prefill = min(max(1, int(workers * prefill_ms / all_ms)), workers - 1)
        return num_prefill, round(math.log(1000 * workers * len(arrivals) / all_ms, RUNG))

    def best_split(self) -> tuple[str, int]:
        """Goodput has one peak over the splits. Climb to it: a neighbour is better if it passes the next rung."""
        best, start = self.first_guess()
        rung = self.goodput_rung(self.split(best), start, stride=8 * FIRST_STRIDE)
        for step in (-1, 1):
            while 0 < best + step < self.options.workers and self.passes(self.split(best + step), rung + 1):
                best += step
                rung = self.goodput_rung(self.split(best), rung + 1)
        return self.split(best), rung

    def measure(self) -> dict:
        split, rung = self.best_split()
        rungs = {"split": rung, COLOCATED: self.goodput_rung(COLOCATED, rung, stride=4 * FIRST_STRIDE)}
        rungs[AUTO] = self.goodput_rung(AUTO, max(rungs.values()))
        return {
            "trace": self.name,
            "requests": len(self.workload.arrivals),
            "gap_ms": self.gap_ms,
            "best_split": split,
            "goodput": {name: round(RUNG**rung, 3) for name, rung in rungs.items()},
        }


def print_row(result: dict) -> None:
    colocated, split, auto = (result["goodput"][name] for name in (COLOCATED, "split", AUTO))
    print(
        f"| {result['trace']} | {result['gap_ms']:g} | {colocated:.1f} | {split:.1f} ({result['best_split']}) | "
        f"{auto:.1f} | {auto / max(colocated, split):.2f}x | {auto / colocated:.2f}x |",
        flush=True,
    )


def plot(results: list[dict], title: str, path: Path) -> None:
    """A panel for each trace, with a group of bars for each `gap_ms`."""
    from matplotlib.figure import Figure

    bars = {COLOCATED: (COLOCATED, "0.65"), "split": ("best fixed split", "#9ecae1"), AUTO: ("ratio: auto", "#08519c")}
    traces = list(dict.fromkeys(result["trace"] for result in results))
    figure = Figure(figsize=(3.5 * len(traces), 3.6), layout="constrained")
    for panel, trace in zip(figure.subplots(1, len(traces), squeeze=False).flat, traces, strict=True):
        own = [result for result in results if result["trace"] == trace]
        for number, (name, (label, color)) in enumerate(bars.items()):
            places = [group + 0.27 * (number - 1) for group in range(len(own))]
            drawn = panel.bar(places, [result["goodput"][name] for result in own], 0.27, label=label, color=color)
            if name == AUTO:
                gains = [result["goodput"][AUTO] / result["goodput"][COLOCATED] for result in own]
                panel.bar_label(drawn, [f"{gain:.2f}x" for gain in gains], padding=2, color=color, fontsize=7)
        panel.set_xticks(range(len(own)), [f"{result['gap_ms']:g}" for result in own])
        panel.set(title=trace, xlabel="slo.gap_ms")
        panel.margins(y=0.12)
        panel.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("goodput (requests/s)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(title)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", metavar="TRACE[:N]", help="a trace, or its first N requests")
    parser.add_argument("--gaps", type=float, nargs="+", default=[15, 30, 100], help="values of slo.gap_ms")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--block-size", type=int, default=256, help="large ones are quicker to simulate")
    parser.add_argument("--model", choices=PRESETS, default="llama-3-8b")
    parser.add_argument("--gpu", choices=GPUS, default="h100")
    parser.add_argument("--json", type=Path, help="write the figures here; with no trace, read them from here")
    parser.add_argument("--plot", type=Path, help="draw the figures here")
    parser.add_argument("--verbose", action="store_true", help="print every run, and each change that auto makes")
    options = parser.parse_args()
    if not options.traces and not options.json:
        parser.error("name a trace, or the --json of an earlier run")
    if options.workers < 2:
        parser.error("a split needs at least 2 workers")
    if options.plot:
        check_plot(options.plot)

    print("| Trace | `gap_ms` | Colocated | Best fixed split | `auto` | To the better | To colocated |")
    print("|---|---|---|---|---|---|---|")
    if options.traces:
        figures = {"model": options.model, "gpu": options.gpu, "workers": options.workers, "results": []}
        for case in [Case(options, trace, gap_ms) for trace in options.traces for gap_ms in options.gaps]:
            figures["results"].append(case.measure())
            print_row(figures["results"][-1])
            if options.json:
                options.json.write_text(json.dumps(figures, indent=2) + "\n")
    else:
        figures = json.loads(options.json.read_text())
        for result in figures["results"]:
            print_row(result)
    if options.plot:
        setting = f"{figures['model']} on {figures['workers']} simulated {figures['gpu'].upper()}s"
        plot(figures["results"], f"{setting}; labels give auto over colocated", options.plot)


if __name__ == "__main__":
    main()
