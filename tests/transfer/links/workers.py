"""Workers that have a pool and links and nothing else, in this process or in one of their own."""

import multiprocessing
import os
import queue
import time

import numpy as np
import psutil
import torch

from kvbaton.engine import defaults
from kvbaton.transfer.fetch.link import Transfer
from kvbaton.transfer.links.memory import PoolMemory
from kvbaton.transfer.links.rank_links import RankLinks

BLOCK_BYTES = 1000
PIECE_BLOCKS = 3  # how many a staging buffer holds

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([__name__])  # so that torch is imported once


class Worker:
    def __init__(
        self,
        device,
        node,
        seed,
        timeout_s=20.0,
        num_blocks=16,
        block_bytes=BLOCK_BYTES,
        takes_turns=False,
        block_slice=None,
    ):
        self.ends = queue.SimpleQueue()
        memory = PoolMemory(device)
        with torch.inference_mode():
            allocation = memory.allocate(num_blocks * block_bytes + 24)
            assert allocation.data_ptr() % 4096 == 0 and not allocation.any()
            self.pool = allocation[:-24].view(num_blocks, block_bytes)
        self.fill(seed)
        self.links = RankLinks(memory, self.pool, node, "127.0.0.1", timeout_s, takes_turns, block_slice)

    def fill(self, seed):
        with torch.inference_mode():
            self.pool.copy_(torch.from_numpy(np.random.default_rng(seed).integers(0, 256, self.pool.shape, np.uint8)))

    def read(self):
        return self.pool.cpu().numpy().copy()

    def endpoint(self):
        return self.links.endpoint

    def start(self, transfer):
        self.links.start(transfer, lambda *end: self.ends.put(end))

    def remove_peer(self, peer):
        self.links.remove_peer(peer)

    def close(self):
        self.links.close()

    def next_end(self, timeout_s=10.0):
        """(number, error), or None. The wait is shorter than the links' default timeout, so nothing passes by that."""
        try:
            return self.ends.get(timeout=timeout_s)
        except queue.Empty:
            return None

    def count_pieces(self):
        """Note how many pieces are under way whenever one begins. Call this once the pair has connected."""
        (channel,) = self.links._paired._channels.values()
        transmit, under_way, self._counts = channel.communicator.transmit, [], []

        def counting(*args, **kwargs):
            wait = transmit(*args, **kwargs)
            under_way.append(wait)
            self._counts.append(len(under_way))
            return lambda: (wait(), under_way.remove(wait))

        channel.communicator.transmit = counting

    def piece_counts(self):
        return self._counts

    def garble_what_arrives(self):
        from kvbaton.transfer.links.gloo import GlooCommunicator

        transmit = GlooCommunicator.transmit

        def garbling(communicator, deadline, send, receive):
            wait = transmit(communicator, deadline, send, receive)
            return lambda: (wait(), receive[0, -1:].add_(1))

        GlooCommunicator.transmit = garbling

    def stop_self_at_piece(self, index):
        """Freeze this process in the middle of a transfer over gloo."""
        from kvbaton.transfer.links.gloo import GlooCommunicator

        transmit, pieces = GlooCommunicator.transmit, iter(range(10**9))

        def stopping(*args, **kwargs):
            if next(pieces) == index:
                psutil.Process().suspend()
            return transmit(*args, **kwargs)

        GlooCommunicator.transmit = stopping


def _serve(pipe, gpu, factory, args, kwargs):
    if gpu is not None:
        torch.cuda.set_device(gpu)
    torch.set_num_threads(1)
    defaults.PIECE_BYTES = dict.fromkeys(
        ("cpu", "cuda"),
        PIECE_BLOCKS * (BLOCK_BYTES if "block_slice" in kwargs else kwargs.get("block_bytes", BLOCK_BYTES)),
    )
    target = factory(*args, **kwargs)
    while True:
        try:
            method, arguments = pipe.recv()
        except EOFError:
            os._exit(0)
        pipe.send(getattr(target, method)(*arguments))


class Remote:
    """An object in a process of its own."""

    def __init__(self, gpu, factory, *args, **kwargs):
        self.pipe, theirs = CONTEXT.Pipe()
        self.child = CONTEXT.Process(target=_serve, args=(theirs, gpu, factory, args, kwargs), daemon=True)
        self.child.start()
        theirs.close()
        self.process = psutil.Process(self.child.pid)

    def __getattr__(self, method):
        def call(*arguments):
            self.pipe.send((method, arguments))
            return self.pipe.recv()

        return call

    def freeze(self):
        self.process.suspend()
        until(self.is_frozen)

    def is_frozen(self):
        return self.process.status() == psutil.STATUS_STOPPED

    def kill(self):
        self.child.kill()
        self.child.join()

    def listeners(self):
        return {c.laddr.ip for c in self.process.net_connections() if c.status == psutil.CONN_LISTEN}


def until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def begin(number, sender, receiver, source, target, channel=0):
    sender.start(Transfer(number, channel, receiver.endpoint(), tuple(source), None))
    receiver.start(Transfer(number, channel, sender.endpoint(), tuple(source), tuple(target)))


def move(number, sender, receiver, source, target, channel=0):
    """A whole transfer, which must change the target blocks and nothing else."""
    sent, expected = sender.read(), receiver.read()
    expected[list(target)] = sent[list(source)]
    begin(number, sender, receiver, source, target, channel)
    assert receiver.next_end() == (number, None)
    assert np.array_equal(receiver.read(), expected)
    assert sender.next_end() == (number, None)
    assert np.array_equal(sender.read(), sent)


def failure(worker, number):
    ended, error = worker.next_end()
    assert ended == number and error
    return error
