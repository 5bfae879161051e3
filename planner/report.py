"""Runs and tuned settings as text, and the one function that lines up a table.

It imports nothing heavy, since `kvbaton status` prints its table through `align` too.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .bench.timings import Percentiles, Summary
    from .pricing import PricedResult
    from .simulator.tuning import Curves, TrialResult

_BAR_WIDTH = 50
_SPEED_HEADINGS = ["tokens/s", "ttft ms p50/90/99", "gap ms p50/90/99"]


def align(rows: Sequence[Sequence[str]], *, left: bool = False) -> str:
    """The rows as lines, with each column as wide as its widest cell. Cells keep to the right unless `left`."""
    justify = str.ljust if left else str.rjust
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(justify, row, widths)).rstrip() for row in rows)


def figure(value: float | None) -> str:
    """A measurement, with one decimal if it is under 100."""
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}"


def rate(requests_per_s: float | None) -> str:
    return f"{requests_per_s:.3g}" if requests_per_s else "-"


def table(runs: "Sequence[Summary]") -> str:
    """A row for each run of `kvbaton bench`."""
    rows = [["req/s", "good", "failed", *_SPEED_HEADINGS, "tokens/s each p50/10/1", "over ttft", "over gap"]]
    for run in runs:
        over_limits = [str(run.over_ttft_limit), str(run.over_gap_limit)]
        rows.append([*load_cells(run), *_speed_cells(run), _percentiles(run.request_tokens_per_s), *over_limits])
    return align(rows)


def load_cells(run: "Summary") -> list[str]:
    """The cells under "req/s", "good" and "failed"."""
    return [rate(run.rate), f"{run.good_share:.1%}", f"{run.failed}/{run.requests}"]


def ranking(results: "Sequence[TrialResult]", chosen: "TrialResult") -> str:
    """A row for each setting that `kvbaton tune` tried, with a star on the chosen one."""
    rows = [["", "workers", "ratio", "chunk", "block", "goodput req/s", "per worker", *_SPEED_HEADINGS]]
    for result in results:
        star = "*" if result is chosen and result.is_usable else ""
        setting = [str(result.workers), result.ratio, str(result.chunk_tokens), str(result.block_size)]
        goodputs = [rate(result.goodput), rate(result.goodput / result.workers)]
        if not result.found_limit:
            goodputs = ["no limit found", "-"]
        rows.append([star, *setting, *goodputs, *_speed_cells(result.run)])
    return align(rows)


def priced_ranking(results: "Sequence[PricedResult]") -> str:
    """A row for each plan that `kvbaton tune --prices` tried."""
    rows = [["prefill", "decode", "price", "goodput req/s", "good requests for 1", *_SPEED_HEADINGS]]
    for each in results:
        plan = each.plan
        prefill = f"{plan.num_prefill} x {plan.prefill}" if plan.num_prefill else "colocated"
        figures = [f"{plan.price:.4g}", rate(each.result.goodput), figure(each.good_requests_per_price)]
        rows.append([prefill, f"{plan.num_decode} x {plan.decode}", *figures, *_speed_cells(each.result.run)])
    return align(rows)


def bars(curves: "Curves") -> str:
    """A bar for each ratio's goodput, all to one scale."""
    highest = max(result.goodput for curve in curves.values() for result in curve) or 1
    lines = []
    for num_workers, curve in curves.items():
        lines.append(f"goodput with `workers: {num_workers}`")
        for result in curve:
            bar = "#" * round(_BAR_WIDTH * result.goodput / highest)
            lines.append(f"{result.ratio:>11} |{bar} {result.goodput:.3g}")
    return "\n".join(lines)


def _speed_cells(run: "Summary") -> list[str]:
    return [figure(run.output_tokens_per_s), _percentiles(run.ttft_ms), _percentiles(run.gap_ms)]


def _percentiles(percentiles: "Percentiles") -> str:
    return " / ".join(map(figure, percentiles.values()))
