"""The Python client. It speaks HTTP and imports nothing heavy, so it works on a machine that runs no model."""

from .asynchronous import AsyncClient
from .blocking import Client
from .jobs import AsyncJob, Job, JobProgress, JobResult
from .results import Piece, Result, Usage

__all__ = ["AsyncClient", "AsyncJob", "Client", "Job", "JobProgress", "JobResult", "Piece", "Result", "Usage"]
