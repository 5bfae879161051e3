"""Fits a `Machine` to a running cluster, from the times at which a few bursts of requests get their tokens.

The cluster is measured from outside, so the costs include all that slows a worker: the head, the client and other
workers, where they share cores or memory. The bursts run on one worker at a time, then on all at once, and then again,
so that a machine whose speed drifts does not bend the fit.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import mean, median
from typing import Any

from msgspec import structs

from ...engine import defaults, host
from ...engine.config import COLOCATED, Config
from ...engine.errors import StartError
from ...engine.kv.keys import num_blocks_for
from ...engine.kv.layout import KvLayout
from ...engine.model.shard import Shard
from ...engine.model.spec import ModelSpec
from ...engine.step import RunnerInfo
from ..bench.load import Target
from ..bench.timings import RequestTiming
from ..workloads.workload import Arrival, Workload
from .machine import Machine, StepTiming, fit, plan_of, step_ms, within_window

_OUTPUT_TOKENS = 24
_SHORT_TOKENS = 4  # a prompt this short takes about as long as a decode step
_FIRST_PLAIN_TOKEN = 2  # token 0 comes from prefill, and the wait for token 1 includes the handoff
_NUM_ROUNDS = 2
_OVERLAPS = (1.0, 1.5, 2.0, 3.0, 5.0)
_NO_LIMIT_MS = 3_600_000


@dataclass(frozen=True)
class _Burst:
    """Equal requests that were sent at once."""

    num_rows: int  # on each worker
    num_prompt_tokens: int
    timings: list[RequestTiming]

    @property
    def ttft_ms(self) -> float:
        return median(timing.ttft_ms for timing in self.timings)

    def decode_step(self) -> StepTiming:
        """The mean of the steps that ran while every request was decoding."""
        timelines = [_token_times_ms(timing) for timing in self.timings]
        began_ms = max(times_ms[_FIRST_PLAIN_TOKEN - 1] for times_ms in timelines)
        ended_ms = min(times_ms[-1] for times_ms in timelines)
        indices = []
        durations_ms = []
        for times_ms in timelines:
            for index in range(_FIRST_PLAIN_TOKEN, len(times_ms)):
                if began_ms < times_ms[index] <= ended_ms:
                    indices.append(index)
                    durations_ms.append(times_ms[index] - times_ms[index - 1])
        if not indices:  # one request ended before another began
            indices = [_FIRST_PLAIN_TOKEN]
            durations_ms = [median(gap_ms for timing in self.timings for gap_ms in timing.gaps_ms)]
        start = self.num_prompt_tokens + round(mean(indices))
        return StepTiming(plan_of(self.num_rows, start, num_tokens=1), mean(durations_ms))

    def prefill_step(self, chunk_tokens: int, entry_ms: float) -> StepTiming:
        """The mean of a lone prompt's chunks. A step's cost is linear in where it starts."""
        num_steps = num_blocks_for(self.num_prompt_tokens, chunk_tokens)
        num_tokens = self.num_prompt_tokens // num_steps
        mean_start = (self.num_prompt_tokens - num_tokens) // 2
        return StepTiming(plan_of(1, mean_start, num_tokens), (self.ttft_ms - entry_ms) / num_steps)


def settings_to_profile(config: Config) -> dict[str, Any]:
    """The settings of a cluster that runs the config's model the same way, with no limit on a step and no tiers."""
    settings = config.model_dump(exclude={"server", "speculation", "limits", "state_dir"})
    settings["kv"] |= {"host_memory": 0, "disk_path": None, "disk_size": 0}
    settings |= {"local_prefill": "never", "long_prefill": "never"}
    return settings | {"slo": {"ttft_ms": _NO_LIMIT_MS, "gap_ms": _NO_LIMIT_MS}}


def profile(config: Config, spec: ModelSpec, url: str, set_ratio: Callable[[str], Mapping[str, Any]]) -> Machine:
    """Measure the cluster at `url`, which runs `settings_to_profile(config)`. `set_ratio` returns its status."""
    one_decode_worker = f"{config.written_workers}:1"
    status = set_ratio(one_decode_worker)
    target = Target.find(url)
    if not target.takes_ids:
        raise StartError(f"{config.model} cannot be profiled, as its vocabulary is too small: use --gpu")
    info = _runner_info(config, spec, status)
    num_workers = len(status["workers"])
    max_length = status["max_model_len"]

    warm_up = Arrival(at_s=0, num_prompt_tokens=min(info.chunk_tokens, max_length - 2), num_output_tokens=2)
    target.run(Workload((warm_up,) * num_workers))  # opens the links
    alone: list[_Burst] = []
    together: list[_Burst] = []
    for _ in range(_NUM_ROUNDS):
        set_ratio(one_decode_worker)
        alone += _run_bursts(target, info, max_length, num_workers=1)
        if num_workers > 1:
            set_ratio(COLOCATED)
            together += _run_bursts(target, info, max_length, num_workers)
    return _fit_machine(info, max_length, alone, together)


def resized(machine: Machine, config: Config) -> Machine:
    """The machine with the config's chunk and block sizes, in the same memory.

    The kernels are taken to be as fast at any size.
    """
    info = machine.info
    block_size = config.kv.block_size or info.block_size
    new_info = structs.replace(
        info,
        num_blocks=max(1, info.num_blocks * info.block_size // block_size),
        num_state_blocks=num_blocks_for(info.num_state_blocks * info.block_size, block_size),
        block_size=block_size,
        chunk_tokens=config.chunk_tokens or info.chunk_tokens,
    )
    return replace(machine, info=new_info, block_ms=machine.block_ms * block_size / info.block_size)


def _runner_info(config: Config, spec: ModelSpec, status: Mapping[str, Any]) -> RunnerInfo:
    """What the workers' runners settled on. The status has most of it, and the config and the model give the rest."""
    workers = status["workers"]
    device = "cuda" if workers[0]["backend"].startswith("cuda") else "cpu"
    is_native = workers[0]["backend"].startswith("cpu")
    num_cores = max(1, host.num_cores() // config.tensor_parallel)
    as_served = spec.narrowed(config.kv.window, config.kv.sink_tokens)
    shard = Shard.of(as_served, num_ranks=config.tensor_parallel)
    layout = KvLayout(shard, "bfloat16", workers[0]["block_size"], config.kv.dtype)
    return RunnerInfo(
        backend=workers[0]["backend"],
        fingerprint=b"",
        num_blocks=min(worker["blocks"]["total"] for worker in workers),
        block_size=layout.block_size,
        max_batch=workers[0]["max_batch"],
        chunk_tokens=config.chunk_tokens or defaults.CHUNK_TOKENS[device],
        window=as_served.window,
        sink_tokens=as_served.sink_tokens,
        num_groups=layout.num_groups,
        group_window=layout.group_window,
        num_state_blocks=layout.num_state_blocks,
        num_layers=len(shard.layers),
        num_residual_blocks=layout.num_residual_blocks("float32" if is_native else "bfloat16"),
        num_shared_cores=num_cores if config.cores == "shared" and is_native else 0,
        chosen_share=spec.chosen_share,
    )


def _run_bursts(target: Target, info: RunnerInfo, max_length: int, num_workers: int) -> Iterator[_Burst]:
    """Lone prompts from short to long, then batches from small to large, each cut to what a worker can hold."""
    chunk = info.chunk_tokens
    shapes = [(1, _SHORT_TOKENS)] * 3  # rows on each worker, and tokens in each prompt
    shapes += [(1, chunk // 4), (1, chunk), (1, 6 * chunk)]
    shapes += [(info.max_batch // divisor, _SHORT_TOKENS) for divisor in (16, 6, 2)]
    shapes += [(info.max_batch // 8, chunk)]
    for wanted_rows, wanted_tokens in shapes:
        num_rows = max(1, wanted_rows)
        num_blocks = (info.num_blocks // num_rows - 2 * info.num_state_blocks) // info.num_groups
        room = min(max_length, num_blocks * info.block_size) - _OUTPUT_TOKENS
        if room <= 0:
            continue
        num_tokens = min(max(1, wanted_tokens), room)
        timings = target.run(Workload((Arrival(0, num_tokens, _OUTPUT_TOKENS),) * (num_rows * num_workers)))
        for timing in timings:
            if timing.error:
                raise StartError(f"a request of the profile failed: {timing.error}")
        yield _Burst(num_rows, num_tokens, timings)


def _fit_machine(info: RunnerInfo, max_length: int, alone: list[_Burst], together: list[_Burst]) -> Machine:
    """`together` has the bursts of `alone` again, run on all workers at once. With one worker it is empty."""
    lone_requests = [burst for burst in alone if burst.num_rows == 1]
    entry_ms = _entry_ms(lone_requests)
    steps = _steps(alone, info, entry_ms)
    crowded_steps = _steps(together, info, entry_ms)

    crowding = 1.0
    if crowded_steps:
        slowdowns = [crowded.elapsed_ms / step.elapsed_ms for crowded, step in zip(crowded_steps, steps, strict=True)]
        crowding = max(1.0, median(slowdowns))
    steps += [StepTiming(plan, elapsed_ms / crowding) for plan, elapsed_ms in crowded_steps]

    overlap = min(_OVERLAPS, key=lambda overlap: _fit_error(steps, overlap, info.chosen_share))
    return Machine(
        info=info,
        cost=fit(steps, overlap, info.chosen_share),
        block_ms=_block_ms(lone_requests, info),
        max_positions=max_length,
        crowding=crowding,
        overlap=overlap,
        entry_ms=entry_ms,
        shares_reads=info.backend.startswith("cpu") and not info.slides,
    )


def _entry_ms(lone_requests: list[_Burst]) -> float:
    """What a short prompt's first token takes beyond its one step."""
    short = [burst for burst in lone_requests if burst.num_prompt_tokens <= _SHORT_TOKENS]
    return max(0.0, median(burst.ttft_ms - burst.decode_step().elapsed_ms for burst in short))


def _block_ms(lone_requests: list[_Burst], info: RunnerInfo) -> float:
    """The time to move a block, from what the longest prompt's first gap takes beyond a step."""
    num_tokens = max(burst.num_prompt_tokens for burst in lone_requests)
    longest = [burst for burst in lone_requests if burst.num_prompt_tokens == num_tokens]
    handoff_ms = median(burst.timings[0].gaps_ms[0] - burst.decode_step().elapsed_ms for burst in longest)
    # Only the transfer of a prompt's last chunk is waited for.
    num_blocks = num_blocks_for(min(num_tokens, info.chunk_tokens), info.block_size) + info.num_state_blocks
    return max(0.0, handoff_ms) / num_blocks


def _steps(bursts: list[_Burst], info: RunnerInfo, entry_ms: float) -> list[StepTiming]:
    """A decode step for each burst, and a prefill step for each lone prompt that is not short."""
    steps = [burst.decode_step() for burst in bursts]
    for burst in bursts:
        if burst.num_rows == 1 and burst.num_prompt_tokens > _SHORT_TOKENS:
            steps.append(burst.prefill_step(info.chunk_tokens, entry_ms))
    return [StepTiming(within_window(plan, info), elapsed_ms) for plan, elapsed_ms in steps]


def _fit_error(steps: list[StepTiming], overlap: float, chosen_share: float) -> float:
    """The sum of the squared relative errors of the best fit with this overlap."""
    cost = fit(steps, overlap, chosen_share)
    return sum((step_ms(cost, overlap, plan) / elapsed_ms - 1) ** 2 for plan, elapsed_ms in steps)


def _token_times_ms(timing: RequestTiming) -> list[float]:
    """When each token came, from the start of the run."""
    return [timing.sent_s * 1000 + waited_ms for waited_ms in accumulate(timing.waits_ms)]
