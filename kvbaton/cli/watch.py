"""`kvbaton status` and `kvbaton logs`. While they keep watch they outlast a cluster that restarts."""

import argparse
import asyncio
import json
import sys
import time
from collections.abc import AsyncIterator, Callable
from typing import Any
from urllib.parse import urlencode

from ..client.connection import Connection
from ..engine.errors import UnavailableError
from ..planner.report import align
from .options import Commands, add_url, admin_key, say

POLL_S = 1.0
_NUM_EVENTS = 5
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def add_commands(commands: Commands) -> None:
    status = commands.add_parser("status", help="show a running cluster's workers, queues and latencies")
    status.add_argument("--watch", action="store_true", help="show it again every second")
    status.add_argument("--json", action="store_true", help="print the body of GET /status, on one line")
    add_url(status)
    status.set_defaults(run=lambda options: asyncio.run(_status(options)))
    logs = commands.add_parser("logs", help="print a running cluster's latest requests and events")
    logs.add_argument("-f", "--follow", action="store_true", help="go on printing new lines")
    add_url(logs)
    logs.set_defaults(run=lambda options: asyncio.run(_logs(options)))


def shown_role(worker: dict[str, Any]) -> str:
    """The role of one of the status's workers, or "leaving" if it is being drained."""
    return "leaving" if worker["leaving"] else str(worker["role"])


async def _status(options: argparse.Namespace) -> None:
    async for status in _poll(options.url, lambda: "/status", repeat=options.watch):
        if options.json:
            print(json.dumps(status), flush=True)
            continue
        text = _describe(status)
        if options.watch:
            text += "\n"
            if sys.stdout.isatty():
                text = _CLEAR_SCREEN + text
        print(text, flush=True)


async def _logs(options: argparse.Namespace) -> None:
    cursor = ""

    def path() -> str:
        return f"/logs?{urlencode({'after': cursor})}"

    async for excerpt in _poll(options.url, path, repeat=options.follow):
        cursor = excerpt["cursor"]
        if excerpt["missed"]:
            say(f"kvbaton: {excerpt['missed']:,} earlier lines are no longer kept")
        for line in excerpt["lines"]:
            when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(line["time"]))
            # A message's later lines are indented, so that none can pose as a log line of its own.
            message = "\n    ".join(map(_printable, line["message"].split("\n")))
            print(when, f"{line['level']:7}", message)
        sys.stdout.flush()


async def _poll(url: str, path: Callable[[], str], *, repeat: bool) -> AsyncIterator[Any]:
    """The response to a GET of `path()`, once or every `POLL_S`.

    A cluster that has never answered is an error, since the address is probably wrong. One that has is awaited.
    """
    connection = Connection(url, admin_key(), retry_s=0)
    try:
        yield await connection.call("GET", path())
        reachable = True
        while repeat:
            await asyncio.sleep(POLL_S)
            try:
                yield await connection.call("GET", path())
                reachable = True
            except UnavailableError:
                if reachable:
                    say(f"kvbaton: {connection.url} is unreachable; still trying")
                reachable = False
    finally:
        await connection.close()


def _describe(status: dict[str, Any]) -> str:
    lines = [_headline(status), "", *_worker_table(status["workers"]).split("\n"), "", *_traffic(status)]
    if status["events"]:
        lines += ["", *map(_event_line, status["events"][-_NUM_EVENTS:])]
    return "\n".join(map(_printable, lines))


def _headline(status: dict[str, Any]) -> str:
    workers = f"{len(status['workers'])} of {status['wanted_workers']} workers"
    limits = status["worker_range"]
    if limits["min"] < limits["max"]:
        workers += f" ({limits['min']} to {limits['max']})"
    return f"{status['model']}: ratio {status['ratio']}, {workers}, {status['queued']} queued; {status['state']}"


def _worker_table(workers: list[dict[str, Any]]) -> str:
    rows = [["worker", "role", "node", "pid", "backend", "running", "waiting", "blocks", "used", "cached"]]
    for worker in workers:
        blocks = worker["blocks"]
        role = shown_role(worker) if worker["health"] == "ok" else f"{shown_role(worker)}, {worker['health']}"
        identity = [worker["id"], role, worker["node"], worker["pid"], worker["backend"]]
        counts = [worker["running"], worker["waiting"], blocks["total"], blocks["used"], blocks["cached"]]
        rows.append([str(cell) for cell in identity + counts])
    return align(rows, left=True)


def _traffic(status: dict[str, Any]) -> list[str]:
    load, totals, waiting = status["load"], status["totals"], status["waiting_streams"]
    lines = [f"load         prompts need {load['prefill']:.1f} workers and streams {load['decode']:.1f}"]
    if status["last_change"]:
        lines.append(f"last change  {status['last_change']}")
    hits = f"{totals['cached_tokens'] / totals['prompt_tokens']:.0%}" if totals["prompt_tokens"] else "none"
    lines += [
        f"first token  {_latency(status['ttft_ms'], status['slo']['ttft_ms'])}",
        f"token gap    {_latency(status['gap_ms'], status['slo']['gap_ms'])}",
        f"goodput      {_goodput(status['goodput'])}",
        f"waiting      {waiting['count']:,} streams, for up to {waiting['longest_s']:g} s",
        f"refused      {_by_reason(status['refused'])}",
        f"failed       {_by_reason(status['failed'])}",
        f"served       {totals['requests']:,} requests, {totals['output_tokens']:,} output tokens",
        f"cache hits   {hits} of {totals['prompt_tokens']:,} prompt tokens",
        f"transfers    {totals['blocks_moved']:,} blocks moved, {totals['failed_transfers']:,} failures, "
        f"{totals['recomputed_handoffs']:,} handoffs recomputed",
        f"recovery     {totals['lost_workers']:,} workers lost, {totals['replays']:,} requests replayed",
    ]
    if replicas := status.get("replicas"):
        lines.append(f"replicas     {replicas['covered_tokens']:,} of {replicas['running_tokens']:,} running tokens")
    return lines


def _goodput(goodput: dict[str, Any]) -> str:
    if goodput["share"] is None:
        return "no request has ended in the last minute"
    return f"{goodput['requests_per_s']:g} requests/s in the last minute, where {goodput['share']:.0%} kept both limits"


def _by_reason(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.items() if count) or "none"


def _event_line(event: dict[str, Any]) -> str:
    line = f"{time.strftime('%H:%M:%S', time.localtime(event['time']))}     {event['message']}"
    if event["count"] > 1:
        line += f" ({event['count']:,} times)"
    if cost := event["cost"]:
        line += f"; {cost['replayed_requests']:,} requests of {cost['replayed_tokens']:,} tokens replayed"
        line += f", {cost['failed_requests']:,} failed"
    return line


def _latency(percentiles: dict[str, float | None], limit_ms: float) -> str:
    figures = ", ".join(f"{name} {ms:,.1f} ms" for name, ms in percentiles.items() if ms is not None)
    return f"{figures or 'none'} in the last minute (limit {limit_ms:,g} ms)"


def _printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
