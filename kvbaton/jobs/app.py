"""Puts the stores, the runner and the routes of jobs together, on a front end's app."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
from fastapi import FastAPI
from starlette.routing import Route

from ..cluster.service import Service
from ..engine.errors import UnavailableError
from ..engine.model.spec import Checkpoint
from .batch_routes import add_batch_routes
from .batches import BatchStore, OutputFiles
from .file_routes import add_file_routes
from .files import FileStore
from .folder import Folder
from .forwarding import Forwarder
from .identity import Model
from .routes import add_job_routes
from .runner import JobRunner
from .store import JobStore

_ROOTS = ("/jobs", "/v1/batches", "/v1/files")  # every route of jobs is at or below one of these


class _Parts(NamedTuple):
    jobs_folder: Folder
    uploads: FileStore
    runner: JobRunner


def forward_jobs(app: FastAPI, checkpoint: Checkpoint, owner_url: str) -> None:
    """Have the app at `owner_url` answer for jobs. The routes are added here too, but only to be described."""
    forwarder = Forwarder(owner_url)
    for root in _ROOTS:
        app.router.routes += [Route(root, forwarder), Route(root + "/{rest:path}", forwarder)]
    _add_routes(app, checkpoint)


def add_jobs(app: FastAPI, checkpoint: Checkpoint) -> None:
    """Add the routes to an app from `create_app`, and run jobs from its start-up until its shutdown."""
    jobs_folder, uploads, runner = _add_routes(app, checkpoint)

    async def recover() -> None:
        """Take up what an earlier cluster or front end left."""
        await jobs_folder.sweep()
        await runner.resume()
        with suppress(UnavailableError):
            await uploads.sweep()

    earlier_lifespan = app.router.lifespan_context

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[Any]:
        async with earlier_lifespan(app) as state:
            recovering = asyncio.create_task(recover())  # start-up does not wait for the disk
            try:
                yield state
            finally:
                recovering.cancel()
                await runner.close()

    app.router.lifespan_context = lifespan


def _add_routes(app: FastAPI, checkpoint: Checkpoint) -> _Parts:
    service: Service = app.state.service
    state_dir = Path(service.info.config.state_dir or platformdirs.user_data_dir("kvbaton")).expanduser().absolute()
    jobs_folder = Folder(state_dir / "jobs")
    jobs = JobStore(jobs_folder)
    uploads = FileStore(Folder(state_dir / "files"))
    batches = BatchStore(jobs_folder, uploads)
    model = Model(checkpoint, service.info.config.quantization)
    runner = JobRunner(jobs, model, service, app.state.api)

    add_job_routes(app, jobs, model, runner)
    add_batch_routes(app, batches, model, runner)
    add_file_routes(app, uploads, OutputFiles(batches))
    return _Parts(jobs_folder, uploads, runner)
