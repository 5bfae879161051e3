"""`kvbaton check`: tests this machine's kernels and links, and prints a report."""

import argparse
import json
import tempfile
from dataclasses import asdict
from pathlib import Path

from .options import Commands

_FORMAT_VERSION = 1


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("check", help="test this machine's kernels and links, with no download")
    parser.add_argument("--device", type=str.lower, choices=["cpu", "cuda"], help="default: cuda, if there is a GPU")
    parser.add_argument("--json", action="store_true", help="print JSON rather than a report")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    from ..check.machine import all_checks, describe, find_device

    def report(line: str) -> None:
        """At once, so that a crash leaves all that came before it."""
        if not options.json:
            print(line, flush=True)

    device = find_device(options.device)
    machine = describe(device)
    report("".join(f"{name:14}{value}\n" for name, value in machine.items()))
    results = []
    with tempfile.TemporaryDirectory(prefix="kvbaton-check-") as folder:
        for check in all_checks(Path(folder), device):
            result = check.run()
            results.append(result)
            report(f"{'ok' if result.passed else 'FAILED':8}{result.name}: {result.detail}")
    passed = all(result.passed for result in results)
    if options.json:
        body = {"version": _FORMAT_VERSION, "device": device, "passed": passed, "machine": machine}
        print(json.dumps(body | {"checks": [asdict(result) for result in results]}, indent=2))
    return 0 if passed else 1
