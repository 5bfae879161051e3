"""The CPU links between real processes that are killed and frozen, and what they leave open or behind."""

import os
import socket
import sys
import tempfile
import threading

import msgspec
import numpy as np
import psutil
import pytest

from kvbaton.transfer.fetch.link import Transfer
from kvbaton.transfer.io import descriptors
from kvbaton.transfer.links.memory import PoolMemory

from .conftest import CPU, over
from .workers import Worker, begin, failure, move, until


@over(CPU)
def test_a_killed_peer_fails_at_once_and_its_replacement_works(worker):
    a, b = worker(), worker()
    dead = a.endpoint()
    a.kill()
    b.start(Transfer(0, 0, dead, (1,), (1,)))
    assert "cannot reach" in failure(b, 0)
    move(1, worker(), b, [1], [1])


@over(CPU)
@pytest.mark.parametrize("ending", ["remove_peer", "deadline", "kill"])
def test_a_peer_frozen_before_the_first_transfer(worker, ending):
    a, b, c = worker(), worker(timeout_s=1.0 if ending == "deadline" else 20.0), worker()
    frozen = a.endpoint()
    a.freeze()
    b.start(Transfer(0, 0, frozen, (1,), (1,)))
    assert b.next_end(0.05) is None
    if ending == "remove_peer":
        b.remove_peer(frozen)
    elif ending == "kill":
        a.kill()
    assert {"remove_peer": "gone", "deadline": "timed out", "kill": ""}[ending] in failure(b, 0)
    move(1, c, b, [1], [1])


@over(["shared_memory"])
def test_a_frozen_peer_delays_no_other_and_a_mapped_one_need_not_run(worker):
    a, b, c = worker(), worker(), worker()
    frozen, mapped, pool = a.endpoint(), c.endpoint(), c.read()
    a.freeze()
    b.start(Transfer(0, 0, frozen, (1,), (1,)))
    move(1, c, b, [2], [2])
    c.kill()
    b.start(Transfer(2, 0, mapped, (3,), (4,)))
    assert b.next_end() == (2, None)
    assert np.array_equal(b.read()[4], pool[3])
    a.process.resume()
    assert b.next_end() == (0, None)


@over(["gloo"])
@pytest.mark.parametrize("ending", ["remove_peer", "deadline", "kill"])
@pytest.mark.parametrize("victim_sends", [True, False])
def test_a_peer_frozen_in_the_middle_of_a_transfer(worker, ending, victim_sends):
    victim, survivor, other = worker(), worker(timeout_s=1.0 if ending == "deadline" else 20.0), worker()
    frozen = victim.endpoint()
    victim.stop_self_at_piece(2)
    blocks = tuple(range(12))
    victim.start(Transfer(0, 0, survivor.endpoint(), blocks, None if victim_sends else blocks))
    survivor.start(Transfer(0, 0, frozen, blocks, blocks if victim_sends else None))
    until(victim.is_frozen)
    if ending == "remove_peer":
        survivor.remove_peer(frozen)
    elif ending == "kill":
        victim.kill()
    failure(survivor, 0)
    after = survivor.read()
    if ending != "kill":  # what it sends on waking must reach neither the pool nor the next transfer
        victim.process.resume()
        failure(victim, 0)
    assert np.array_equal(survivor.read(), after)
    move(1, other, survivor, blocks, blocks)


@over(["gloo"])
def test_a_transfer_queued_behind_a_frozen_peer_still_has_its_time(worker):
    a, b, c = worker(), worker(timeout_s=1.0), worker()
    frozen = a.endpoint()
    a.freeze()
    b.start(Transfer(0, 0, frozen, (1,), (1,)))
    begin(1, c, b, [2], [2])
    failure(b, 0)
    assert b.next_end() == c.next_end() == (1, None)


@over(CPU)
def test_only_the_given_address_listens_and_remove_peer_lets_go(worker):
    a, b = worker(), worker()
    a.endpoint(), b.endpoint()
    before = b.process.num_fds()
    for number in range(3):
        move(number, a, b, [1], [1], channel=number)
    assert a.listeners() == b.listeners() == {"127.0.0.1"}
    assert b.process.num_fds() > before
    b.remove_peer(a.endpoint())
    until(lambda: b.process.num_fds() == before)


@over(["shared_memory"])
def test_a_pool_is_not_given_to_a_peer_without_the_secret(worker):
    a, b = worker(timeout_s=0.1), worker()
    with socket.create_connection(a.endpoint().rendezvous) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert stranger.recv(1) == b""
    wrong = msgspec.msgpack.encode(msgspec.msgpack.decode(a.endpoint().mapping) | {"secret": bytes(32)})
    before = b.read()
    b.start(Transfer(0, 0, msgspec.structs.replace(a.endpoint(), mapping=wrong), (1,), (1,)))
    failure(b, 0)
    assert np.array_equal(b.read(), before)
    move(1, a, b, [1], [1])


@pytest.mark.parametrize("on_linux", sorted({False, sys.platform == "linux"}))
def test_shared_memory_has_no_name_that_could_be_left_behind(monkeypatch, on_linux):
    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too long for a socket's address
        monkeypatch.setattr(tempfile, "tempdir", folder)
        monkeypatch.setattr(descriptors, "_ON_LINUX", on_linux)
        threads = set(threading.enumerate())
        a, b = Worker("cpu", "node", 0), Worker("cpu", "node", 1)
        move(0, a, b, [1, 2], [4, 3])
        assert os.fstat(a.links._mapped._memory._file.fileno()).st_nlink == 0
        assert os.listdir(folder) == []  # noqa: PTH208
        a.close(), b.close()
        until(lambda: set(threading.enumerate()) <= threads)


def test_a_pool_takes_memory_only_when_touched():
    before = psutil.Process().memory_info().rss
    pool = PoolMemory("cpu").allocate(2**30)
    assert pool[-1] == 0
    assert psutil.Process().memory_info().rss - before < 2**26
