"""Decides which stored jobs this cluster runs.

Each unfinished job of this cluster's model has a task, which runs a `JobFeeder` while it holds the job's claim. The
store is the only truth: a task learns of a cancellation from it, whichever cluster took the call. With no such job,
nothing runs.
"""

import asyncio
import logging
from contextlib import suppress

from ..cluster.service import Service
from ..engine.errors import KvbatonError, NotFoundError, UnavailableError
from ..server.api import Api
from .database import UnreadableError
from .feeder import InFlightLimit, JobFeeder
from .identity import Model, missing_adapter
from .job import Job
from .pauses import DiskPauses
from .store import JobStore

log = logging.getLogger("kvbaton")

POLL_S = 1.0  # for what sends no signal: a disk that works again, the end of another cluster's claim, an adapter
_MAX_JOBS = 64  # running at once; later ones wait their turn


class JobRunner:
    def __init__(self, store: JobStore, model: Model, service: Service, api: Api) -> None:
        self._store = store
        self._model = model
        self._service = service
        self._api = api
        self._limit = InFlightLimit(service)
        self._pauses = DiskPauses()
        self._tasks: dict[str, asyncio.Task[None]] = {}  # by job
        self._feeders: dict[str, JobFeeder] = {}  # of the jobs whose claims this cluster holds
        self._turns = asyncio.Semaphore(_MAX_JOBS)

    async def resume(self) -> None:
        """Take up the jobs that an earlier cluster left, oldest first."""
        jobs = []
        with suppress(UnavailableError):
            for job_id in await self._store.ids():
                with suppress(KvbatonError):  # listing the jobs shows what is wrong with this one
                    jobs.append(await self._store.read(job_id))
        for job in sorted(jobs, key=lambda job: job.created):
            with suppress(UnavailableError):
                pause_reason = await self.ensure_running(job)
                if pause_reason:
                    log.info("%s is paused: %s", job.id, pause_reason)

    async def ensure_running(self, job: Job) -> str | None:
        """See that the job runs, if it should and can. Returns why it is paused, if it is."""
        if job.state != "running":
            self.wake(job.id)
            return None
        if job.identity == await self._model.identity():
            if job.id not in self._tasks:
                self._tasks[job.id] = asyncio.create_task(self._run_to_end(job.id))
            reason = self._missing_adapter(job)
            if reason is None:
                return self._pauses.reason(job.id)
        elif job.model == self._model.name:
            reason = f"the files in {job.model} have changed since it was submitted: serve the old ones to finish it"
        else:
            reason = (
                f"it was submitted for {job.model}, and this cluster has {self._model.name}: serve that to finish it"
            )
        if await self._store.is_claimed(job.id):
            return self._pauses.reason(job.id)  # a cluster that has what it needs is running it, or its last items
        return reason

    def wake(self, job_id: str) -> None:
        """Have the job's feeder, if it has one, look at the store now."""
        if job_id in self._feeders:
            self._feeders[job_id].wake()

    async def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _missing_adapter(self, job: Job) -> str | None:
        return missing_adapter(job.adapters, self._service.info.adapters)

    async def _run_to_end(self, job_id: str) -> None:
        try:
            while True:
                try:
                    job = await self._store.read(job_id)
                    if job.state != "running" or job.identity != await self._model.identity():
                        return
                    had_claim = self._missing_adapter(job) is None and await self._take_turn(job)
                    if had_claim:
                        continue  # a retry may have queued items behind the feeder
                except UnavailableError as error:
                    self._pauses.begin(job_id, str(error))
                await asyncio.sleep(POLL_S)
        except NotFoundError:
            pass  # the job was deleted
        except UnreadableError as error:
            log.warning("%s", error)
        finally:
            del self._tasks[job_id]
            self._pauses.forget(job_id)

    async def _take_turn(self, job: Job) -> bool:
        """Feed the job's queue once through. Returns False at once if another cluster has the claim."""
        async with self._turns:
            claim = await self._store.claim(job.id)
            if claim is None:
                self._pauses.end(job.id)
                return False
            with claim:
                defaults = await self._store.defaults(job.id)
                feeder = JobFeeder(job, defaults, self._store, self._service, self._api, self._limit, self._pauses)
                self._feeders[job.id] = feeder
                try:
                    await feeder.run()
                finally:
                    del self._feeders[job.id]
        return True
