import pytest
import torch

from kvbaton.engine import defaults
from kvbaton.engine.errors import StartError
from kvbaton.transfer.links.nccl import check_nccl

from .standins import Machine
from .workers import BLOCK_BYTES, PIECE_BLOCKS, Remote, Worker

CPU = ["shared_memory", "gloo"]
MAPPED = ["shared_memory", "cuda_ipc stand-in", pytest.param("cuda_ipc", marks=pytest.mark.gpu)]
PAIRED = ["gloo", "nccl stand-in", pytest.param("nccl", marks=pytest.mark.gpu)]


def over(links):
    return pytest.mark.parametrize("link", links)


def need_gpus(count, nccl):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} CUDA device(s), and there are {torch.cuda.device_count()}")
    if nccl:
        try:
            check_nccl()
        except StartError as error:
            pytest.skip(str(error))


@pytest.fixture
def machine(monkeypatch):
    machine = Machine(monkeypatch)
    yield machine
    machine.shut_down()
    assert machine.violations == []


@pytest.fixture
def spawn():
    made = []

    def make(*args, **kwargs):
        made.append(Remote(*args, **kwargs))
        return made[-1]

    yield make
    for remote in made:
        remote.kill()


@pytest.fixture
def worker(link, request, spawn, monkeypatch):
    """Makes workers, any two of which use `link`. All but the stand-ins' are real processes."""
    machine = request.getfixturevalue("machine") if "stand-in" in link else None
    monkeypatch.setitem(defaults.PIECE_BYTES, "cuda", PIECE_BLOCKS * BLOCK_BYTES)
    made = []

    def make(**options):
        index = len(made)
        gpu = None if link in CPU else index if "nccl" in link else 0
        arguments = ("cpu" if gpu is None else "cuda", f"node {index}" if link == "gloo" else "node", index)
        if machine:
            machine.gpu = gpu
            made.append(Worker(*arguments, **options))
        else:
            if gpu is not None:
                need_gpus(gpu + 1, nccl=link == "nccl")
            made.append(spawn(gpu, Worker, *arguments, **options))
        return made[-1]

    yield make
    if machine:
        for each in made:
            each.close()
            assert each.next_end(0) is None, "an end was reported twice, or never looked at"
