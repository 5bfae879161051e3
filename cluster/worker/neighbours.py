"""How a rank gets the files that it shares with its neighbours: from any that is alive, or else by making them.

Every rank offers them in turn, so they last for as long as any worker on the host does, and no longer.
"""

import contextlib
import secrets
from collections.abc import Sequence
from io import FileIO
from typing import TYPE_CHECKING

from ...transfer.io.connection import Address
from ...transfer.io.descriptors import fetch_files, offer_files, unnamed_file
from ...transfer.io.listener import Listener
from ...transfer.io.waiting import Deadline, LinkError

if TYPE_CHECKING:
    from ...engine.backends.cpu.sharing import Sharing


class SharedFiles:
    def __init__(self, neighbours: Sequence[Address], host: str, timeout_s: float) -> None:
        """Each of `neighbours` has `timeout_s` to answer."""
        files = _fetch_from_any(neighbours, timeout_s)
        if files is None:
            files = [unnamed_file("kvbaton-leases"), unnamed_file("kvbaton-weights")]
        self._leases, self._weights = files
        self._listener = Listener(host, hold_s=timeout_s)
        self.address = self._listener.address(secrets.token_bytes(32))
        offer_files(self._listener, self.address.secret, files)

    def open(self, num_cores: int) -> "Sharing":
        from ...engine.backends.cpu.sharing import Sharing  # it needs the native kernels

        return Sharing(self._leases, self._weights, num_cores)

    def close(self) -> None:
        """Stop offering the files."""
        self._listener.close()


def _fetch_from_any(neighbours: Sequence[Address], timeout_s: float) -> list[FileIO] | None:
    for neighbour in neighbours:
        with contextlib.suppress(LinkError, OSError):  # it has died or frozen, and will be replaced
            return fetch_files(neighbour, Deadline.after(timeout_s))
    return None
