"""`kvbaton apply`: brings a running cluster in line with a config file."""

import argparse

from ..config_file import read_config
from ..engine.config import POOL_NAMES
from .options import Commands, add_url, connect
from .watch import shown_role


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("apply", help="change a running cluster's ratio, workers, slo or adapters")
    parser.add_argument("config", help="a YAML file")
    add_url(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    config = read_config(options.config)
    changes = config.model_dump(exclude_unset=True)
    # The file means what it would at a start: a live key that it leaves out goes back to its default.
    changes["ratio"] = config.ratio
    changes["slo"] = config.slo.model_dump()
    changes["adapters"] = config.adapters
    if config.has_pools:
        for name in POOL_NAMES:
            changes[name] = {"workers": 1} | config.pool(name).model_dump(exclude_unset=True, exclude_none=True)
    else:
        changes["workers"] = changes.get("workers") or config.written_workers
    with connect(options.url) as client:
        status = client.apply(changes)

    roles = ", ".join(f"{worker['id']} {shown_role(worker)}" for worker in status["workers"])
    summary = f"ratio {status['ratio']}; workers: {roles}"
    num_starting = status["wanted_workers"] - len(status["workers"])
    if num_starting > 0:
        summary += f"; {num_starting} starting"
    if config.adapters:
        summary += f"; adapters: {', '.join(config.adapters)}"
    print(summary)
