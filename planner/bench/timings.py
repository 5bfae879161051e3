"""What a run's timings add up to, and the search for goodput. The timings may be measured or simulated."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...engine.config import Slo
from ..workloads.workload import Workload

GOOD_SHARE = 0.9  # of a run's requests must meet both limits, for its rate to count as goodput
_MAX_DOUBLINGS = 10
_MAX_HALVINGS = 4
_NUM_BISECTIONS = 3
_NUM_ERRORS_SHOWN = 3
_LATE_S = 0.1
Percentiles = dict[str, float | None]


@dataclass(frozen=True)
class RequestTiming:
    """When one request was sent, and when its tokens came."""

    sent_s: float  # from the start of the run
    ended_s: float
    waits_ms: Sequence[float]  # for the first token, then for each later one
    num_tokens: int
    error: str | None = None

    @property
    def ttft_ms(self) -> float:
        return self.waits_ms[0]

    @property
    def gaps_ms(self) -> Sequence[float]:
        return self.waits_ms[1:]

    @property
    def longest_gap_ms(self) -> float:
        return max(self.gaps_ms, default=0)

    def meets(self, slo: Slo) -> bool:
        return not self.error and self.ttft_ms <= slo.ttft_ms and self.longest_gap_ms <= slo.gap_ms


@dataclass(frozen=True)
class Summary:
    """One run. Failed requests count against `good_share`, and add to no throughput or percentile."""

    rate: float | None
    requests: int
    failed: int
    good_share: float
    seconds: float
    output_tokens_per_s: float
    ttft_ms: Percentiles
    gap_ms: Percentiles
    request_tokens_per_s: Percentiles  # each request's output over its whole time; the low end is the bad one
    notes: list[str]
    over_ttft_limit: int = 0  # requests that finished. One may be over both
    over_gap_limit: int = 0


def summarize(workload: Workload, timings: Sequence[RequestTiming], slo: Slo) -> Summary:
    """`timings` has one entry for each of the workload's arrivals."""
    succeeded = [timing for timing in timings if not timing.error]
    good = [timing for timing in timings if timing.meets(slo)]
    seconds = max(timing.ended_s for timing in timings)
    speeds = [timing.num_tokens / (timing.ended_s - timing.sent_s) for timing in succeeded]
    over_ttft_limit = sum(timing.ttft_ms > slo.ttft_ms for timing in succeeded)
    over_gap_limit = sum(timing.longest_gap_ms > slo.gap_ms for timing in succeeded)
    return Summary(
        rate=float(f"{workload.rate:.6g}") if workload.rate is not None else None,
        requests=len(timings),
        failed=len(timings) - len(succeeded),
        good_share=len(good) / len(timings),
        seconds=round(seconds, 3),
        output_tokens_per_s=round(sum(timing.num_tokens for timing in succeeded) / seconds, 2),
        ttft_ms=_percentiles([timing.ttft_ms for timing in succeeded], 50, 90, 99),
        gap_ms=_percentiles([gap_ms for timing in succeeded for gap_ms in timing.gaps_ms], 50, 90, 99),
        request_tokens_per_s=_percentiles(speeds, 50, 10, 1),
        notes=_failures(timings) + _caveats(workload, timings, slo),
        over_ttft_limit=over_ttft_limit,
        over_gap_limit=over_gap_limit,
    )


def _percentiles(values: list[float], *ranks: int) -> Percentiles:
    if not values:
        return {f"p{rank}": None for rank in ranks}
    values.sort()
    return {f"p{rank}": round(values[len(values) * rank // 100], 2) for rank in ranks}


def _failures(timings: Sequence[RequestTiming]) -> list[str]:
    """A note for each of the commonest errors, and one for the rest."""
    errors = Counter(timing.error for timing in timings if timing.error).most_common()
    notes = [f"{count} failed: {error}" for error, count in errors[:_NUM_ERRORS_SHOWN]]
    num_others = sum(count for _, count in errors[_NUM_ERRORS_SHOWN:])
    if num_others:
        notes.append(f"{num_others} failed in other ways")
    return notes


def _caveats(workload: Workload, timings: Sequence[RequestTiming], slo: Slo) -> list[str]:
    """A note for each thing that makes the figures mean less than they seem to."""
    num_short = 0
    late_s = 0.0
    for arrival, timing in zip(workload.arrivals, timings, strict=True):
        if not timing.error and timing.num_tokens < arrival.num_output_tokens:
            num_short += 1
        late_s = max(late_s, timing.sent_s - arrival.at_s)

    notes = []
    if num_short:
        notes.append(f"{num_short} answers ended early, so the server did less work than was asked")
    if workload.concurrency is None and late_s > _LATE_S:
        notes.append(f"the load generator sent requests up to {late_s:.2f} s late")
    if 0 < workload.arrivals[-1].at_s < slo.ttft_ms / 1000:
        notes.append("the run is too short for a queue to break the first-token limit: send more requests")
    return notes


@dataclass(frozen=True)
class Goodput:
    """The two rates between which the goodput lies."""

    rate: float | None  # the highest rate tried at which enough requests were good
    below: float | None  # the next rate tried above that, at which too few were

    def __str__(self) -> str:
        if self.rate is None:
            return "unknown" if self.below is None else f"under {self.below:.3g} requests/s"
        ceiling = "no higher rate was tried" if self.below is None else f"{self.below:.3g} was too many"
        return f"{self.rate:.3g} requests/s ({ceiling})"


def goodput(runs: Sequence[Summary]) -> Goodput:
    good_rates = [run.rate for run in runs if run.rate and run.good_share >= GOOD_SHARE]
    best = max(good_rates, default=None)
    higher_rates = [run.rate for run in runs if run.rate and run.rate > (best or 0)]
    return Goodput(rate=best, below=min(higher_rates, default=None))


def search(measure: Callable[[float], Summary], start: float) -> list[Summary]:
    """Double or halve the rate until goodput lies between two runs, then close in until they are 9% apart."""
    runs = [measure(start)]
    if runs[0].good_share >= GOOD_SHARE:
        rates = [start * 2**step for step in range(1, _MAX_DOUBLINGS + 1)]
    else:
        rates = [start / 2**step for step in range(1, _MAX_HALVINGS + 1)]
    for rate in rates:
        runs.append(measure(rate))
        bounds = goodput(runs)
        if bounds.rate and bounds.below:
            break

    for _ in range(_NUM_BISECTIONS):
        bounds = goodput(runs)
        if bounds.rate and bounds.below:
            runs.append(measure(math.sqrt(bounds.rate * bounds.below)))
    return runs
