"""What one core carries, for `routing.py ceiling`: as a front end, and as the router.

The front end and the head are real, and each has a process to itself. A third has real workers whose steps only sleep,
and the users. Only CPU time is counted, so the result does not depend on any process being saturated.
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
from contextlib import asynccontextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

import psutil
import uvloop

from kvbaton.cluster.head.client import HeadClient
from kvbaton.cluster.head.records import MemoryRecords
from kvbaton.cluster.head.server import HeadServer
from kvbaton.cluster.messages import decode_commands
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

HOST, SECRET = "127.0.0.1", b"benchmark"
NUM_WORKERS, STEP_S = 8, 0.05
PROMPT_TOKENS, ANSWER_TOKENS, MAX_POSITIONS = 1000, 200, 8192
STREAMS_PER_WORKER, REQUESTS_PER_S = 224, 200  # in the router's runs, where a batch holds 256


# The workers and the users.


class FixedCost:
    cost = StepCost(1000 * STEP_S, 1e-3, 1e-3, 1e-6, 1e-9)

    def observe(self, plan, elapsed_ms):
        pass


async def work(worker_id: int, port: int, step_s: float) -> None:
    """A real worker whose steps only sleep, and whose transfers take no time."""
    worker = Worker(worker_id, RunnerInfo("none", b"", 20_000, 32, max_batch=256, chunk_tokens=8192), b"", FixedCost())
    reader, writer = await asyncio.open_connection(HOST, port)
    writer.write(frame(SECRET) + frame(worker.hello(0, Endpoint(str(worker_id), "", None, b"", ("", 0)))))

    async def listen():
        frames = Frames()
        while data := await reader.read(1 << 16):
            for body in frames.feed(data):
                for command in decode_commands(body):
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


async def ask(port: int, fields: dict, number: int) -> None:
    await asyncio.sleep(1 + number / 100)
    for turn in count():
        body = json.dumps(fields | {"prompt": f"{number}, {turn}:" + " word" * PROMPT_TOKENS}).encode()
        reader, writer = await asyncio.open_connection(HOST, port)
        head = "POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\nConnection: close"
        writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        assert (answer := await reader.read()).startswith(b"HTTP/1.1 200"), answer
        writer.close()


def drive(router_port: int, num_workers: int, http_port: int, fields: dict, num_users: int) -> None:
    async def both():
        step_s = STEP_S * max(1, num_workers / NUM_WORKERS)  # one process cannot step more of them any faster
        workers = (work(worker_id, router_port, step_s) for worker_id in range(num_workers))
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

    def __init__(self, config: Config) -> None:
        self.client = HeadClient(config, number=0)
        self._config = config
        self._processes: list[multiprocessing.Process] = []

    @asynccontextmanager
    async def running(self, http_port: int = 0, fields: dict | None = None, num_users: int = 0):
        for_workers, for_front_ends = (socket.create_server((HOST, 0)) for _ in range(2))
        connecting = asyncio.create_task(self.client.run(Address(*for_front_ends.getsockname(), SECRET)))
        try:
            self._spawn(route, self._config, for_workers, for_front_ends)
            await self.client.connected.wait()
            self._spawn(drive, for_workers.getsockname()[1], self._config.workers, http_port, fields, num_users)
            await self.until(lambda status: self.client.info.ready)
            yield self
        finally:
            connecting.cancel()
            for process in self._processes:
                process.kill()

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
        self._processes.append(multiprocessing.get_context("spawn").Process(target=target, args=arguments, daemon=True))
        self._processes[-1].start()


# The measurements.


async def measure_front_end(options: argparse.Namespace, stream: bool) -> Spent:
    import uvicorn

    from kvbaton.engine.model.checkpoint import open_checkpoint
    from kvbaton.server.app import create_app

    checkpoint, tokenizer = open_checkpoint(options.model, None)
    bench = Bench(Config.parse({"model": options.model, "workers": NUM_WORKERS, "ratio": "colocated"}))
    app = create_app(bench.client, bench.client, checkpoint, tokenizer, created=0)
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", access_log=False, timeout_graceful_shutdown=1))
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


async def measure_router(num_workers: int, ratio: str) -> tuple[float, float]:
    """The seconds for a token, among streams that never end; and then for a request, as short ones join those."""
    settings = {"model": "none", "workers": num_workers, "ratio": ratio, "local_prefill": "never"}
    bench = Bench(Config.parse(settings))
    stem = tuple(random.choices(range(1000, 30_000), k=PROMPT_TOKENS - 1))
    numbers = count()
    readers = set()

    async def read(stream) -> None:
        async for updates in stream:
            assert updates[-1].error is None, updates[-1].error

    async def begin(max_tokens: int) -> None:
        [stream] = await bench.client.open([Request((next(numbers), *stem), max_tokens)])
        readers.add(reader := asyncio.create_task(read(stream)))
        reader.add_done_callback(readers.discard)

    async def send_short_requests() -> None:
        while True:
            await asyncio.gather(begin(max_tokens=2), asyncio.sleep(1 / REQUESTS_PER_S))

    async with bench.running():
        num_decoding = num_workers if ratio == "colocated" else num_workers // 2
        for _ in range(STREAMS_PER_WORKER):
            await asyncio.gather(
                *(begin(max_tokens=1500) for _ in range(num_decoding)), asyncio.sleep(num_decoding / 500)
            )
        await bench.until(lambda status: not any(worker["waiting"] for worker in status["workers"]))
        await asyncio.sleep(1)
        streams = await bench.spent_in(6)
        sending = asyncio.create_task(send_short_requests())
        await asyncio.sleep(2)
        both = await bench.spent_in(6)
        assert not sending.done() and not streams.num_requests and bool(both.num_blocks_moved) == (ratio != "colocated")
        sending.cancel()
    token_s = streams.head_s / streams.num_tokens
    return token_s, (both.head_s - token_s * both.num_tokens) / both.num_requests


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
        for ratio in ("colocated", "1:1"):
            token_s, request_s = uvloop.run(measure_router(options.workers, ratio))
            print(
                f"router, {options.workers} workers, {ratio}: a token takes {token_s * 1e6:.2f} us and a request "
                f"{request_s * 1e3:.2f} ms, so a core carries {1 / token_s:,.0f} tokens/s or {1 / request_s:,.0f} "
                f"requests/s; 300,000 and 1,000 together take {300_000 * token_s + 1000 * request_s:.0%} of it",
                flush=True,
            )
