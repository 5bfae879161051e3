"""Opening the ports that a cluster listens on."""

import socket

from ...engine.errors import StartError

LOOPBACK = "127.0.0.1"
BACKLOG = 4096  # connections that may wait to be accepted


def listen(host: str, port: int, purpose: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise StartError(f"cannot listen on {host}:{port} ({purpose}): {error.strerror}") from None


def port_of(listener: socket.socket) -> int:
    return int(listener.getsockname()[1])
