"""What is particular to GPUs: the order of streams, and the ways in which NCCL stops."""

import os
import threading

import numpy as np
import pytest
import torch

from kvbaton.engine import defaults
from kvbaton.engine.errors import StartError
from kvbaton.transfer.io import cuda
from kvbaton.transfer.links import libnccl, nccl
from kvbaton.transfer.links.nccl import check_nccl

from .conftest import need_gpus, over
from .nccl_standin import REMOTE_ERROR
from .workers import begin, failure, move, until


@over(["cuda_ipc stand-in", "nccl stand-in"])
def test_a_transfer_writes_after_the_steps_launched_before_it(worker, machine):
    a, b = worker(), worker()
    step_may_end = threading.Event()
    machine.steps[machine.gpu].put(lambda: (step_may_end.wait(), b.pool[5].zero_()))
    begin(0, a, b, [1], [5])
    assert b.next_end(0.2) is None
    step_may_end.set()
    assert a.next_end() == b.next_end() == (0, None)
    assert np.array_equal(b.read()[5], a.read()[1])


@over(["nccl stand-in"])
@pytest.mark.parametrize("ending", ["timed out", "gone", "remote process exited"])
def test_a_stalled_communicator_is_aborted_at_both_ends(worker, machine, ending):
    a, b, c = worker(), worker(timeout_s=1.0 if ending == "timed out" else 20.0), worker()
    move(0, a, b, [0], [0])
    before = b.read()
    machine.nccl.running.clear()
    begin(1, a, b, [1], [1])
    assert b.next_end(0.1) is None
    if ending == "gone":
        b.remove_peer(a.endpoint())
    elif ending != "timed out":
        machine.nccl.communicators[0].meeting.ranks[int(b.endpoint().name > a.endpoint().name)].error = REMOTE_ERROR
    assert ending in failure(b, 1)
    assert "closed the connection" in failure(a, 1)
    assert [communicator.aborted for communicator in machine.nccl.communicators] == [True, True]
    assert np.array_equal(b.read(), before)
    machine.nccl.running.set()
    move(2, c, b, range(7), range(7))


@over(["nccl stand-in"])
def test_no_end_is_reported_while_the_stream_is_stuck(worker, machine):
    a, b = worker(), worker()
    move(0, a, b, [0], [0])
    unstuck = threading.Event()
    b.links._paired._copier.stream._stream.put(unstuck.wait)
    begin(1, a, b, [1], [1])
    assert b.next_end(0.1) is None
    b.remove_peer(a.endpoint())
    failure(a, 1)
    assert b.next_end(0.2) is None
    unstuck.set()
    failure(b, 1)


@over(["nccl stand-in"])
@pytest.mark.parametrize("stage", ["meeting", "first send"])
def test_a_peer_lost_while_connecting_leaves_no_thread_or_communicator(worker, machine, stage):
    a, b = worker(), worker()
    threads = set(threading.enumerate())
    machine.nccl.stalls_at = stage
    begin(0, a, b, [1], [1])
    until(lambda: [communicator.stage for communicator in machine.nccl.communicators] == [stage] * 2)
    b.remove_peer(a.endpoint())
    failure(a, 0), failure(b, 0)
    assert [communicator.aborted for communicator in machine.nccl.communicators] == [True, True]
    assert "link-call" not in {thread.name for thread in set(threading.enumerate()) - threads}
    machine.nccl.stalls_at = None
    move(1, a, worker(), [1], [1])


@over(["nccl stand-in"])
def test_a_rank_that_takes_turns_aborts_a_lost_peers_communicator_within_its_next_transfer(worker, machine):
    a, b, c = worker(takes_turns=True), worker(), worker()
    move(0, a, b, [0], [0])
    first_pair, idle = list(machine.nccl.communicators), threading.Event()
    a.remove_peer(b.endpoint())
    a.links._paired_executor.submit(idle.set)
    assert idle.wait(10) and not any(communicator.aborted for communicator in first_pair)
    move(1, a, c, [1], [1], channel=1)
    assert sum(communicator.aborted for communicator in first_pair) == 1


@over(["nccl stand-in"])
def test_a_pair_is_kept_to_the_channels_that_are_budgeted(worker, machine):
    move(0, worker(), worker(), [0], [0])
    assert [communicator.max_ctas for communicator in machine.nccl.communicators] == [defaults.PAIR_CHANNELS] * 2


@over(["nccl stand-in"])
@pytest.mark.parametrize("chosen", [{}, {"NCCL_SOCKET_IFNAME": "ib0"}, {"NCCL_RAS_ENABLE": "1"}])
def test_nccl_opens_no_fixed_port_unless_asked_to(worker, machine, chosen):
    a, b = worker(), worker()
    os.environ.update(chosen)
    move(0, a, b, [0], [0])
    assert machine.nccl.settings["NCCL_RAS_ENABLE"] == chosen.get("NCCL_RAS_ENABLE", "0")


@over(["nccl stand-in"])
@pytest.mark.parametrize("chosen", [None, "ib0"])
def test_the_interface_follows_the_host_unless_it_was_chosen(worker, machine, chosen):
    a, b = worker(), worker()
    os.environ.update({"NCCL_SOCKET_IFNAME": chosen} if chosen else {})
    move(0, a, b, [0], [0])
    assert machine.nccl.settings["NCCL_SOCKET_IFNAME"] in ([chosen] if chosen else ["=lo", "=lo0"])


@over(["cuda_ipc stand-in"])
def test_a_pool_that_cannot_be_exported_fails_its_transfers_and_not_start_up(worker, machine, monkeypatch):
    def refuse(tensor):
        raise RuntimeError("operation not supported")

    monkeypatch.setattr(cuda, "reduce_tensor", refuse)
    a, b = worker(), worker()
    begin(0, a, b, [0], [0])
    assert a.next_end() == (0, None)
    assert failure(b, 0) == "cuda_ipc: the peer cannot share its pool: operation not supported"


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_nccl_sends_to_itself_on_one_gpu(request, real):
    need_gpus(1, nccl=True) if real else request.getfixturevalue("machine")
    copier = cuda.CudaCopier(cuda.resolve(torch.device("cuda")))
    pool, staging = copier.empty(4, 4096), copier.empty(2, 4096)
    expected = pool.random_(0, 256).cpu().clone()[[0, 1, 2, 1]]
    copier.copy(staging, [0], pool, [1])
    with copier.stream.active() as stream:
        comm = libnccl.Comm(nccl._agree_on_id("127.0.0.1", 0, lambda own: [own]), 0, size=1, blocking=False)
        until(comm.is_ready)
        comm.transmit(0, stream, send=staging[0], receive=staging[1])
        until(comm.is_ready)
    copier.copy(pool, [3], staging, [1])
    copier.finish()
    comm.abort()
    assert torch.equal(pool.cpu(), expected)


def test_a_missing_nccl_names_the_fix(machine):
    machine.nccl.installed = False
    with pytest.raises(StartError, match=r"install a CUDA build of torch.*libnccl"):
        check_nccl()
