"""`kvbaton apply`: brings a running cluster in line with a config file."""

import argparse

from ..config_file import read_config
from .options import Commands, add_url, connect


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("apply", help="change a running cluster's ratio, workers or slo to a config's")
    parser.add_argument("config", help="a YAML file")
    add_url(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    config = read_config(options.config)
    # The file means what it would at a start: a live key that it leaves out goes back to its default.
    changes = config.model_dump(exclude_unset=True) | {"ratio": config.ratio, "slo": config.slo.model_dump()}
    with connect(options.url) as client:
        status = client.apply(changes | {"workers": changes.get("workers") or config.written_workers})
    roles = ", ".join(f"{w['id']} {'leaving' if w['leaving'] else w['role']}" for w in status["workers"])
    num_starting = status["wanted_workers"] - len(status["workers"])
    print(f"ratio {status['ratio']}; workers: {roles}" + (f"; {num_starting} starting" if num_starting > 0 else ""))
