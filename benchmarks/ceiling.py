"""What one core carries, for `routing.py ceiling`: as a front end, and as the router.

The front end and the head are real, and each has a process to itself. A third has the users, and real workers whose
steps only sleep. Only CPU time is counted, so the result does not depend on any process being saturated.
"""

import argparse
import asyncio
import gc
import json
import multiprocessing
import os
import random
import re
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from itertools import count
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import NamedTuple

import psutil
import uvloop

from kvbaton.cluster.head.client import HeadClient
from kvbaton.cluster.head.records import MemoryRecords
from kvbaton.cluster.head.server import HeadServer
from kvbaton.cluster.messages import Admitted, Decoded, Prefill, Report, WorkerStats, decode_commands
from kvbaton.cluster.router.driver import RouterDriver
from kvbaton.cluster.worker.worker import Worker
from kvbaton.engine.config import Config
from kvbaton.engine.request import Request
from kvbaton.engine.scheduling.cost import StepCost
from kvbaton.engine.step import RowResult, RunnerInfo
from kvbaton.transfer.fetch.link import Endpoint
from kvbaton.transfer.fetch.messages import StartTransfer
from kvbaton.transfer.io.connection import Address
from kvbaton.transfer.io.framing import Frames, frame

SPAWN = multiprocessing.get_context("spawn")
HOST, SECRET = "127.0.0.1", b"benchmark"
NUM_WORKERS, STEP_S = 8, 0.05
PROMPT_TOKENS, ANSWER_TOKENS, MAX_POSITIONS = 1000, 200, 8192
# The router's runs. An H100 is estimated to make 12,500 tokens a second at this batch, so 24 make 300,000.
NUM_CARDS, BATCH, CARD_STEP_S = 24, 256, 0.02
ENDLESS = MAX_POSITIONS - PROMPT_TOKENS  # the `max_tokens` of a stream that outlasts the run
REQUESTS_PER_S, WINDOW_S = 500, 5


# The workers and the users.


class FixedCost:
    cost = StepCost(1000 * STEP_S, 1e-3, 1e-3, 1e-6, 1e-9)

    def observe(self, plan, elapsed_ms):
        pass


def report_of(event) -> Report:
    return Report([event], WorkerStats(), [], [], [], [])


async def work(worker_id: int, port: int, step_s: float, endless_flow: Event) -> None:
    """A real worker whose steps only sleep, and whose transfers take no time.

    Endless streams bypass it, as one process could not schedule as many tokens as a router carries.
    """
    endless_ids = []
    worker = Worker(worker_id, RunnerInfo("none", b"", 20_000, 32, max_batch=256, chunk_tokens=8192), b"", FixedCost())
    reader, writer = await asyncio.open_connection(HOST, port)
    writer.write(frame(SECRET) + frame(worker.hello(0, Endpoint(str(worker_id), "", None, b"", ("", 0)))))

    async def listen():
        frames = Frames()
        while data := await reader.read(1 << 16):
            for body in frames.feed(data):
                for command in decode_commands(body):
                    if isinstance(command, Prefill) and command.request.max_tokens == ENDLESS:
                        endless_ids.append(command.sequence_id)
                        writer.write(frame(report_of(Admitted(command.sequence_id, 0))))
                        continue
                    worker.handle(command)
                    if isinstance(command, StartTransfer):
                        worker.transfer_ended(command.transfer.number, None)

    listening, tokens = asyncio.create_task(listen()), count()
    while not listening.done():
        plan = worker.plan()
        await asyncio.sleep(step_s)
        if plan:
            results = [RowResult(1000 + next(tokens) % 20_000) if row.sample else RowResult() for row in plan.rows]
            worker.absorb(results, 1000 * STEP_S)
        if report := worker.report():
            writer.write(frame(report))
        if endless_ids and endless_flow.is_set():
            first = 1000 + next(tokens) % 20_000
            writer.write(frame(report_of(Decoded(endless_ids, list(range(first, first + len(endless_ids)))))))


async def ask(port: int, fields: dict, number: int) -> None:
    await asyncio.sleep(1 + number / 100)
    for turn in count():
        body = json.dumps(fields | {"prompt": f"{number}, {turn}:" + " word" * PROMPT_TOKENS}).encode()
        reader, writer = await asyncio.open_connection(HOST, port)
        head = "POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\nConnection: close"
        writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        assert (answer := await reader.read()).startswith(b"HTTP/1.1 200"), answer
        writer.close()


def drive(
    router_port: int, num_workers: int, step_s: float, endless_flow: Event, http_port: int, fields: dict, num_users: int
) -> None:
    async def both():
        workers = (work(worker_id, router_port, step_s, endless_flow) for worker_id in range(num_workers))
        await asyncio.gather(*workers, *(ask(http_port, fields, number) for number in range(num_users)))

    uvloop.run(both())


# The head.


def route(config: Config, for_workers: socket.socket, for_front_ends: socket.socket) -> None:
    async def both():
        driver = RouterDriver(config, MAX_POSITIONS, epoch=0)
        gc.freeze()
        server = HeadServer(driver, MemoryRecords())
        await asyncio.gather(driver.run(for_workers, SECRET), server.run(for_front_ends, SECRET))

    uvloop.run(both())


class Spent(NamedTuple):
    num_tokens: int
    num_requests: int
    num_blocks_moved: int
    front_end_s: float
    head_s: float


class Bench:
    """A head and its workers in other processes, and in this one a front end's connection to it."""

    def __init__(self, client: HeadClient, step_s: float) -> None:
        self.client = client
        self._config = client.info.config
        self._step_s = step_s
        self.endless_flow = SPAWN.Event()  # endless streams get tokens only while it is set
        self._processes: list[multiprocessing.Process] = []

    @asynccontextmanager
    async def running(self, http_port: int = 0, fields: dict | None = None, num_users: int = 0):
        for_workers, for_front_ends = (socket.create_server((HOST, 0)) for _ in range(2))
        connecting = asyncio.create_task(self.client.run(Address(*for_front_ends.getsockname(), SECRET)))
        try:
            self._spawn(route, self._config, for_workers, for_front_ends)
            await self.client.connected.wait()
            router_port = for_workers.getsockname()[1]
            self._spawn(
                drive, router_port, self._config.workers, self._step_s, self.endless_flow, http_port, fields, num_users
            )
            await self.until(lambda status: self.client.info.ready)
            yield self
        finally:
            connecting.cancel()
            for process in self._processes:
                process.kill()

    @contextmanager
    def head_on_its_own_core(self):
        """Where the system can. The other processes stand for other machines, and would evict its caches."""
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
        if len(cores) < 2:
            yield
            return
        head, others = self._processes
        os.sched_setaffinity(head.pid, {max(cores)})
        for pid in (0, others.pid):
            os.sched_setaffinity(pid, cores - {max(cores)})
        try:
            yield
        finally:
            os.sched_setaffinity(0, cores)

    async def until(self, condition) -> None:
        while not condition(await self.client.status()):
            assert all(process.is_alive() for process in self._processes)
            await asyncio.sleep(0.25)

    async def spent_in(self, window_s: float) -> Spent:
        before = await self._spent()
        await asyncio.sleep(window_s)
        return Spent(*(later - earlier for earlier, later in zip(before, await self._spent(), strict=True)))

    async def _spent(self) -> Spent:
        assert all(process.is_alive() for process in self._processes)
        totals = (await self.client.status())["totals"]
        cpu_s = (sum(psutil.Process(pid).cpu_times()[:2]) for pid in (os.getpid(), self._processes[0].pid))
        return Spent(totals["output_tokens"], totals["requests"], totals["blocks_moved"], *cpu_s)

    def _spawn(self, target, *arguments) -> None:
        self._processes.append(SPAWN.Process(target=target, args=arguments, daemon=True))
        self._processes[-1].start()


# The measurements.


async def measure_front_end(options: argparse.Namespace, stream: bool) -> Spent:
    from kvbaton.engine.model.checkpoint import open_checkpoint
    from kvbaton.server.app import create_app
    from kvbaton.server.http_server import create_server

    checkpoint, tokenizer = open_checkpoint(options.model, None)
    config = Config.parse({"model": options.model, "workers": NUM_WORKERS, "ratio": "colocated"})
    bench = Bench(HeadClient(config, number=0), STEP_S)
    app = create_app(bench.client, bench.client, checkpoint, tokenizer, created=0)
    server = create_server(app, log_level="critical", timeout_graceful_shutdown=1)
    listener = socket.create_server((HOST, 0), backlog=4096)
    serving = asyncio.create_task(server.serve([listener]))
    gc.freeze()
    fields = {"model": options.model, "max_tokens": ANSWER_TOKENS, "ignore_eos": True, "stream": stream}
    async with bench.running(listener.getsockname()[1], fields, options.users):
        await bench.until(lambda status: status["totals"]["requests"] >= options.users)
        spent = await bench.spent_in(ANSWER_TOKENS * STEP_S)  # as long as one answer takes
    server.should_exit = True
    await serving
    return spent


class Sink(HeadClient):
    """Stands for all of a cluster's front ends, and so has no time to read what it gets."""

    def _deliver(self, updates) -> None:
        pass


async def measure_router(num_workers: int) -> None:
    """A token's cost, among endless streams. Then a request's, while those stay open and get no tokens."""
    config = Config.parse({"model": "none", "workers": num_workers, "ratio": "colocated", "local_prefill": "never"})
    bench = Bench(Sink(config, number=0), step_s=CARD_STEP_S * max(1, num_workers / NUM_CARDS))
    stem = tuple(random.choices(range(1000, 30_000), k=PROMPT_TOKENS - 1))
    numbers = count()

    async def begin(max_tokens: int) -> None:
        await bench.client.open([Request((next(numbers), *stem), max_tokens)])

    async def send_short_requests() -> None:
        while True:
            await asyncio.gather(begin(max_tokens=2), asyncio.sleep(1 / REQUESTS_PER_S))

    async with bench.running():
        with bench.head_on_its_own_core():
            bench.endless_flow.set()
            for _ in range(BATCH):
                await asyncio.gather(*(begin(ENDLESS) for _ in range(num_workers)))
            streams = await bench.spent_in(WINDOW_S)
            token_s = streams.head_s / streams.num_tokens
            print(
                f"router, {num_workers} workers at {streams.num_tokens / WINDOW_S:,.0f} tokens/s: a token takes "
                f"{token_s * 1e6:.2f} us, so a core carries {1 / token_s:,.0f} a second"
            )
            bench.endless_flow.clear()
            sending = asyncio.create_task(send_short_requests())
            for ratio in ("colocated", "1:1"):
                await bench.client.apply({"ratio": ratio})
                await asyncio.sleep(1)
                short = await bench.spent_in(WINDOW_S)
                assert not sending.done() and bool(short.num_blocks_moved) == (ratio != "colocated")
                request_s = short.head_s / short.num_requests
                print(
                    f"  {ratio} at {short.num_requests / WINDOW_S:.0f} requests/s: a request takes "
                    f"{request_s * 1e3:.2f} ms, so a core carries {1 / request_s:,.0f} a second; "
                    f"300,000 tokens and 1,000 requests take {300_000 * token_s + 1000 * request_s:.0%} of it",
                    flush=True,
                )
            sending.cancel()


def measure_baseline(checkout: Path, options: argparse.Namespace) -> list[int]:
    """Streamed and not, by the checkout's own copy of this benchmark. Its one process is front end and router."""
    command = [sys.executable, "benchmarks/routing.py", "ceiling", "--model", options.model, f"--users={options.users}"]
    environment = os.environ | {"PYTHONPATH": str(checkout.absolute())}
    output = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True, check=True).stdout
    return [int(rate.replace(",", "")) for rate in re.findall(r"a whole one carries ([\d,]+)", output)]


def ceiling(options: argparse.Namespace) -> None:
    if "front-end" in options.parts:
        baselines = measure_baseline(options.baseline, options) if options.baseline else [None, None]
        for stream, baseline in zip((True, False), baselines, strict=True):
            spent = uvloop.run(measure_front_end(options, stream))
            alone = spent.num_tokens / spent.front_end_s
            with_head = spent.num_tokens / (spent.front_end_s + spent.head_s)
            line = f"front end, {options.users} users, {'streamed' if stream else 'not streamed'}: "
            line += f"{alone:,.0f} tokens for each second of its CPU, and {with_head:,.0f} with the head's"
            if baseline:
                line += f"; {alone / baseline:.2f}x and {with_head / baseline:.2f}x the baseline's {baseline:,}"
            print(line, flush=True)
    if "router" in options.parts:
        uvloop.run(measure_router(options.workers))
