"""What the head and each front end do first, as Ray starts them with none of the user's settings."""

import contextlib
import os
import resource
from collections.abc import Mapping
from pathlib import Path

from .console import log_to_console

_MAX_OPEN_FILES = 65536


def settle_in(environment: Mapping[str, str], directory: Path) -> None:
    os.environ.update(environment)
    os.chdir(directory)
    log_to_console()
    _raise_open_files_limit()


def _raise_open_files_limit() -> None:
    """Each stream and each worker is an open file, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
