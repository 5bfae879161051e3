"""Tensor-parallel workers hand off over the stand-in for NCCL, with the real drivers, leaders and followers."""

import asyncio
import re
from itertools import count

from kvbaton.cluster.worker import meeting, rank
from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.engine.request import Request
from kvbaton.transfer.links.memory import PoolMemory
from tests.cluster.conftest import tokens
from tests.cluster.threads import running
from tests.transfer.links.conftest import machine  # noqa: F401

LETTERS = {"collective": "c", "launch": "(", "end": ")"}


def test_all_ranks_launch_collectives_and_transfers_in_one_order_and_never_together(model, machine, monkeypatch):  # noqa: F811
    join_group, gpus, logs = meeting.join_group, count(), {}

    def join_on_next_gpu(rendezvous, *arguments):
        """The collectives run over gloo, and go into the log of the rank's GPU."""
        machine.thread.gpu = next(gpus)
        log = machine.nccl.log[machine.thread.gpu]
        logs.setdefault(rendezvous, []).append(log)
        group = join_group(rendezvous, *arguments)
        all_reduce = group.all_reduce
        group.all_reduce = lambda tensor: (log.append("collective"), all_reduce(tensor))
        return group

    monkeypatch.setattr(meeting, "join_group", join_on_next_gpu)
    monkeypatch.setattr(rank, "PoolMemory", lambda device: PoolMemory("cuda"))

    async def serve():
        checkpoint = open_checkpoint(str(model), None)[0]
        async with running(checkpoint, "aa", tensor_parallel=2, chunk_tokens=16) as (driver, _):
            assert [communicator.stage for communicator in machine.nccl.communicators] == [None] * 4  # all connected
            for tags in (range(3), range(3, 6)):
                for stream in await driver.open([Request(tuple(tokens(tag, 70)), 20) for tag in tags]):
                    assert len([update async for some in stream for update in some]) == 20
            return (await driver.status())["totals"]

    totals = asyncio.run(serve())
    assert (totals["blocks_moved"], totals["failed_transfers"]) == (6 * 5, 0)
    assert len(logs) == 2
    for of_ranks in logs.values():
        leader, follower = ("".join(map(LETTERS.get, log)) for log in of_ranks)
        assert leader == follower
        assert "(c" not in leader and re.search(r"c\(.*\)c+\(", leader)
