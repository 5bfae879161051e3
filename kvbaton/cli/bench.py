"""`kvbaton bench`, which measures a running server. Results go to standard output, and progress to standard error."""

import argparse
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from ..engine.errors import RequestError
from ..textfile import decode
from .options import Commands, add_url, count, positive, say

if TYPE_CHECKING:  # the planner loads numpy and pydantic, which the other commands should not wait for
    from ..engine.config import Slo
    from ..planner.bench.timings import Summary
    from ..planner.workloads.workload import Workload

_FORMAT_VERSION = 1
_AUTO = "auto"
_DEFAULT_MAX_TOKENS = 256
_OWN_RATE = [None]  # one run, with the workload's own arrival times


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("bench", help="measure any OpenAI-compatible server under a workload")
    add = parser.add_argument
    add_workload(parser, files="a trace or of prompts", default_requests="the workload's own number")
    add_url(parser, "the server")
    add("--model", help="default: the first that the server lists")
    add("--chat", action="store_true", help="send each prompt as a user's message, to /v1/chat/completions")
    add("--max-tokens", type=count, help=f"for a file's prompts that give none (default: {_DEFAULT_MAX_TOKENS})")
    add(
        "--rate",
        type=rates,
        default=_OWN_RATE,
        help="requests/s: one, a list such as 1,2,4, or auto to find the goodput",
    )
    add("--ttft-ms", type=positive, default=3000, help="the limit on the first token (default: %(default)s)")
    add("--gap-ms", type=positive, default=100, help="the limit on every later gap (default: %(default)s)")
    add("--json", action="store_true", help="print JSON rather than a table")
    add("--plot", type=Path, metavar="FILE", help="also draw the runs, as .png, .svg or .pdf")
    parser.set_defaults(run=_run)


def add_workload(parser: argparse.ArgumentParser, files: str, default_requests: str) -> None:
    """Add the arguments that `open_workload` takes. The strings are for the help text."""
    add = parser.add_argument
    add("workload", help=f"solo, batch, prefix, long, mixed, token counts as IN:OUT, or the file of {files}")
    add("--requests", type=int, help=f"how many in each run (default: {default_requests})")
    add("--scale", type=positive, default=1.0, help="multiply the lengths of prompts and answers by this")


def rates(text: str) -> list[float] | str:
    return _AUTO if text == _AUTO else [positive(part) for part in text.split(",")]


def open_workload(name: str, num_requests: int | None, scale: float, max_tokens: int | None = None) -> "Workload":
    """The synthetic workload of that name, or else the trace or the prompts in that file."""
    from ..planner.workloads.workload import SYNTHETIC, synthetic

    if num_requests is not None and num_requests < 1:
        raise RequestError("--requests should be at least 1")
    try:
        workload = synthetic(name, num_requests) or _read_file(name, max_tokens).first(num_requests)
    except OSError as error:
        known = ", ".join(SYNTHETIC)
        raise RequestError(f"{name!r} is none of {known} or IN:OUT, nor a trace file ({error.strerror})") from None
    except RequestError as error:
        raise RequestError(f"{name}: {error}") from None
    if workload.is_real:
        if scale != 1:
            raise RequestError(f"{name} has real prompts, which --scale cannot change")
        return workload
    if max_tokens is not None:
        raise RequestError(f"{name} gives the length of each answer: --max-tokens is for a file of prompts")
    return workload.scaled(scale)


def _read_file(name: str, max_tokens: int | None) -> "Workload":
    from ..planner.workloads.traces import is_trace, read_trace
    from .prompt_file import is_prompt_file, read_prompts

    with Path(name).open("rb") as file:
        text = decode(file).read()
    if not text.strip():
        raise RequestError("the file is empty")
    if is_trace(text):
        return read_trace(text)
    if is_prompt_file(name, text):
        return read_prompts(name, text, max_tokens or _DEFAULT_MAX_TOKENS)
    raise RequestError(
        "a trace is Mooncake's JSONL, or CSV with columns TIMESTAMP, ContextTokens, GeneratedTokens. "
        "Prompts are a job's JSONL, with no title, or a .txt file with one on each line"
    )


def _run(options: argparse.Namespace) -> int:
    from ..engine.config import Slo
    from ..planner import plots
    from ..planner.bench.load import Target
    from ..planner.bench.timings import search, summarize

    workload = open_workload(options.workload, options.requests, options.scale, options.max_tokens)
    if options.rate != _OWN_RATE and len(workload.arrivals) < 2:
        raise RequestError("a rate needs at least 2 requests")
    if options.plot:
        plots.check_plot(options.plot)
    slo = Slo(ttft_ms=options.ttft_ms, gap_ms=options.gap_ms)
    key = os.environ.get("KVBATON_API_KEY", "")
    target = Target.find(options.url, key, options.model, options.chat, for_real_prompts=workload.is_real)
    notes = workload.notes + target.notes
    for note in notes:
        say(note)
    runs: list[Summary] = []

    def measure(rate: float | None) -> "Summary":
        paced = workload.at_rate(rate) if rate else workload
        pace = f" at {paced.rate:.3g} a second, over {paced.arrivals[-1].at_s:.0f} s" if paced.rate else ""
        say(f"sending {len(paced.arrivals)} requests{pace}")
        run = summarize(paced, target.run(paced), slo)
        runs.append(run)
        for line in (f"{run.good_share:.0%} good", *_broken_limits(run, slo), *run.notes):
            say(f"  {line}")
        return run

    try:
        if options.rate == _AUTO:
            search(measure, start=workload.rate or 1)
        else:
            for rate in options.rate:
                measure(rate)
    finally:  # an interrupted sweep still shows the runs that it finished
        if runs:
            _show(options, target.model, slo, notes, runs)
    nothing_succeeded = all(run.failed == run.requests for run in runs)
    return 1 if nothing_succeeded else 0


def _broken_limits(run: "Summary", slo: "Slo") -> list[str]:
    counts = {
        f"had their first token after more than {slo.ttft_ms:g} ms (--ttft-ms)": run.over_ttft_limit,
        f"had a gap of more than {slo.gap_ms:g} ms (--gap-ms)": run.over_gap_limit,
    }
    return [f"{num_requests} {what}" for what, num_requests in counts.items() if num_requests]


def _show(options: argparse.Namespace, model: str, slo: "Slo", notes: tuple[str, ...], runs: "list[Summary]") -> None:
    from ..planner import plots, report
    from ..planner.bench.timings import goodput

    runs = sorted(runs, key=lambda run: run.rate or 0)
    if options.json:
        document = {
            "version": _FORMAT_VERSION,
            "url": options.url,
            "model": model,
            "workload": options.workload,
            "scale": options.scale,
            "slo": slo.model_dump(),
            "notes": notes,
            "goodput": asdict(goodput(runs)),
            "runs": [asdict(run) for run in runs],
        }
        print(json.dumps(document, indent=2))
    else:
        print(report.table(runs))
        if runs[0].rate:
            print(f"\ngoodput: {goodput(runs)}")
    if options.plot:
        plots.plot_runs({model: runs}, slo, options.plot)
