"""`kvbaton tune`, which finds the best settings. Results go to standard output, and progress to standard error."""

import argparse
import json
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..engine.errors import RequestError
from .bench import add_workload, open_workload
from .options import Commands, count, positive, say

if TYPE_CHECKING:  # the planner loads numpy and pydantic, which the other commands should not wait for
    from ..engine.config import Config
    from ..engine.model.spec import ModelSpec
    from ..planner.pricing import PricedResult
    from ..planner.simulator.machine import Machine
    from ..planner.simulator.tuning import Trial, TrialResult
    from ..planner.workloads.workload import Workload

_FORMAT_VERSION = 1
_MAX_PROCESSES = 8
_DEFAULT_BUDGET_CARDS = 16


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("tune", help="simulate a workload on many settings, and write the best one's YAML")
    add = parser.add_argument
    add("config", type=Path, help="the YAML file to start from")
    add_workload(
        parser, files="a Mooncake or Azure trace", default_requests="enough for a steady state, if that is quick"
    )
    add("--ttft-ms", type=positive, help="the limit on the first token (default: the config's)")
    add("--gap-ms", type=positive, help="the limit on every later gap (default: the config's)")
    add("--rate", type=positive, help="the requests/s to be served: prefer the fewest workers that reach it")
    add("--workers", type=counts, help="the counts to try, such as 4,8,16 (default: the config's, and half of it)")
    add("--gpu", help="estimate from this GPU's data sheet, such as h100, rather than profile this machine")
    add(
        "--prices",
        nargs="+",
        type=card_price,
        metavar="GPU=PRICE",
        help="for an hour: search each role's card and degree",
    )
    add(
        "--budget",
        type=positive,
        help=f"with --prices: for an hour (default: {_DEFAULT_BUDGET_CARDS} of the dearest card)",
    )
    add(
        "--preset",
        help="with --gpu or --prices: take the model's shape from this preset, such as llama-3-8b, and not the hub",
    )
    add("--link-gb-s", type=positive, help="the handoff's bandwidth, in gigabytes a second (default: the machine's)")
    add("-o", "--output", type=Path, metavar="FILE", help="default: beside the config, as NAME.tuned.yaml")
    add("--json", action="store_true", help="print JSON rather than a table")
    add("--plot", type=Path, metavar="FILE", help="also draw goodput against ratio, as .png, .svg or .pdf")
    parser.set_defaults(run=_run)


def counts(text: str) -> list[int]:
    return sorted({count(part) for part in text.split(",")})


def card_price(text: str) -> tuple[str, float]:
    name, equals, price = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} should be a card and its price, such as h100=2.5")
    return name, positive(price)


def _run(options: argparse.Namespace) -> int:
    from ..planner import plots, report
    from ..planner.simulator import tuning

    config = _read_config(options)
    config_path = options.config.expanduser()
    output = options.output or config_path.with_suffix(".tuned.yaml")
    workload = open_workload(options.workload, options.requests, options.scale)
    _check(options, config, workload, output)
    if options.prices:
        return _run_priced(options, config, workload, output)

    most_workers = config.most_workers or 2
    worker_counts = options.workers or sorted({max(1, most_workers // 2), most_workers})
    machine_for = _machines(options, config, worker_counts)
    largest = _with_workers(config, worker_counts[-1])
    if options.requests is None:
        num_requests = tuning.num_requests_for(largest, machine_for(largest), workload)
        workload = open_workload(options.workload, num_requests, options.scale)
    tuning.check_lengths(config, machine_for(largest), workload)

    say(f"simulating {len(workload.arrivals):,} requests or more at several rates for each setting")

    def try_configs(configs: "list[Config]") -> "list[TrialResult]":
        return _try_all([tuning.Trial(each, machine_for(each), workload) for each in configs])

    best, results = tuning.tune(config, worker_counts, options.rate, try_configs)

    cost_source = f"estimated from the {options.gpu}'s data sheet, not measured" if options.gpu else "profiled here"
    notes = [*tuning.verdict(best, results, options.rate), f"Step costs are {cost_source}.", *workload.notes]
    if config.speculation.draft or config.kv.host_memory or config.kv.disk_path:
        notes.append("Speculation and the host and disk tiers are not simulated.")
    if options.json:
        document = {
            "version": _FORMAT_VERSION,
            "model": config.model,
            "workload": options.workload,
            "slo": config.slo.model_dump(),
            "estimated": bool(options.gpu),
            "step_costs": {each: machine_for(_with_workers(config, each)).cost._asdict() for each in worker_counts},
            "notes": notes,
            "best": _as_json(best) if best.is_usable else None,
            "results": [_as_json(result) for result in results],
        }
        print(json.dumps(document, indent=2))
    else:
        print(report.ranking(results, best), report.bars(tuning.curves(results)), "\n".join(notes), sep="\n\n")
    if best.is_usable:
        _write_config(best, output, config_path, cost_source)
    if options.plot:
        plots.plot_ratios(tuning.curves(results), f"Step costs {cost_source}", options.plot)
    return 0 if best.is_usable else 1


def _run_priced(options: argparse.Namespace, config: "Config", workload: "Workload", output: Path) -> int:
    from ..planner import pricing, report
    from ..planner.simulator import tuning
    from ..planner.sizing.gpus import find_gpu

    prices = {find_gpu(name): price for name, price in options.prices}
    if len(prices) < len(options.prices):
        raise RequestError("--prices gives a card twice")
    budget = options.budget or _DEFAULT_BUDGET_CARDS * max(prices.values())
    link_gb_s = options.link_gb_s or pricing.NETWORK_GB_S
    kinds = pricing.worker_kinds(_spec(options, config), config, prices, workload, link_gb_s)
    if options.requests is None:
        kind = max(kinds, key=lambda each: each.colocated_rate / each.price)
        typical = pricing.Plan(kind, 0, kind, max(1, int(budget / kind.price))).trial(config, workload)
        num_requests = tuning.num_requests_for(typical.config, typical.machine, workload)
        workload = open_workload(options.workload, num_requests, options.scale)

    say(f"simulating {len(workload.arrivals):,} requests or more at several rates for each plan")
    results = pricing.search(config, kinds, budget, workload, _try_all)
    best = results[0]
    cost_source = "estimated from data sheets, not measured"
    notes = [pricing.verdict(results), f"Step costs are {cost_source}.", *workload.notes]
    if options.json:
        setting = {"model": config.model, "workload": options.workload, "slo": config.slo.model_dump()}
        plans = [_plan_as_json(each) for each in results]
        print(json.dumps({"version": _FORMAT_VERSION, **setting, "notes": notes, "plans": plans}, indent=2))
    else:
        print(report.priced_ranking(results), "\n".join(notes), sep="\n\n")
    if not best.result.is_usable:
        return 1
    cards = " and ".join(dict.fromkeys(kind.gpu.name for kind in (best.plan.prefill, best.plan.decode)))
    _write_config(best.result, output, options.config.expanduser(), f"of {cards} {cost_source}")
    return 0


def _plan_as_json(each: "PricedResult") -> dict[str, object]:
    plan = each.plan
    return {
        "prefill": {"workers": plan.num_prefill, "gpu": plan.prefill.gpu.name, **plan.prefill.degrees},
        "decode": {"workers": plan.num_decode, "gpu": plan.decode.gpu.name, **plan.decode.degrees},
        "price": plan.price,
        "goodput": float(f"{each.result.goodput:.4g}"),
        "good_requests_per_price": float(f"{each.good_requests_per_price:.4g}"),
        "run": asdict(each.result.run),
    }


def _spec(options: argparse.Namespace, config: "Config") -> "ModelSpec":
    from ..planner.sizing.models import find_preset, find_spec

    return find_preset(options.preset) if options.preset else find_spec(config.model, config.revision)


def _read_config(options: argparse.Namespace) -> "Config":
    """The config file, with the limits that the flags give in place of its own."""
    from ..config_file import read_config

    flags = {"ttft_ms": options.ttft_ms, "gap_ms": options.gap_ms}
    slo = {key: limit for key, limit in flags.items() if limit is not None}
    return read_config(options.config, {"slo": slo} if slo else {})


def _with_workers(config: "Config", num_workers: int) -> "Config":
    return config.model_copy(update={"workers": num_workers})


def _check(options: argparse.Namespace, config: "Config", workload: "Workload", output: Path) -> None:
    """Refuse now the mistakes that would otherwise show only after minutes."""
    from ..planner.plots import check_plot

    if workload.is_real:
        raise RequestError(f"{options.workload} has prompts, and a simulation needs lengths: give a trace or IN:OUT")
    if len(workload.arrivals) < 2:
        raise RequestError("a rate needs at least 2 requests")
    if options.prices:
        for flag in ("gpu", "workers", "rate", "plot"):
            if getattr(options, flag):
                raise RequestError(f"--prices ranks plans within --budget, and has no use for --{flag}")
    elif options.budget:
        raise RequestError("--budget needs --prices")
    elif config.has_pools:
        raise RequestError(f"{options.config} has pools: give --prices, to search each role's card and degree")
    elif options.preset and not options.gpu:
        raise RequestError("a preset has no weights to profile: give --gpu too")
    elif config.pipeline_parallel > 1 and not options.gpu:
        raise RequestError("workers with stages cannot be profiled, only estimated: give --gpu")
    if (options.gpu or options.prices) and config.device == "cpu":
        raise RequestError(
            f"{options.config} has `device: cpu`, which --{'gpu' if options.gpu else 'prices'} contradicts"
        )
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise RequestError(f"cannot write {output}: name another file with --output")
    if options.plot:
        check_plot(options.plot)
    if options.gpu and not options.workers and not config.most_workers:
        raise RequestError(f"{options.config} does not say how many workers there are: give --workers")


def _machines(options: argparse.Namespace, config: "Config", worker_counts: list[int]) -> "Callable[[Config], Machine]":
    """A function that gives the machine for any setting. Without `--gpu`, this profiles each worker count first."""
    from ..planner.simulator.profile import resized
    from ..planner.sizing.gpus import estimate, find_gpu
    from ..planner.sizing.models import layout_of

    gpu = find_gpu(options.gpu) if options.gpu else None
    spec = _spec(options, config)
    profiles: dict[int | None, Machine] = {}
    if gpu is None:
        # Workers divide a machine's cores and memory, so each count has its own costs.
        for num_workers in worker_counts:
            profiles[num_workers] = profile_here(_with_workers(config, num_workers), spec)

    def machine_for(setting: "Config") -> "Machine":
        machine = estimate(spec, setting, gpu) if gpu else resized(profiles[setting.written_workers], setting)
        if not options.link_gb_s:
            return machine
        layout = replace(layout_of(spec, setting), block_size=machine.info.block_size)
        bytes_per_ms = options.link_gb_s * 1e6
        return replace(machine, block_ms=layout.block_bytes / bytes_per_ms)

    return machine_for


def profile_here(config: "Config", spec: "ModelSpec") -> "Machine":
    """Start a cluster on this machine, and fit a `Machine` to it. `spec` is that of the config's model."""
    from ..planner.simulator.profile import profile, settings_to_profile
    from ..process.local import Cluster

    say(f"starting a cluster with `workers: {config.workers}`, to profile it")
    with (
        tempfile.TemporaryDirectory() as state_dir,
        Cluster.start(**settings_to_profile(config), state_dir=state_dir) as cluster,
    ):
        return profile(config, spec, cluster.url, cluster.client.set_ratio)


def _try_all(trials: "list[Trial]") -> "list[TrialResult]":
    """Evaluate each, in parallel processes."""
    from tqdm import tqdm

    from ..planner.simulator.tuning import evaluate

    num_processes = min(len(trials), os.cpu_count() or 1, _MAX_PROCESSES)
    ignore_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_IGN)  # this process takes it, and ends the pool
    with multiprocessing.get_context("spawn").Pool(num_processes, ignore_ctrl_c) as pool:
        return list(tqdm(pool.imap(evaluate, trials), desc="simulating", total=len(trials), unit="setting"))


def _as_json(result: "TrialResult") -> dict[str, object]:
    return {
        "workers": result.workers,
        "ratio": result.ratio,
        "chunk_tokens": result.chunk_tokens,
        "block_size": result.block_size,
        "goodput": float(f"{result.goodput:.4g}"),
        "found_limit": result.found_limit,
        "run": asdict(result.run),
    }


def _write_config(best: "TrialResult", output: Path, original: Path, cost_source: str) -> None:
    import yaml

    comment = f"# From `kvbaton tune`: a goodput of {best.goodput:.3g} requests/s, with step costs {cost_source}.\n"
    text = comment + yaml.safe_dump(best.config.model_dump(mode="json", exclude_unset=True), sort_keys=False)
    try:
        # The new file has the original's API keys, so others may read it only if they could read that.
        output.touch(mode=original.stat().st_mode & 0o666 | 0o600)
        output.write_text(text)
    except OSError as error:
        raise RequestError(f"cannot write {output}: {error.strerror}") from None
    say(f"wrote {output}")
