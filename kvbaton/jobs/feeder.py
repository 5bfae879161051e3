"""Feeds one job's queued items to the cluster as background requests, and commits their results.

An item counts as in flight until its result is committed. So memory stays bounded, and a full disk stops the job.
If an adapter that the job has used is removed or replaced, the walk ends, and the items not yet started stay queued.
"""

import asyncio
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import msgspec

from ..cluster.service import Service
from ..engine.errors import KvbatonError, OverloadedError, UnavailableError
from ..server.api import Api
from ..server.dialects.batch import ItemRequest, JobDefaults, build_batch_request, build_request, item_error
from ..server.dialects.dialect import Parsed
from .identity import missing_adapter
from .job import Item, ItemResult, Job
from .pauses import DiskPauses
from .store import JobStore

log = logging.getLogger("kvbaton")

POLL_S = 1.0  # for what sends no signal: free space, or a cancellation through another cluster
_GATHER_S = 0.02  # between commits, so that each takes many results
_NOT_READY_S = 0.2
_PREPARED_AT_ONCE = 8  # one at a time cannot fill the window, and many would take the threads of interactive requests
_BATCHES_IN_FLIGHT = 2  # for each worker: the one that it is running, and one to refill it from


class InFlightLimit:
    """How many requests jobs may have in flight, divided equally among those that still have items to start."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._num_jobs = 0

    @property
    def per_job(self) -> int:
        total = _BATCHES_IN_FLIGHT * self._service.info.batch_capacity
        return max(1, total // max(1, self._num_jobs))

    @contextmanager
    def sharing(self) -> Iterator[None]:
        """Count one more job for as long as this lasts."""
        self._num_jobs += 1
        try:
            yield
        finally:
            self._num_jobs -= 1


class JobFeeder:
    """One walk along a job's queue, by the cluster that holds the job's claim."""

    def __init__(
        self,
        job: Job,
        defaults: JobDefaults,
        store: JobStore,
        service: Service,
        api: Api,
        limit: InFlightLimit,
        pauses: DiskPauses,
    ) -> None:
        self._job = job
        self._defaults = defaults
        self._defaults_bytes = len(msgspec.json.encode(defaults))
        self._store = store
        self._service = service
        self._api = api
        self._limit = limit
        self._pauses = pauses
        self._adapters = job.adapters
        self._in_flight: dict[int, int] = {}  # each item's number of requests, by position
        self._uncommitted: list[ItemResult] = []
        self._item_tasks: set[asyncio.Task[None]] = set()
        self._commit_due = asyncio.Event()
        self._committed = asyncio.Event()

    def wake(self) -> None:
        """Commit soon, which also shows whether the job is still running."""
        self._commit_due.set()

    async def run(self) -> None:
        """Return once every queued item has a stored result, or the job has stopped running or lacks an adapter."""
        feeding = asyncio.create_task(self._feed())
        try:
            while True:
                still_running = await self._commit()
                all_committed = feeding.done() and not self._in_flight
                if all_committed or not still_running:
                    break
                await self._wait_to_commit()
            if feeding.done():
                feeding.result()  # raises if the queue could not be read
        finally:
            for task in (feeding, *self._item_tasks):
                task.cancel()
            await asyncio.gather(feeding, *self._item_tasks, return_exceptions=True)

    # Committing results.

    async def _wait_to_commit(self) -> None:
        paused = self._pauses.reason(self._job.id) is not None
        await asyncio.sleep(POLL_S if paused else _GATHER_S)
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_S):
                await self._commit_due.wait()

    async def _commit(self) -> bool:
        """Return whether the job is still running. Results that cannot be stored are kept for the next time."""
        self._commit_due.clear()
        results = self._uncommitted.copy()  # more may come during the commit
        try:
            still_running = await self._store.commit(self._job, results)
        except UnavailableError as error:
            self._pauses.begin(self._job.id, str(error))
            return True
        self._pauses.end(self._job.id)
        del self._uncommitted[: len(results)]
        for result in results:
            del self._in_flight[result.item.position]
        self._committed.set()
        return still_running

    # Starting items.

    async def _feed(self) -> None:
        """Items are prepared a few at a time, and then started in their order."""
        last_rank = b""
        room = 0  # counted again only once it is used up, as that takes a pass over all that is in flight
        try:
            with self._limit.sharing():
                while items := await self._store.queued(self._job.id, last_rank):
                    last_rank = items[-1].rank
                    while items:
                        if room <= 0:
                            room = await self._wait_for_room()
                        group = items[: min(room, _PREPARED_AT_ONCE)]
                        del items[: len(group)]
                        prepared = await asyncio.gather(*map(self._prepare, group), return_exceptions=True)
                        if not await self._keeps_its_adapters(prepared):
                            return
                        room -= self._start(group, prepared)
        finally:
            self.wake()

    async def _wait_for_room(self) -> int:
        """Return how many more requests the job may start, once that is at least one."""
        while True:
            room = self._limit.per_job - sum(self._in_flight.values())
            if room > 0:
                return room
            self._committed.clear()
            await self._committed.wait()

    async def _keeps_its_adapters(self, prepared: Sequence[Parsed | BaseException]) -> bool:
        """Whether each name means what it did for the job's earlier items. A new name is pinned first."""
        generations = [parsed.generation for parsed in prepared if isinstance(parsed, Parsed)]
        used = {(each.model, each.adapter) for each in generations if each.adapter is not None}
        if any(name not in self._adapters for name, _ in used):
            self._adapters = (await self._store.pin_adapters(self._job.id, dict(used))).adapters
        return used <= self._adapters.items() and not self._lacks_an_adapter()

    def _lacks_an_adapter(self) -> bool:
        return missing_adapter(self._adapters, self._service.info.adapters) is not None

    def _start(self, items: Sequence[Item], prepared: Sequence[Parsed | BaseException]) -> int:
        """Return the number of requests that the items count for."""
        for item, parsed in zip(items, prepared, strict=True):
            if isinstance(parsed, BaseException):
                self._in_flight[item.position] = 1
                self._fail(item, parsed)
            else:
                self._in_flight[item.position] = len(parsed.generation.requests)
                task = asyncio.create_task(self._generate(item, parsed))
                self._item_tasks.add(task)
                task.add_done_callback(self._item_tasks.discard)
        return sum(self._in_flight[item.position] for item in items)

    async def _prepare(self, item: Item) -> Parsed:
        def write_request() -> tuple[str, bytes]:
            request = self._request(item)
            return request.path, json.dumps(request.body).encode()

        path, body = await self._api.off_loop(len(item.raw) + self._defaults_bytes, write_request)
        while not self._service.info.ready:  # the limit on length comes from the workers
            await asyncio.sleep(_NOT_READY_S)
        return await self._api.prepare(path, body)

    def _request(self, item: Item) -> ItemRequest:
        limits = self._service.info.config.limits
        if self._defaults.endpoint is not None:
            return build_batch_request(item.raw, self._defaults.endpoint, item.earlier_line_with_id, limits)
        return build_request(item.raw, self._defaults, self._job.seed + item.position, limits)

    async def _generate(self, item: Item, parsed: Parsed) -> None:
        """Try again for as long as the fault is the cluster's, and not the item's."""
        while True:
            try:
                response = await self._api.run(parsed, background=True)
            except (UnavailableError, OverloadedError):
                if self._lacks_an_adapter():
                    del self._in_flight[item.position]
                    self.wake()
                    return
            except Exception as error:
                if self._service.info.ready:
                    self._fail(item, error)
                    return
            else:
                self._finish(ItemResult(item, response, failed=False))
                return
            await asyncio.sleep(_NOT_READY_S)

    def _fail(self, item: Item, error: BaseException) -> None:
        if not isinstance(error, KvbatonError):
            log.error("item %d of %s failed", item.position, self._job.id, exc_info=error)
            error = KvbatonError(f"an internal error ({type(error).__name__}): see the cluster's log")
        self._finish(ItemResult(item, item_error(error, self._defaults.endpoint), failed=True))

    def _finish(self, result: ItemResult) -> None:
        self._uncommitted.append(result)
        self.wake()
