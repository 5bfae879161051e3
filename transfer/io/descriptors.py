"""Files with no name, and how one process passes them to another on its host.

The kernel frees such a file with the last process that holds it, however that ends. A peer gets the descriptors like
this, and only by knowing the owner's secret:

    peer --TCP--> owner   the secret, then the address of a Unix socket that exists for this exchange alone
    peer <-Unix-- owner   the descriptors, with the secret to show whose they are
    peer <--TCP-- owner   done
"""

import contextlib
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from io import FileIO
from pathlib import Path

from .connection import Address, Connection, dial
from .listener import Listener
from .waiting import Deadline

_ON_LINUX = hasattr(os, "memfd_create") and sys.platform == "linux"  # it also has socket addresses that are not files
_MAX_FILES = 253  # that Linux passes in one message


def unnamed_file(label: str) -> FileIO:
    """An empty file, in memory if the system allows. `label` only shows in lists of a process's files."""
    if _ON_LINUX:
        return FileIO(os.memfd_create(label), "r+")
    with tempfile.TemporaryFile() as file:
        return FileIO(os.dup(file.fileno()), "r+")


def offer_files(listener: Listener, secret: bytes, files: Sequence[FileIO]) -> None:
    """Give the files to everyone who calls `fetch_files` with the secret."""

    def hand_over(connection: Connection, deadline: Deadline) -> None:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as outbox:
            outbox.settimeout(deadline.remaining_s)
            outbox.connect(connection.receive(bytes, deadline))
            socket.send_fds(outbox, [secret], [file.fileno() for file in files])
        connection.send(b"done", deadline)

    listener.serve(secret, hand_over)


def fetch_files(owner: Address, deadline: Deadline) -> list[FileIO]:
    """The files that are on offer, which are the caller's to close. Raises LinkError or OSError."""
    with dial(owner, deadline) as connection, _inbox() as (inbox, inbox_address):
        connection.send(inbox_address, deadline)
        connection.receive(bytes, deadline)
        while True:  # the owner's datagram has arrived by now, and any other is not to be trusted
            proof, descriptors, _, _ = socket.recv_fds(inbox, len(owner.secret), _MAX_FILES)
            if secrets.compare_digest(proof, owner.secret):
                return [FileIO(descriptor, "r+") for descriptor in descriptors]
            for descriptor in descriptors:
                os.close(descriptor)


@contextlib.contextmanager
def _inbox() -> Iterator[tuple[socket.socket, bytes]]:
    """A Unix socket to receive descriptors on, and its address."""
    name = f"kvbaton-{secrets.token_hex(8)}"
    path = None if _ON_LINUX else Path(tempfile.gettempdir(), name)
    address = os.fsencode(path or f"\0{name}")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as inbox:
        inbox.bind(address)
        inbox.setblocking(False)
        try:
            yield inbox, address
        finally:
            if path:
                path.unlink()
