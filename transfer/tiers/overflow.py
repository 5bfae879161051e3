"""Takes a rank's overflow out of a tier. Its file has no name, so it goes with the worker and nobody can alter it."""

import os
import tempfile
from io import FileIO

from ...engine.backends.overflow import Overflow
from ...engine.config import Kv
from ...engine.errors import StartError
from ...engine.step import OverflowPlan
from ..io.descriptors import unnamed_file
from .folders import as_start_errors, rank_folder


def open_overflow(kv: Kv, plan: OverflowPlan, block_bytes: int, number: int, rank: int) -> Overflow:
    """`number` is the worker's, from `claim_number`. Raises StartError."""
    if plan.tier == "host":
        file = unnamed_file("kvbaton-overflow")
    else:
        assert kv.disk_path is not None
        with (
            as_start_errors(kv.disk_path),
            tempfile.TemporaryFile(dir=rank_folder(kv.disk_path, number, rank).path) as made,
        ):
            file = FileIO(os.dup(made.fileno()), "r+")
    file.truncate(plan.num_blocks * block_bytes)
    return Overflow(plan, file, block_bytes)


def reserve_disk(overflow: Overflow) -> None:
    """So that no write can find the disk full. Call it once the tier's cache has made room. Raises StartError."""
    if not (overflow.is_on_disk and hasattr(os, "posix_fallocate")):
        return
    try:
        os.posix_fallocate(overflow.file.fileno(), 0, overflow.blocks.nbytes)
    except OSError as error:
        needed = f"max_model_len needs {overflow.blocks.nbytes:,} bytes under kv.disk_path"
        raise StartError(f"{needed}, which could not be had: {error.strerror}") from error
