"""`kvbaton serve`, which starts a cluster in the foreground or detached, and `kvbaton stop` for a detached one."""

import argparse
import signal

from ..config_file import is_config_file, read_config
from ..engine.config import Config, key_types
from ..engine.errors import ConfigError, KvbatonError
from ..process import detached
from ..process.launch import Daemon
from .config_flags import add_config_flags, add_vllm_hints, read_config_flags
from .options import Commands, say


def add_commands(commands: Commands) -> None:
    usage = "kvbaton serve MODEL_OR_CONFIG [--KEY VALUE ...] [--config FILE] [--address ADDRESS] [--detach]"
    serve = commands.add_parser("serve", help="start a cluster and serve HTTP", usage=usage)
    serve.add_argument("target", nargs="?", metavar="MODEL_OR_CONFIG", help="a hub id, a model's folder or a YAML file")
    serve.add_argument("--config", metavar="FILE", help="a YAML file, whose settings the model and flags override")
    serve.add_argument("--address", help="run on this existing Ray (`auto` finds it), rather than an embedded one")
    serve.add_argument("--detach", action="store_true", help="return once it is healthy, and leave it running")
    add_config_flags(serve, _flag_keys())
    add_vllm_hints(serve)
    serve.set_defaults(run=_serve)
    stop = commands.add_parser("stop", help="drain and end a cluster that `serve --detach` started on this machine")
    stop.add_argument("--port", type=int, help="which one, if there are several")
    stop.set_defaults(run=_stop)


def _flag_keys() -> list[str]:
    """Every key that takes a value, so not the headings of sections. `workers` is both."""
    keys = key_types()
    headings = {key.rpartition(".")[0] for key in keys}
    return [key for key in keys if key not in headings or key.endswith("workers")]


def _read_config(options: argparse.Namespace) -> Config:
    settings = read_config_flags(options)
    path = options.config
    if options.target is None:
        if path is None and "model" not in settings:
            raise ConfigError("name a model or a config, as in `kvbaton serve Qwen/Qwen3-8B`")
    elif is_config_file(options.target):
        if path is not None:
            raise ConfigError(f"give one config, not both {options.target} and {path}")
        path = options.target
    elif "model" in settings:
        raise ConfigError(f"give one model, not both {options.target} and {settings['model']}")
    else:
        settings["model"] = options.target
    return read_config(path, settings)


def _serve(options: argparse.Namespace) -> None:
    config = _read_config(options)
    if options.detach:
        record = detached.start(config, options.address)
        print(f"serving {config.model} at {record.url}; its log is {record.log}")
        return
    daemon = Daemon(config, options.address, verbose=True)
    signal.signal(signal.SIGTERM, lambda *_: daemon.drain())
    try:
        url = daemon.wait_until_serving()
        print(f"serving {config.model} at {url}", flush=True)
        status = daemon.wait()
        if status:
            raise KvbatonError(f"the cluster's process ended with status {status}")
    finally:
        daemon.stop()


def _stop(options: argparse.Namespace) -> None:
    record = detached.stop(options.port)
    if record:
        print(f"stopped the cluster at {record.url}")
    elif options.port:
        say(f"no detached cluster is running on port {options.port}")
    else:
        say("no detached cluster is running")
