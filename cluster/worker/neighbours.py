"""How a rank gets the files that it shares with its neighbours: from any that is alive, or else by making them.

Every rank offers them in turn, so they last for as long as any worker on the host does, and no longer. On a CPU
they are the leases on the cores, and the weights. On a GPU they are the slabs of weights, which only loading can make.
"""

import contextlib
import secrets
from collections.abc import Sequence
from io import FileIO
from typing import TYPE_CHECKING

from ...engine.backends.cuda.weight_memory import SharedWeights
from ...transfer.io.connection import Address
from ...transfer.io.descriptors import fetch_files, offer_files, unnamed_file
from ...transfer.io.listener import Listener
from ...transfer.io.waiting import Deadline, LinkError

if TYPE_CHECKING:
    from ...engine.backends.cpu.sharing import Sharing


class SharedFiles:
    def __init__(self, neighbours: Sequence[Address], host: str, timeout_s: float, on_gpu: bool = False) -> None:
        """Each of `neighbours` has `timeout_s` to answer."""
        self._files = _fetch_from_any(neighbours, timeout_s)
        if not self._files and not on_gpu:
            self._files = [unnamed_file("kvbaton-leases"), unnamed_file("kvbaton-weights")]
        self._listener = Listener(host, hold_s=timeout_s)
        self.address = self._listener.address(secrets.token_bytes(32))
        offer_files(self._listener, self.address.secret, self._files)

    def open(self, num_cores: int) -> "Sharing":
        from ...engine.backends.cpu.sharing import Sharing  # it needs the native kernels

        leases, weights = self._files
        return Sharing(leases, weights, num_cores)

    def open_on_gpu(self) -> SharedWeights:
        return SharedWeights(self._files)

    def close(self) -> None:
        """Stop offering the files."""
        self._listener.close()


def _fetch_from_any(neighbours: Sequence[Address], timeout_s: float) -> list[FileIO]:
    for neighbour in neighbours:
        with contextlib.suppress(LinkError, OSError):  # it has died or frozen, and will be replaced
            if files := fetch_files(neighbour, Deadline.after(timeout_s)):
                return files
    return []
