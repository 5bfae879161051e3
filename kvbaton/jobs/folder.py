"""A private folder under `state_dir`: the threads that work in it, and how a file appears there whole or not at all."""

import asyncio
import errno
import fcntl
import os
import secrets
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from ..engine.errors import DiskFullError, UnavailableError

T = TypeVar("T")

_PARTIAL = "partial-"
_WRITTEN_AT_ONCE = 2


class Folder:
    """Any trouble with the disk is an UnavailableError."""

    def __init__(self, path: Path) -> None:
        self.path = path  # made along with its first file
        self._thread = ThreadPoolExecutor(1, f"kvbaton-{path.name}")
        self._writers = ThreadPoolExecutor(_WRITTEN_AT_ONCE, f"kvbaton-{path.name}-writer")

    async def run(self, work: Callable[[], T]) -> T:
        """Run short work on the folder's own thread."""
        return await self._off_loop(self._thread, work)

    async def make(self) -> None:
        await self.run(lambda: self.path.mkdir(mode=0o700, parents=True, exist_ok=True))

    async def publish(self, name: str, write: Callable[[Path], None]) -> None:
        """Have `write` fill a file under another name, which it leaves once it is whole and on disk.

        That may take long, so it holds up nothing that `run` is given.
        """

        def write_and_rename() -> None:
            partial = self.path / f"{_PARTIAL}{secrets.token_hex(8)}"
            with self._locked(fcntl.LOCK_SH) as folder_fd:
                try:
                    write(partial)
                    with partial.open("rb") as file:
                        os.fsync(file)
                    partial.rename(self.path / name)
                finally:
                    partial.unlink(missing_ok=True)
                os.fsync(folder_fd)

        await self.make()
        await self._off_loop(self._writers, write_and_rename)

    async def sweep(self) -> None:
        """Remove what a cluster was publishing when it was killed, unless a living one is publishing now."""

        def remove_partial_files() -> None:
            with suppress(OSError), self._locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
                for partial in self.path.glob(f"{_PARTIAL}*"):
                    partial.unlink()

        await self.run(remove_partial_files)

    @contextmanager
    def _locked(self, mode: int) -> Iterator[int]:
        folder_fd = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(folder_fd, mode)
            yield folder_fd
        finally:
            os.close(folder_fd)

    async def _off_loop(self, threads: Executor, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, work)
        except (sqlite3.OperationalError, OSError) as error:
            if _is_disk_full(error):
                raise DiskFullError(f"the disk that holds {self.path} is full: free some space") from None
            raise UnavailableError(f"{self.path.name} cannot be kept in {self.path} (state_dir): {error}") from None


def _is_disk_full(error: sqlite3.OperationalError | OSError) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
