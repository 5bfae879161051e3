"""How a worker's ranks meet each other and the router: slowness is waited for, and silence is not."""

import asyncio
import socket
import struct
import time
from contextlib import closing

import pytest

from kvbaton.cluster.worker import rank
from kvbaton.cluster.worker.follower import join_leader
from kvbaton.cluster.worker.leader import accept_followers
from kvbaton.cluster.worker.rank_messages import RankHello
from kvbaton.engine.config import Config
from kvbaton.engine.errors import StartError
from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.transfer.fetch.link import Endpoint
from kvbaton.transfer.io import protocol
from kvbaton.transfer.io.connection import dial
from kvbaton.transfer.io.framing import MAX_UNTRUSTED_BYTES
from kvbaton.transfer.io.listener import Listener
from kvbaton.transfer.io.waiting import Deadline
from kvbaton.transfer.links.group import rank_secret
from tests.cluster.threads import HOST, load_worker, running

SECRET = b"secret"


@pytest.fixture
def listener():
    with closing(Listener(HOST, hold_s=600)) as listener:
        yield listener


def test_followers_come_in_rank_order_past_a_silent_stranger(listener):
    hellos = {number: RankHello(Endpoint(f"rank {number}", "a", None, b"", (HOST, 0)), {}) for number in (2, 1)}
    deadline = Deadline.after(20)
    with socket.create_connection((HOST, listener.port)):
        ends = [
            join_leader(listener.address(rank_secret(SECRET, number)), hello, deadline)
            for number, hello in hellos.items()
        ]
        followers = accept_followers(listener, SECRET, 3, deadline)
    assert [follower.hello for follower in followers] == [hellos[1], hellos[2]]
    for connection in ends + [follower.connection for follower in followers]:
        connection.close()


@pytest.mark.parametrize("secret", [rank_secret(SECRET, 1), b"wrong"], ids=["silent", "absent"])
def test_a_follower_that_does_not_say_hello_is_an_error(listener, secret):
    with (
        dial(listener.address(secret), Deadline.after(20)),
        pytest.raises(StartError, match="rank 1 of 2 did not join its leader: timed out"),
    ):
        accept_followers(listener, SECRET, 2, Deadline.after(0.2))


def test_a_rank_may_load_for_longer_than_a_step(model, monkeypatch):
    """Without `kv.memory`, the ranks also wait for each other to agree on the pool's size."""
    step_s, load_runner = 2, rank.load_runner

    def load_slowly(checkpoint, config, placement, *others):
        if placement.group.rank == 1:
            time.sleep(step_s + 1)
        return load_runner(checkpoint, config, placement, *others)

    monkeypatch.setattr(rank, "load_runner", load_slowly)
    config = Config.parse({"model": "tiny", "tensor_parallel": 2, "max_batch": 1, "timeouts": {"step_s": step_s}})
    leader, follower = load_worker(open_checkpoint(str(model), None)[0], config)
    assert leader.info.num_blocks == follower.info.num_blocks > 0


@pytest.mark.parametrize(
    ("opening", "patience_s"),
    [(b"", 1), (struct.pack("<I", MAX_UNTRUSTED_BYTES + 1), 600), (b"\x03\0\0\0\xc4\x01x", 600)],
    ids=["silent", "too long", "wrong secret"],
)
def test_the_router_cuts_off_a_stranger_and_keeps_its_worker(model, monkeypatch, opening, patience_s):
    monkeypatch.setattr(protocol, "_SECRET_S", patience_s)

    async def check():
        async with running(open_checkpoint(str(model), None)[0], "a") as (driver, address):
            reader, writer = await asyncio.open_connection(address.host, address.port)
            writer.write(opening)
            assert await reader.read() == b""
            writer.close()
            assert (await driver.view(frozenset(), 0)).joined == {0}

    asyncio.run(check())
