"""Tidies the heap of a process that loads much once and then runs for long."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def gc_frozen() -> Iterator[None]:
    """Exempt the objects made inside, such as torch and transformers, from all searches for cycles.

    While the heap grows, those searches take a quarter of the time. Later, each full one would stall every stream.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def release_free_memory() -> None:
    """glibc keeps what has been freed, which after loading a model is hundreds of megabytes of tensors."""
    with suppress(AttributeError):  # other C libraries have no such call
        ctypes.CDLL(None).malloc_trim(0)
