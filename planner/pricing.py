"""Finds which cards to buy for each role, and at which degree: plans are ranked by goodput for the money.

There are too many plans to simulate. So arithmetic on step costs first picks each role's best kinds of worker, and
divides the budget between them. Only those plans, and the divisions next to theirs, are simulated.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import mean, quantiles

from ..engine.config import COLOCATED, Config, WorkerPool
from ..engine.errors import ConfigError, RequestError, StartError
from ..engine.kv.keys import num_blocks_for
from ..engine.model.spec import ModelSpec
from .simulator.machine import Machine
from .simulator.tuning import Trial, TrialResult, check_lengths, no_limit
from .sizing.gpus import Gpu, estimate
from .sizing.models import layout_of
from .workloads.workload import Workload

NETWORK_GB_S = 35.0  # of each card, between nodes: 70% of 400 Gb/s
_DEGREES = (1, 2, 4, 8)  # within one node
_NUM_KINDS = 2  # that are tried for each role, and for both together


@dataclass(frozen=True, eq=False)
class WorkerKind:
    gpu: Gpu
    tensor_parallel: int
    pipeline_parallel: int
    price: float  # of the whole worker
    machine: Machine
    # Roughly the requests a second that one worker takes, within the limits.
    prefill_rate: float
    decode_rate: float

    def __str__(self) -> str:
        stages = f" pp{self.pipeline_parallel}" if self.pipeline_parallel > 1 else ""
        return f"{self.gpu.name} tp{self.tensor_parallel}{stages}"

    @property
    def colocated_rate(self) -> float:
        both = self.prefill_rate + self.decode_rate
        return both and self.prefill_rate * self.decode_rate / both

    @property
    def degrees(self) -> dict[str, int]:
        return {"tensor_parallel": self.tensor_parallel, "pipeline_parallel": self.pipeline_parallel}


@dataclass(frozen=True)
class Plan:
    """With no prefill worker, the others are colocated."""

    prefill: WorkerKind
    num_prefill: int
    decode: WorkerKind
    num_decode: int

    @property
    def is_uniform(self) -> bool:
        return self.prefill is self.decode

    @property
    def price(self) -> float:
        return self.num_prefill * self.prefill.price + self.num_decode * self.decode.price

    def trial(self, config: Config, workload: Workload) -> Trial:
        if self.is_uniform:
            ratio = f"{self.num_prefill}:{self.num_decode}" if self.num_prefill else COLOCATED
            settings = {"workers": self.num_prefill + self.num_decode, "ratio": ratio, **self.decode.degrees}
            return Trial(_changed(config, settings), self.decode.machine, workload)
        pools = {"prefill": _pool(self.prefill, self.num_prefill), "decode": _pool(self.decode, self.num_decode)}
        return Trial(_changed(config, pools), self.decode.machine, workload, self.prefill.machine)


@dataclass(frozen=True)
class PricedResult:
    plan: Plan
    result: TrialResult

    @property
    def good_requests_per_price(self) -> float:
        """For one unit of money, since prices are for an hour."""
        return self.result.goodput * 3600 / self.plan.price


def worker_kinds(
    spec: ModelSpec, config: Config, prices: Mapping[Gpu, float], workload: Workload, link_gb_s: float
) -> list[WorkerKind]:
    """Those that hold the model and the workload's requests. A card gets stages only if one node of it cannot."""
    kinds = []
    for gpu, price in prices.items():
        for num_stages in _DEGREES:
            tried = (_kind(spec, config, gpu, price, size, num_stages, workload, link_gb_s) for size in _DEGREES)
            if fitting := list(filter(None, tried)):
                kinds += fitting
                break
    if not kinds:
        raise RequestError(f"no number of these cards holds {config.model} and the workload's requests")
    return kinds


def search(
    config: Config,
    kinds: Sequence[WorkerKind],
    budget: float,
    workload: Workload,
    try_all: Callable[[list[Trial]], list[TrialResult]],
) -> list[PricedResult]:
    """The best first."""
    affordable = [kind for kind in kinds if kind.price <= budget]
    if not affordable:
        cheapest = min(kinds, key=lambda kind: kind.price)
        raise RequestError(f"the budget is {budget:g}, but the cheapest worker, {cheapest}, costs {cheapest.price:g}")

    def best(rate_of: Callable[[WorkerKind], float]) -> list[WorkerKind]:
        return sorted(affordable, key=lambda kind: rate_of(kind) / kind.price, reverse=True)[:_NUM_KINDS]

    uniform = best(lambda kind: kind.colocated_rate)
    pairs = [(kind, kind) for kind in uniform]
    pairs += product(best(lambda kind: kind.prefill_rate), best(lambda kind: kind.decode_rate))
    plans = [Plan(kind, 0, kind, int(budget / kind.price)) for kind in uniform]
    for prefill, decode in dict.fromkeys(pairs):
        plans += _splits(prefill, decode, budget)
    results = try_all([plan.trial(config, workload) for plan in plans])
    return sorted(map(PricedResult, plans, results), key=lambda each: each.good_requests_per_price, reverse=True)


def verdict(results: Sequence[PricedResult]) -> str:
    uniform = next(each for each in results if each.plan.is_uniform)
    pooled = next((each for each in results if not each.plan.is_uniform), None)
    if not results[0].result.goodput:
        return "No plan keeps the limits."
    if not results[0].result.found_limit:
        return no_limit(results[0].result)
    if pooled is None:
        return "One kind of worker is best for both roles, or the budget buys no two."
    if not uniform.result.goodput:
        return "Only two pools keep the limits."
    gain = pooled.good_requests_per_price / uniform.good_requests_per_price
    return f"The best two pools serve {gain:.2f}x as many good requests for the money as the best uniform plan."


def _splits(prefill: WorkerKind, decode: WorkerKind, budget: float) -> Iterator[Plan]:
    """The division of the budget at which the roles keep up with each other, and the one to either side."""
    counts = range(1, int((budget - decode.price) / prefill.price) + 1)
    plans = [Plan(prefill, count, decode, int((budget - count * prefill.price) / decode.price)) for count in counts]
    fullest = list({plan.num_decode: plan for plan in plans}.values())  # none has room for another prefill worker
    rates = [min(plan.num_prefill * prefill.prefill_rate, plan.num_decode * decode.decode_rate) for plan in fullest]
    if fullest:
        best = rates.index(max(rates))
        yield from fullest[max(0, best - 1) : best + 2]


def _kind(
    spec: ModelSpec,
    config: Config,
    gpu: Gpu,
    card_price: float,
    group_size: int,
    num_stages: int,
    workload: Workload,
    link_gb_s: float,
) -> WorkerKind | None:
    try:
        config = _changed(config, {"tensor_parallel": group_size, "pipeline_parallel": num_stages})
        machine = estimate(spec, config, gpu)
        check_lengths(config, machine, workload)
    except (ConfigError, StartError, RequestError):
        return None
    machine = replace(machine, block_ms=layout_of(spec, config).block_bytes / link_gb_s / 1e6)
    rates = _prefill_rate(machine, config, workload), _decode_rate(machine, config, workload)
    return WorkerKind(gpu, group_size, num_stages, card_price * config.num_ranks, machine, *rates)


def _prefill_rate(machine: Machine, config: Config, workload: Workload) -> float:
    """A prompt that takes most of its limit cannot also queue, so such a worker has to stand idle more."""
    cost, chunk_tokens = machine.cost, machine.info.chunk_tokens
    lengths = [arrival.num_prompt_tokens for arrival in workload.arrivals]
    times_ms = [cost.of_row(0, length) + num_blocks_for(length, chunk_tokens) * cost.base_ms for length in lengths]
    spare_ms = config.slo.ttft_ms - quantiles(times_ms, n=10, method="inclusive")[-1]
    if spare_ms <= 0:
        return 0.0
    return 1000 / mean(times_ms) * spare_ms / (spare_ms + mean(times_ms))


def _decode_rate(machine: Machine, config: Config, workload: Workload) -> float:
    """At the largest batch that the gap, the pool and `max_batch` allow."""
    info = machine.info
    cost = machine.cost.of_round(info.num_stages)
    num_output_tokens = mean(arrival.num_output_tokens for arrival in workload.arrivals)
    context = round(mean(arrival.num_prompt_tokens for arrival in workload.arrivals) + num_output_tokens / 2)
    row_ms = cost.of_row(context, 1)
    num_held = info.num_blocks * info.block_size / info.num_groups / context
    num_rows = min(info.max_batch, num_held, (config.slo.gap_ms - cost.base_ms) / row_ms)
    if num_rows < 1:
        return 0.0
    return 1000 * num_rows / (cost.base_ms + num_rows * row_ms) / num_output_tokens


def _pool(kind: WorkerKind, num_workers: int) -> WorkerPool:
    return WorkerPool.model_validate({"workers": num_workers, "accelerator": kind.gpu.accelerator, **kind.degrees})


def _changed(config: Config, settings: Mapping[str, object]) -> Config:
    """With these in place of all that it says about its workers."""
    replaced = {"workers", "ratio", "tensor_parallel", "pipeline_parallel", "prefill", "decode"}
    return Config.parse(config.model_dump(exclude_unset=True, exclude=replaced) | dict(settings))
