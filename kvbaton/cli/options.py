"""The options that several commands share."""

import argparse
import os
from typing import TYPE_CHECKING, TypeAlias

from ..client import Client

if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[argparse.ArgumentParser]
else:
    Commands = argparse._SubParsersAction

DEFAULT_URL = "http://127.0.0.1:8000"


def add_url(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default=DEFAULT_URL, help="the cluster (default: %(default)s)")


def connect(url: str) -> Client:
    """Keys come from the environment, which keeps them out of process lists and shell history."""
    return Client(url, api_key=os.environ.get("KVBATON_ADMIN_KEY") or None)
