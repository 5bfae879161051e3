"""Batch jobs: stored on disk, run in the background of one front end's event loop, and reached over HTTP."""

from .app import add_jobs, forward_jobs

__all__ = ["add_jobs", "forward_jobs"]
