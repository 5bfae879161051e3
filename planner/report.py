"""Runs as a table and as a plot."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from ..engine.config import Slo
from ..engine.errors import RequestError
from .outcomes import GOOD_SHARE, Summary

_HEADINGS = ["req/s", "good", "failed", "tokens/s", "ttft ms p50/90/99", "gap ms p50/90/99", "tokens/s each p50/10/1"]


def table(runs: Sequence[Summary]) -> str:
    rows = [_HEADINGS]
    for run in runs:
        spreads = (run.ttft_ms, run.gap_ms, run.request_tokens_per_s)
        cells = [f"{run.rate:.3g}" if run.rate else "-", f"{run.good_share:.1%}", f"{run.failed}/{run.requests}"]
        rows.append([*cells, figure(run.output_tokens_per_s), *(" / ".join(map(figure, s.values())) for s in spreads)])
    return align(rows)


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.{0 if value >= 100 else 1}f}"


def align(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.rjust, row, widths)) for row in rows)


def check_plot(path: Path) -> None:
    """Call this before measuring, so that nobody waits for a plot that cannot be written."""
    if find_spec("matplotlib") is None:
        raise RequestError("a plot needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise RequestError(f"cannot write a plot to {path}: name a .png, .svg or .pdf in a folder that exists")


def plot(series: Mapping[str, Sequence[Summary]], slo: Slo, path: Path) -> None:
    """Latencies, the good share and throughput against load, with a colour for each named series."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogFormatter

    sheet = Figure(figsize=(10, 6.5), layout="constrained")
    first, gap, good, output = panels = list(sheet.subplots(2, 2, sharex=True).flat)
    for index, (name, runs) in enumerate(series.items()):
        runs = sorted(runs, key=lambda run: run.rate or 0)
        rates = [run.rate or 0 for run in runs] if runs[0].rate else ["no set rate"] * len(runs)
        style = {"color": f"C{index}", "markersize": 4}
        for rank, line in (("p50", "o-"), ("p90", "s--"), ("p99", "^:")):
            first.plot(rates, [run.ttft_ms[rank] for run in runs], line, label=None if index else rank, **style)
            gap.plot(rates, [run.gap_ms[rank] for run in runs], line, **style)
        good.plot(rates, [100 * run.good_share for run in runs], "o-", **style)
        output.plot(rates, [run.output_tokens_per_s for run in runs], "o-", label=name.replace("$", r"\$"), **style)
    for panel, limit in ((first, slo.ttft_ms), (gap, slo.gap_ms), (good, 100 * GOOD_SHARE)):
        panel.axhline(limit, color="0.4", linewidth=1, label="limit")
    for panel, title in ((first, "Time to first token (ms)"), (gap, "Gap between tokens (ms)")):
        panel.set(title=title, yscale="log")
        panel.yaxis.set(major_formatter=LogFormatter(), minor_formatter=LogFormatter(minor_thresholds=(2, 0.5)))
    good.set(title="Requests within both limits (%)", xlabel="requests/s", ylim=(-3, 103))
    output.set(title="Output tokens/s", xlabel="requests/s", ylim=(0, 1.1 * output.get_ylim()[1]))
    for panel in panels:
        panel.grid(alpha=0.25)
    first.legend()
    output.legend()
    try:
        sheet.savefig(path)
    except OSError as error:
        raise RequestError(f"cannot write {path}: {error.strerror}") from None
