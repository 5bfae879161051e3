"""The `kvbaton` command. Each module here adds its own subcommands."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from ..engine.errors import KvbatonError
from . import apply, bench, check, generate, jobs, serve, size, tune, watch

_INTERRUPTED = 130  # what a shell gives for Ctrl-C


class _Version(argparse.Action):
    """It looks the version up only when asked, so the other commands also run from a checkout that is not installed."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(version("kvbaton"))
        parser.exit()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A command's `run` returns the status, or None for 0."""
    parser = argparse.ArgumentParser("kvbaton", description="Serve a language model on prefill and decode workers.")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (generate, serve, jobs, apply, watch, size, tune, bench, check):
        module.add_commands(commands)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options) or 0)
    except KvbatonError as error:
        print(f"kvbaton: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # as after `| head`
        return 1
