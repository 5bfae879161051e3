"""Serve a language model on a Ray cluster split into prefill and decode workers.

The names exported here are the public interface. Every submodule is internal, and may change in any release.
"""

from .client import AsyncClient, Client, Piece, Result, Usage
from .engine.errors import (
    AuthenticationError,
    ConfigError,
    ForbiddenError,
    KvbatonError,
    NotFoundError,
    OverloadedError,
    RequestError,
    StartError,
    TooLargeError,
    UnavailableError,
)
from .local import Cluster

__all__ = [
    "AsyncClient",
    "AuthenticationError",
    "Client",
    "Cluster",
    "ConfigError",
    "ForbiddenError",
    "KvbatonError",
    "NotFoundError",
    "OverloadedError",
    "Piece",
    "RequestError",
    "Result",
    "StartError",
    "TooLargeError",
    "UnavailableError",
    "Usage",
]
