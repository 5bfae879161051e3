"""Finds the goodput of many settings in the simulator, and ranks them.

Every worker count is tried with its ratios, then colocated and the best split with other chunk sizes, and last the
best of all with other block sizes.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import mean

from ...engine.config import COLOCATED, Config, num_prefill_workers
from ...engine.errors import RequestError
from ..bench.timings import GOOD_SHARE, Summary, goodput, search, summarize
from ..workloads.workload import Arrival, Workload
from .machine import Machine
from .simulator import simulate

NOISE = 0.05  # a smaller difference in goodput says more about the sample than about the settings
_MAX_SPLITS = 7
_TYPICAL_BATCH = 32  # the rows that share one reading of the weights, in a first estimate
_RUN_TTFT_LIMITS = 40  # how many first-token limits a run should last, for a slowly growing queue to show
_LENGTHENED_TTFT_LIMITS = 5  # a run that would last fewer is lengthened by repeating its workload
_MIN_TTFT_LIMITS = 1  # in a run of fewer, a queue could take in every request
_MIN_REQUESTS = 200
_MAX_SIMULATION_WORK = 600_000  # see `_simulation_work`; this much takes a few seconds


@dataclass(frozen=True)
class Trial:
    """One setting to simulate."""

    config: Config
    machine: Machine
    workload: Workload
    prefill_machine: Machine | None = None  # in a prefill pool


@dataclass(frozen=True)
class TrialResult:
    config: Config
    chunk_tokens: int
    block_size: int
    goodput: float  # in requests a second; 0 if no rate tried was good
    run: Summary  # at the highest good rate, or else at the lowest
    found_limit: bool = True  # if not, `goodput` is only the highest rate that was tried in too short a run

    @property
    def is_usable(self) -> bool:
        return self.goodput > 0 and self.found_limit

    @property
    def workers(self) -> int:
        return self.config.written_workers or 1

    @property
    def ratio(self) -> str:
        return self.config.ratio or COLOCATED

    @property
    def is_split(self) -> bool:
        return self.ratio != COLOCATED

    @property
    def num_prefill_workers(self) -> int:
        return num_prefill_workers(self.ratio, self.workers)


# For each worker count, the best result of each ratio: colocated, then from the fewest prefill workers up.
Curves = dict[int, list[TrialResult]]


def capacity(machine: Machine, num_workers: int, workload: Workload) -> float:
    """Roughly the requests a second that the workers could finish, with no cache and no limits."""
    cost = machine.cost
    num_rows = min(_TYPICAL_BATCH, machine.info.max_batch)
    weights_ms = cost.weights_ms(num_rows) / num_rows

    def busy_ms(arrival: Arrival) -> float:
        prefill_ms = cost.of_row(0, arrival.num_prompt_tokens)
        token_ms = weights_ms + cost.of_row(arrival.num_prompt_tokens, 1)
        return prefill_ms + arrival.num_output_tokens * token_ms

    return 1000 * num_workers / mean(map(busy_ms, workload.arrivals)) / machine.crowding


def num_requests_for(config: Config, machine: Machine, workload: Workload) -> int:
    """Enough requests for a steady state, unless those would take too long to simulate."""
    rate = capacity(machine, config.written_workers or 1, workload)
    num_wanted = rate * _RUN_TTFT_LIMITS * config.slo.ttft_ms / 1000
    num_affordable = _MAX_SIMULATION_WORK / mean(map(_simulation_work, workload.arrivals))
    return max(_MIN_REQUESTS, int(min(num_wanted, num_affordable)))


def _simulation_work(arrival: Arrival) -> float:
    """Roughly what a request costs to simulate, in units of one output token."""
    return 50 + arrival.num_prompt_tokens / 8 + arrival.num_output_tokens


def check_lengths(config: Config, machine: Machine, workload: Workload) -> None:
    """Refuse a workload with so many over-long requests that no rate could be good."""
    limit = config.max_model_len or machine.max_positions
    if machine.info.max_length is not None:
        limit = min(limit, machine.info.max_length)
    too_long = [each for each in workload.arrivals if each.num_prompt_tokens + each.num_output_tokens > limit]
    share = len(too_long) / len(workload.arrivals)
    if share > 1 - GOOD_SHARE:
        raise RequestError(f"{share:.0%} of the requests exceed the limit of {limit:,} tokens: try a lower --scale")


def ratios(num_workers: int) -> list[str]:
    """Colocated, and every split, or evenly spaced ones if there are many."""
    prefill_counts = list(range(1, num_workers))
    if len(prefill_counts) > _MAX_SPLITS:
        stride = (len(prefill_counts) - 1) / (_MAX_SPLITS - 1)
        prefill_counts = [prefill_counts[round(index * stride)] for index in range(_MAX_SPLITS)]
    return [COLOCATED, *(f"{count}:{num_workers - count}" for count in prefill_counts)]


def evaluate(trial: Trial) -> TrialResult:
    """Simulate the trial at several rates, to find its goodput."""
    config, machine = trial.config, trial.machine

    def measure(rate: float) -> Summary:
        paced = _lengthened(trial.workload, rate, config.slo.ttft_ms)
        run = simulate(config, machine, paced, prefill_machine=trial.prefill_machine)
        return summarize(paced, run.timings, config.slo)

    runs = search(measure, start=capacity(machine, config.written_workers or 1, trial.workload) / 2)
    runs_by_rate = {run.rate: run for run in runs}
    bounds = goodput(runs)
    run = runs_by_rate[bounds.rate or bounds.below]
    rate = bounds.rate or 0.0
    if bounds.rate and bounds.below:
        # Interpolate to where, between the two rates, the good share falls to the mark.
        fall = run.good_share - runs_by_rate[bounds.below].good_share
        rate += (bounds.below - rate) * (run.good_share - GOOD_SHARE) / fall
    is_long_enough = run.requests >= rate * _MIN_TTFT_LIMITS * config.slo.ttft_ms / 1000
    found_limit = bounds.below is not None and is_long_enough
    return TrialResult(config, machine.info.chunk_tokens, machine.info.block_size, rate, run, found_limit)


def _lengthened(workload: Workload, rate: float, ttft_ms: float) -> Workload:
    """The workload at this rate, repeated until a queue that grows would show, if that can be afforded."""
    num_wanted = math.ceil(rate * _LENGTHENED_TTFT_LIMITS * ttft_ms / 1000 / len(workload.arrivals))
    num_affordable = int(_MAX_SIMULATION_WORK / sum(map(_simulation_work, workload.arrivals)))
    times = min(num_wanted, num_affordable)
    paced = workload.at_rate(rate)
    return paced.repeated(times).at_rate(rate) if times > 1 else paced


def ranked(results: Iterable[TrialResult], needed_rate: float | None) -> list[TrialResult]:
    """The results by goodput, except that those which reach the needed rate come first, the fewest workers leading."""
    by_goodput = sorted(results, key=lambda result: (result.goodput, result.run.good_share), reverse=True)
    if needed_rate is None:
        return by_goodput
    enough = [result for result in by_goodput if result.goodput >= needed_rate]
    too_slow = [result for result in by_goodput if result.goodput < needed_rate]
    return sorted(enough, key=lambda result: result.workers) + too_slow


def tune(
    config: Config,
    worker_counts: Sequence[int],
    needed_rate: float | None,
    try_all: Callable[[list[Config]], list[TrialResult]],
) -> tuple[TrialResult, list[TrialResult]]:
    """The setting to use, and all of them ranked. A size is changed only if that gains more than `NOISE`."""

    def better_of(best: TrialResult, tried: list[TrialResult]) -> TrialResult:
        clear_gains = [result for result in tried if result.goodput > best.goodput * (1 + NOISE)]
        return ranked([best, *clear_gains], needed_rate)[0]

    changes = [{"workers": count, "ratio": ratio} for count in worker_counts for ratio in ratios(count)]
    by_ratio = try_all([config.model_copy(update=change) for change in changes])
    best = ranked(by_ratio, needed_rate)[0]

    # Another chunk size may turn the choice between splitting and not, so the best of the other kind is tried too.
    configs = _other_chunk_sizes(best)
    other_kind = [result for result in by_ratio if result.workers == best.workers and result.is_split != best.is_split]
    if other_kind:
        configs += _other_chunk_sizes(ranked(other_kind, None)[0])
    by_chunk_size = try_all(configs)
    best = better_of(best, by_chunk_size)

    by_block_size = try_all(_other_block_sizes(best))
    best = better_of(best, by_block_size)
    return best, ranked(by_ratio + by_chunk_size + by_block_size, needed_rate)


def _other_chunk_sizes(result: TrialResult) -> list[Config]:
    sizes = (result.chunk_tokens // 4, result.chunk_tokens * 4)
    return [result.config.model_copy(update={"chunk_tokens": size}) for size in sizes if size > 0]


def _other_block_sizes(result: TrialResult) -> list[Config]:
    sizes = (result.block_size // 2, result.block_size * 4)
    sections = [result.config.kv.model_copy(update={"block_size": size}) for size in sizes if size > 0]
    return [result.config.model_copy(update={"kv": kv}) for kv in sections]


def curves(results: Iterable[TrialResult]) -> Curves:
    found: Curves = {}
    for result in sorted(results, key=lambda result: (result.workers, result.num_prefill_workers, -result.goodput)):
        curve = found.setdefault(result.workers, [])
        if not curve or curve[-1].ratio != result.ratio:
            curve.append(result)
    return found


def verdict(best: TrialResult, results: Sequence[TrialResult], needed_rate: float | None) -> list[str]:
    """What the ranking means, and how far to trust it."""
    run = best.run
    if not best.goodput:
        at_lowest_rate = f"at {run.rate:.3g} requests/s, only {run.good_share:.0%} of requests are good"
        return [f"No setting keeps the limits: {at_lowest_rate}."]
    if not best.found_limit:
        return [no_limit(best)]
    workers = "1 worker" if best.workers == 1 else f"{best.workers} workers"
    lines = [
        f"Best: {workers}, {best.ratio}, {best.goodput:.3g} requests/s.",
        _split_or_not(curves(results)[best.workers]),
    ]
    if needed_rate and best.goodput < needed_rate:
        lines.append(f"That is short of the {needed_rate:g} requests/s that are needed: try more --workers.")
    run_s = run.requests / best.goodput
    overestimate = best.config.slo.ttft_ms / 1000 / run_s  # the share of the run that could queue up unnoticed
    if overestimate > NOISE:
        lines.append(
            f"The {run.requests:,} requests last only {run_s:.0f} s at that rate, so a growing queue may make "
            f"the goodput some {overestimate:.0%} too high: more --requests would show."
        )
    return lines + [note for note in run.notes if "failed" in note]


def no_limit(result: TrialResult) -> str:
    return (
        f"No limit was found, so no setting is written: {result.run.requests:,} requests are too few for a queue to "
        "break the first-token limit. Give more --requests, or a lower --ttft-ms."
    )


def _split_or_not(curve: list[TrialResult]) -> str:
    colocated, *splits = (result.goodput for result in curve)
    if not splits:
        return "Colocated wins: one worker does best, so do not split."
    split = max(splits)
    if max(split, colocated) <= min(split, colocated) * (1 + NOISE):
        return "Colocated and the best split are level, within the simulation's noise."
    if colocated > split:
        return f"Colocated wins: the best split reaches {split / colocated:.0%} of its goodput, so do not split."
    return f"Splitting wins: colocated reaches {colocated / split:.0%} of its goodput."
