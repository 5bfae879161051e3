"""The options that several commands share."""

import argparse
import math
import os
import sys
from typing import TYPE_CHECKING, TypeAlias

from ..client import Client

if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[argparse.ArgumentParser]
else:
    Commands = argparse._SubParsersAction

DEFAULT_URL = "http://127.0.0.1:8000"


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def say(text: str) -> None:
    """Progress goes to standard error, so that results can be piped."""
    print(text, file=sys.stderr, flush=True)


def add_url(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default=DEFAULT_URL, help="the cluster (default: %(default)s)")


def connect(url: str) -> Client:
    """Keys come from the environment, which keeps them out of process lists and shell history."""
    return Client(url, api_key=os.environ.get("KVBATON_ADMIN_KEY") or None)
