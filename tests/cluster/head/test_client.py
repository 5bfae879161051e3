"""Front ends' clients, real heads that come and go, and real workers, all in one process."""

import asyncio
import logging
import socket
import threading
from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace

from kvbaton.cluster.head import client as client_module
from kvbaton.cluster.head.client import HeadClient
from kvbaton.cluster.head.records import MemoryRecords
from kvbaton.cluster.head.server import HeadServer
from kvbaton.cluster.router import driver as driver_module
from kvbaton.cluster.router.driver import RouterDriver
from kvbaton.cluster.service import StoredResponse
from kvbaton.cluster.updates import next_update
from kvbaton.engine.config import Config
from kvbaton.engine.errors import ConfigError, ContextLengthError, RequestError, UnavailableError
from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.engine.request import Finish, Request, Sampling
from kvbaton.transfer.io.connection import Address
from tests.cluster.conftest import tokens
from tests.cluster.threads import HOST, load_worker

SECRET = b"s" * 32


class Heads:
    """One head after another, on the same ports."""

    def __init__(self, config):
        self.config = config
        self.ports = [0, 0]
        self.epoch = 0
        self.clients = []

    def start(self):
        listeners = [socket.create_server((HOST, port)) for port in self.ports]
        self.ports = [listener.getsockname()[1] for listener in listeners]
        self.driver = RouterDriver(self.config, 4096, self.epoch)
        servers = self.driver, HeadServer(self.driver, MemoryRecords())
        self.tasks = [asyncio.create_task(s.run(each, SECRET)) for s, each in zip(servers, listeners, strict=True)]
        self.epoch += 1

    async def kill(self):
        for task in self.tasks:
            task.cancel()
        await asyncio.wait(self.tasks)
        await until(lambda: not any(client.connected.is_set() for client, _ in self.clients))

    def connect(self, secret=SECRET):
        client = HeadClient(self.config, len(self.clients))
        self.clients.append((client, asyncio.create_task(client.run(Address(HOST, self.ports[1], secret)))))
        return client


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


@pytest.fixture(scope="module")
def cluster(model):
    checkpoint, _ = open_checkpoint(str(model))

    @asynccontextmanager
    async def running(**settings):
        defaults = {"model": "tiny", "workers": 2, "cores": "divided", "kv": {"block_size": 16, "memory": "4MiB"}}
        heads = Heads(Config.parse(defaults | settings))
        heads.start()
        heads.leaders = [load_worker(checkpoint, heads.config)[0] for _ in range(heads.config.workers)]
        router = Address(HOST, heads.ports[0], SECRET)
        threads = [
            threading.Thread(target=leader.serve, args=(number, leader.info.fingerprint, router), daemon=True)
            for number, leader in enumerate(heads.leaders)
        ]
        for thread in threads:
            thread.start()
        try:
            async with asyncio.timeout(60):
                client = heads.connect()
                await until(lambda: client.info.ready)
                yield heads, client
        finally:
            for leader in heads.leaders:
                leader.stop()
            for thread in threads:
                thread.join()

    return running


def request(tag, max_tokens=400, seed=0, **fields):
    return Request(tuple(tokens(tag, 40)), max_tokens, Sampling(seed=seed, temperature=1), **fields)


async def read(stream):
    return [update async for updates in stream for update in updates]


def untraced(updates):
    return [replace(update, trace=None) for update in updates]


def test_every_kind_of_stream_goes_on_under_the_next_head(cluster):
    scored = replace(request(2), sampling=Sampling(num_logprobs=2), score_prompt=True)
    groups = [[request(1)], [scored], [request(3, seed=seed, forks=True) for seed in (1, 2)], [request(4, output=(9,))]]

    async def check():
        async with cluster(local_prefill="never", limits={"queue_requests": 2}) as (heads, client):
            expected = [untraced(await read(stream)) for group in groups for stream in await client.open(group)]
            streams, begun = [], []
            for group in groups:
                for stream in await client.open(group):
                    streams.append(stream)
                    begun.append([await next_update(stream), await next_update(stream)])
            await heads.kill()
            assert not client.info.ready
            heads.start()
            answers = [first + await read(stream) for first, stream in zip(begun, streams, strict=True)]

            assert [untraced(answer) for answer in answers] == expected
            assert {update.trace.cached_tokens for update in answers[0] if update.trace} == {32}
            assert (await client.status())["totals"]["requests"] == 5  # more than the queue lets in

    asyncio.run(check())


def test_what_is_asked_while_there_is_no_head_waits_and_what_is_closed_stays_closed(cluster):
    async def check():
        async with cluster() as (heads, client):
            [left] = await client.open([request(1, max_tokens=2000)])
            await heads.kill()
            left.close()
            opening, abandoned = (asyncio.create_task(client.open([request(tag, 3)])) for tag in (2, 3))
            applying = asyncio.create_task(client.apply({"ratio": "colocated"}))
            await asyncio.sleep(0.05)
            abandoned.cancel()
            heads.start()
            assert len(await read(*await opening)) == 3
            await applying
            status = await client.status()
            assert (status["ratio"], status["totals"]["requests"], len(status["workers"])) == ("colocated", 1, 2)

    asyncio.run(check())


def test_a_restarted_router_does_not_wait_long_for_a_worker_that_is_gone(cluster, monkeypatch):
    monkeypatch.setattr(driver_module, "_REJOIN_MS", 100)

    async def check():
        async with cluster() as (heads, client):
            [stream] = await client.open([request(1)])
            await heads.kill()
            heads.leaders[0].stop()
            heads.start()
            assert len(await read(stream)) == 400

    asyncio.run(check())


def test_a_stream_under_which_heads_keep_dying_fails(cluster, monkeypatch):
    async def check():
        async with cluster(workers=1) as (heads, client):
            monkeypatch.setattr(RouterDriver, "_send_commands", lambda self: None)  # so it never gets a token
            [stream] = await client.open([request(1)])
            for _ in range(3):
                await heads.kill()
                heads.start()
                await until(lambda: client.info.ready)
            [update] = await read(stream)
            assert (update.finish, "again and again" in update.error) == (Finish.ERROR, True)

    asyncio.run(check())


def test_nothing_waits_for_a_head_for_ever(cluster, monkeypatch):
    monkeypatch.setattr(client_module, "_MAX_WAIT_S", 0.1)

    async def check():
        async with cluster(workers=1) as (heads, client):
            [stream] = await client.open([request(1, max_tokens=2000)])
            await heads.kill()
            with pytest.raises(UnavailableError, match="has not come back"):
                await client.open([request(2)])
            assert "has not come back" in (await read(stream))[-1].error

    asyncio.run(check())


def test_front_ends_share_one_head_and_lose_only_their_own_requests(cluster):
    async def check():
        async with cluster(workers=1, limits={"queue_requests": 2}) as (heads, first):
            second, stranger = heads.connect(), heads.connect(b"wrong")
            await first.store_response("a", StoredResponse(b"{}", b"[1]"))
            assert await second.find_response("a", with_history=True) == StoredResponse(b"{}", b"[1]")
            assert await second.find_response("a", with_history=False) == StoredResponse(b"{}")
            assert [await client.delete_response("a") for client in (second, first)] == [True, False]

            first.log_handler().handle(logging.makeLogRecord({"msg": "bad \udc80 byte", "levelname": "INFO"}))
            await asyncio.sleep(0)
            await first.latencies()
            assert [line.message for line in (await second.read_log("")).lines] == ["bad ? byte"]

            with pytest.raises(ConfigError, match="needs a restart"):
                await second.apply({"max_batch": 10**30})
            with pytest.raises(ContextLengthError):
                await second.open([request(1, max_tokens=5000)])
            with pytest.raises(RequestError, match="queue_requests"):
                await second.open([request(1)] * 3)

            await first.open([request(1, max_tokens=2000)])
            [kept] = await second.open([request(2)])
            heads.clients[0][1].cancel()
            assert len(await read(kept)) == 400
            status = await second.status()
            assert [(each["id"], each["requests"]) for each in status["front_ends"]] == [(1, 0)]
            assert status["totals"]["output_tokens"] < 2000
            assert not stranger.connected.is_set()

            await heads.driver.drain()
            assert not second.info.ready
            with pytest.raises(UnavailableError, match="stopping"):
                await second.open([request(3)])

    asyncio.run(check())
