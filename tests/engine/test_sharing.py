"""Neighbours map one copy of the weights, and divide the cores among those that are busy."""

import os
import signal
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from kvbaton.engine.backends.cpu import weight_memory
from kvbaton.engine.backends.cpu.weight_memory import SharedWeights
from kvbaton.transfer.io.descriptors import unnamed_file
from tests.checkpoints import tiny_checkpoint
from tests.cluster.conftest import eventually

from .harness import NATIVE, load, logits, prompt

pytest.importorskip("kvbaton.engine.backends.cpu._native")

from kvbaton.engine.backends.cpu.sharing import Sharing

MIB = 1 << 20
# It runs empty ops for ever, with nothing heavier imported than the kernels.
BUSY_NEIGHBOUR = """
import sys
from kvbaton.engine.backends.cpu import _native
cores = _native.share_cores(int(sys.argv[1]), 6)
engine = _native.create("portable", 6, cores)
while True:
    _native.run(engine, bytes.fromhex(sys.argv[2]) * 100_000, 1)
"""


@pytest.fixture
def files():
    with unnamed_file("leases") as leases, unnamed_file("weights") as weights:
        yield leases, weights


def matrices(seed, *sizes):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(1 << 30, (size // 256, 64), generator=generator, dtype=torch.int32).mT for size in sizes]


def is_in_file(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions, *_ = line.split()
        start, end = (int(address, 16) for address in addresses.split("-"))
        if start <= tensor.data_ptr() < end:
            return permissions == "r--s"
    return False


linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@linux
def test_the_weights_are_stored_once_and_read_only_whoever_comes_to_each_first(files, monkeypatch):
    monkeypatch.setattr(weight_memory, "_SLAB_BYTES", 4 * MIB)
    weights = matrices(0, MIB, 3 * MIB, 256, 9 * MIB + 256, MIB)
    neighbours = [SharedWeights(files[1]) for _ in range(2)]
    kept = []
    for matrix in weights:
        neighbours.reverse()
        kept += [(neighbour.keep(matrix), matrix) for neighbour in neighbours]
    assert all(torch.equal(copy, matrix) and copy.is_contiguous() and is_in_file(copy) for copy, matrix in kept)
    assert os.fstat(files[1].fileno()).st_blocks * 512 < 1.4 * sum(matrix.nbytes for matrix in weights)


@linux
@pytest.mark.parametrize("size", [MIB // 2, MIB, 300 * MIB // 64, 300 * MIB])
def test_other_weights_are_kept_apart(files, size):
    first = SharedWeights(files[1])
    weights = matrices(0, MIB, MIB, MIB)
    kept = [first.keep(matrix) for matrix in weights]

    changed = [weights[0], *matrices(1, size), weights[2]]
    second = SharedWeights(files[1])
    kept_apart = [second.keep(matrix) for matrix in changed]
    assert list(map(is_in_file, kept_apart)) == [True, False, False]
    assert all(map(torch.equal, kept + kept_apart, weights + changed))


@linux
def test_a_matrix_that_a_dying_process_left_half_written_is_written_again(files, monkeypatch):
    (matrix,) = matrices(0, 3 * MIB)
    pwrite = os.pwrite

    def die_in_the_middle(descriptor, data, offset):
        num_written = pwrite(descriptor, data[:MIB], offset)
        if len(data) > MIB:
            raise KeyboardInterrupt
        return num_written

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "pwrite", die_in_the_middle)
        SharedWeights(files[1]).keep(matrix)
    kept = SharedWeights(files[1]).keep(matrix)
    assert torch.equal(kept, matrix) and is_in_file(kept)


@pytest.mark.parametrize("path", NATIVE)
def test_the_bits_are_the_same_while_cores_change_hands(llama, files, path):
    token_ids = prompt(200)
    expected = logits(load(llama, path), token_ids)
    runners = [load(llama, path, sharing=Sharing(*files, num_cores=5)) for _ in range(3)]

    def come_and_go(number):
        for _ in range(8):
            assert torch.equal(logits(runners[number], token_ids, chunk=30 + number), expected)
            time.sleep(0.006 * number)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(come_and_go, range(3)))


def test_a_neighbour_with_another_checkpoint_computes_with_its_own(llama, files, tmp_path):
    models = [llama, tiny_checkpoint(tmp_path, seed=7)]
    runners = [load(model, NATIVE[0], sharing=Sharing(*files, num_cores=1)) for model in models]
    for model, runner in zip(models, runners, strict=True):
        assert torch.equal(logits(runner, prompt(20)), logits(load(model, NATIVE[0]), prompt(20)))


@pytest.fixture
def start_busy_neighbour(files):
    from kvbaton.engine.backends.cpu.ops import Kind, pack_op

    processes = []

    def start():
        command = [sys.executable, "-c", BUSY_NEIGHBOUR, str(files[0].fileno()), pack_op(Kind.COPY).hex()]
        processes.append(subprocess.Popen(command, pass_fds=[files[0].fileno()]))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def test_cores_are_divided_among_the_busy_and_those_of_the_dead_and_frozen_come_back(files, start_busy_neighbour):
    sharing = Sharing(*files, num_cores=6)

    def gets(num_cores):
        return eventually(lambda: sharing.cores.part() == num_cores / 6, timeout_s=30)

    assert sharing.cores.part() == 1
    first = start_busy_neighbour()
    assert gets(3)
    second = start_busy_neighbour()
    assert gets(2)
    first.kill()
    second.send_signal(signal.SIGSTOP)
    assert gets(6)
    second.send_signal(signal.SIGCONT)
    assert gets(3)


def test_core_time_runs_slow_by_the_part_of_the_cores_that_a_neighbour_holds(llama, files):
    sharing = Sharing(*files, num_cores=4)
    runner = load(llama, NATIVE[0], sharing=sharing)
    # As `LeaseTable` is laid out: one seat is in use, and its lease never ends.
    os.pwrite(files[0].fileno(), struct.pack("Ii120xq", 0, 1, 1 << 62), 0)
    logits(runner, prompt(4))

    # The two clocks are read one inside the other, so the bounds hold however slowly this runs.
    outer_s = time.monotonic()
    core_s = sharing.cores.clock_s()
    inner_s = time.monotonic()
    logits(runner, prompt(200))
    inner_s = time.monotonic() - inner_s
    core_s = sharing.cores.clock_s() - core_s
    outer_s = time.monotonic() - outer_s
    assert inner_s / 2 <= core_s <= outer_s / 2


def test_a_waking_neighbour_waits_until_held_cores_are_due_even_if_their_step_never_ends(llama, files):
    holder, waker = (Sharing(*files, num_cores=4) for _ in range(2))
    holding, waking = (load(llama, NATIVE[0], sharing=sharing) for sharing in (holder, waker))
    assert eventually(lambda: holder.cores.part() == 1)
    began_s = time.monotonic()
    holder.cores.hold(300)
    with pytest.raises(ValueError, match="outside the vocabulary"):  # it never ends its step, as if it had died
        logits(holding, (1 << 20,))

    logits(waking, prompt(4))
    assert time.monotonic() - began_s >= 0.3
