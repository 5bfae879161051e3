"""The router: its cache hits and balance on Mooncake's trace, the time of one decision, and its ceiling in tokens/s."""

import argparse
import statistics
import time
from dataclasses import replace
from itertools import count
from pathlib import Path
from unittest import mock

import msgspec
from ceiling import NUM_CARDS, ceiling

from kvbaton.cluster.router import dispatch
from kvbaton.cluster.router.route import Route
from kvbaton.cluster.router.router import Router
from kvbaton.cluster.router.routing import pick_route
from kvbaton.cluster.router.worker_state import Role
from kvbaton.engine.config import Config
from kvbaton.engine.scheduling.cost import StepCost
from kvbaton.planner.simulator.machine import Machine
from kvbaton.planner.simulator.simulator import simulate
from kvbaton.planner.sizing.gpus import GPUS, estimate
from kvbaton.planner.sizing.models import PRESETS
from kvbaton.planner.workloads.traces import read_trace

MODEL, GPU = "llama-3-8b", "h100"


def machine_for(config: Config) -> Machine:
    return estimate(PRESETS[MODEL], config, GPUS[GPU])


# Hits and balance.


def round_robin():
    turns = count()

    def pick(state, workers, *_):
        turn = next(turns)
        prefill_workers = [worker for worker in workers if worker.role is not Role.DECODE]
        decode_workers = [worker for worker in workers if worker.role is not Role.PREFILL]
        return Route.through(prefill_workers[turn % len(prefill_workers)], decode_workers[turn % len(decode_workers)])

    return pick


def shrunk(machine: Machine, factor: int) -> Machine:
    """One token stands for `factor` tokens, and one step for as many steps. Blocks and the time taken stay the same."""
    cost = StepCost(*(ms * factor**power for ms, power in zip(machine.cost[:5], (1, 1, 1, 2, 2), strict=True)))
    info = msgspec.structs.replace(machine.info, block_size=machine.info.block_size // factor)
    return replace(machine, info=info, cost=cost)


def hits(options: argparse.Namespace) -> None:
    trace = read_trace(options.trace.read_text())
    references = [segment for arrival in trace.arrivals for segment in arrival.segments]
    possible = 1 - len(set(references)) / len(references)
    slo, kv = {"gap_ms": 100 * options.shrink}, {"block_size": int(trace.segment_tokens)}
    config = Config.parse({"model": MODEL, "workers": 8, "ratio": options.ratio, "slo": slo, "kv": kv})
    real = shrunk(machine_for(config), options.shrink)
    machines = {"real": real, "endless": replace(real, info=msgspec.structs.replace(real.info, num_blocks=200_000))}
    print(f"{len(trace.arrivals):,} requests; {possible:.2%} of {len(references):,} blocks could hit")
    for pools in options.pools:
        for name in options.routers:
            with mock.patch.object(dispatch, "pick_route", pick_route if name == "kvbaton" else round_robin()):
                run = simulate(config, machines[pools], trace.scaled(1 / options.shrink))
            share = run.totals.cached_tokens / real.info.block_size / len(references)
            busy = [usage.busy_ms for usage in run.usage]
            waits_ms = [timing.waits_ms[0] for timing in run.timings if not timing.error]
            print(
                f"{name}, {pools} pools ({machines[pools].info.num_blocks:,} blocks): {share:.2%} hits, "
                f"{share / possible:.1%} of those possible; "
                f"load up to {max(busy) / statistics.mean(busy):.2f}x the mean; "
                f"first token {statistics.mean(waits_ms):.0f} ms on average; "
                f"{len(run.timings) - len(waits_ms)} failed",
                flush=True,
            )


# One decision.


def decision(options: argparse.Namespace) -> None:
    picks_ms, wholes_ms, num_open = [], [], []

    def timed_pick(state, *arguments):
        began_s = time.thread_time()
        assert state.keys  # hashed now, and kept
        hashed_s = time.thread_time()
        route = pick_route(state, *arguments)
        picks_ms.append(1000 * (time.thread_time() - hashed_s))
        wholes_ms[-1] -= 1000 * (hashed_s - began_s)
        return route

    class TimedRouter(Router):
        def submit(self, requests, now_ms):
            num_open.append(len(self._requests))
            wholes_ms.append(-1000 * time.thread_time())
            try:
                states = super().submit(requests, now_ms)
                self.dispatch(now_ms)
                return states
            finally:
                wholes_ms[-1] += 1000 * time.thread_time()

    config = Config.parse({"model": MODEL, "workers": options.workers, "ratio": options.ratio})
    trace = read_trace(options.trace.read_text())
    workload = trace.first(options.requests).at_rate(trace.rate * options.workers / 8)
    with mock.patch.object(dispatch, "pick_route", timed_pick):
        simulate(config, machine_for(config), workload, TimedRouter)
    print(f"{options.workers} workers, ratio {options.ratio}, up to {max(num_open)} requests open; hashing aside:")
    for name, times_ms in (("choosing the route", picks_ms), ("from submit to the worker's command", wholes_ms)):
        cuts = statistics.quantiles(times_ms, n=100)
        print(f"  {name}: mean {statistics.mean(times_ms):.2f} ms, p50 {cuts[49]:.2f}, p99 {cuts[98]:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    hit, decide, top = (parts.add_parser(part.__name__) for part in (hits, decision, ceiling))
    for part, run, ratio in ((hit, hits, "colocated"), (decide, decision, "1:1")):
        part.add_argument("trace", type=Path, help="Mooncake's conversation trace")
        part.add_argument("--ratio", default=ratio)
        part.set_defaults(run=run)
    hit.add_argument("--pools", nargs="+", choices=["endless", "real"], default=["endless", "real"])
    hit.add_argument("--routers", nargs="+", choices=["kvbaton", "round-robin"], default=["kvbaton", "round-robin"])
    hit.add_argument(
        "--shrink", type=int, choices=[1, 2, 4, 8], default=8, help="tokens that one stands for, for speed"
    )
    decide.add_argument("--workers", type=int, default=256)
    decide.add_argument("--requests", type=int, default=1000)
    top.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="only its tokenizer is used")
    top.add_argument("--users", type=int, default=512)
    top.add_argument("--workers", type=int, default=NUM_CARDS, help="in the router's runs")
    top.add_argument("--parts", nargs="+", choices=["front-end", "router"], default=["front-end", "router"])
    top.add_argument("--baseline", type=Path, help="a checkout of bd208f5, to measure beside this one")
    top.set_defaults(run=ceiling)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
