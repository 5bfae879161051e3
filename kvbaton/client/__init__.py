"""The Python client. It speaks HTTP and imports nothing heavy, so it works on a machine that runs no model."""

from .asynchronous import AsyncClient
from .blocking import Client
from .results import Piece, Result, Usage

__all__ = ["AsyncClient", "Client", "Piece", "Result", "Usage"]
