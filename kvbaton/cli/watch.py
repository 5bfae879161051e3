"""`kvbaton status` and `kvbaton logs`. While they keep watch they outlast a cluster that restarts."""

import argparse
import asyncio
import json
import os
import sys
import time
from collections.abc import AsyncIterator, Callable
from typing import Any
from urllib.parse import urlencode

from ..client.connection import Connection
from ..engine.errors import UnavailableError
from .options import Commands, add_url

POLL_S = 1.0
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


async def _status(options: argparse.Namespace) -> None:
    async for status in _poll(options.url, lambda: "/status", repeat=options.watch):
        if options.json:
            print(json.dumps(status), flush=True)
        else:
            redraw = options.watch and sys.stdout.isatty()
            print((_CLEAR_SCREEN if redraw else "") + _describe(status) + "\n" * options.watch, flush=True)


async def _logs(options: argparse.Namespace) -> None:
    query = {"after": ""}
    async for excerpt in _poll(options.url, lambda: f"/logs?{urlencode(query)}", repeat=options.follow):
        query["after"] = excerpt["cursor"]
        if excerpt["missed"]:
            print(f"kvbaton: {excerpt['missed']:,} earlier lines are no longer kept", file=sys.stderr)
        for line in excerpt["lines"]:
            when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(line["time"]))
            print(when, f"{line['level']:7}", "\n    ".join(map(_printable, line["message"].split("\n"))))
        sys.stdout.flush()


async def _poll(url: str, path: Callable[[], str], *, repeat: bool) -> AsyncIterator[Any]:
    """A cluster that has never answered is an error, since the address is probably wrong. One that has is awaited."""
    connection = Connection(url, os.environ.get("KVBATON_ADMIN_KEY") or None, retry_s=0)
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
                    print(f"kvbaton: {connection.url} is unreachable; still trying", file=sys.stderr, flush=True)
                reachable = False
    finally:
        await connection.close()


def _describe(status: dict[str, Any]) -> str:
    workers, totals = status["workers"], status["totals"]
    rows = [["worker", "role", "node", "pid", "backend", "running", "waiting", "blocks", "used", "cached"]]
    for worker in workers:
        counts = [worker["running"], worker["waiting"], *(worker["blocks"][key] for key in ("total", "used", "cached"))]
        role = "leaving" if worker["leaving"] else worker["role"]
        rows.append(list(map(str, (worker["id"], role, worker["node"], worker["pid"], worker["backend"], *counts))))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    hits = f"{totals['cached_tokens'] / totals['prompt_tokens']:.0%}" if totals["prompt_tokens"] else "none"
    load, fewest, most = status["load"], status["worker_range"]["min"], status["worker_range"]["max"]
    span = f" ({fewest} to {most})" if fewest < most else ""
    lines = [
        f"{status['model']}: ratio {status['ratio']}, {len(workers)} of {status['wanted_workers']} workers{span}, "
        f"{status['queued']} queued",
        "",
        *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
        "",
        f"load         prompts need {load['prefill']:.1f} workers and streams {load['decode']:.1f}",
        *([f"last change  {status['last_change']}"] if status["last_change"] else []),
        f"first token  {_latency(status['ttft_ms'], status['slo']['ttft_ms'])}",
        f"token gap    {_latency(status['gap_ms'], status['slo']['gap_ms'])}",
        f"served       {totals['requests']:,} requests, {totals['output_tokens']:,} output tokens",
        f"cache hits   {hits} of {totals['prompt_tokens']:,} prompt tokens",
        f"transfers    {totals['blocks_moved']:,} blocks moved, {totals['failed_transfers']:,} failures, "
        f"{totals['recomputed_handoffs']:,} handoffs recomputed",
        f"recovery     {totals['lost_workers']:,} workers lost, {totals['replays']:,} requests replayed",
    ]
    return "\n".join(map(_printable, lines))


def _latency(percentiles: dict[str, float | None], limit_ms: float) -> str:
    figures = ", ".join(f"{name} {ms:,.1f} ms" for name, ms in percentiles.items() if ms is not None)
    return f"{figures or 'none'} in the last minute (limit {limit_ms:,g} ms)"


def _printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
