"""Workers on one GPU hold one copy of the weights, whoever comes and goes."""

import asyncio
import gc
import multiprocessing
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from kvbaton.cluster.launch.resources import ResourceRequest
from kvbaton.cluster.worker.neighbours import SharedFiles
from kvbaton.engine.backends.cuda import kernels, weight_memory
from kvbaton.engine.backends.cuda.weight_memory import SharedWeights
from kvbaton.engine.config import Config
from kvbaton.engine.placement import Placement
from kvbaton.engine.runtime.load import settle_gpu_memory
from tests.engine.harness import logits, opened, prompt

from .driver_standin import PAGE_BYTES, Driver
from .harness import load
from .standins import GIB, Machine
from .test_proof import assert_right, spoil
from .test_start import pool_bytes

HOST, TIMEOUT_S = "127.0.0.1", 5
TOKENS = prompt(2)


@pytest.fixture
def driver(gpu, monkeypatch):
    """The stand-in, or None on a real GPU."""
    return gpu and Driver().install(monkeypatch)


@pytest.fixture
def standin(machine, monkeypatch):
    return Driver().install(monkeypatch)


def matrices(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(rows, 1001, generator=generator).half() for rows in (3, 2500, 700)]


def keep_all(shared, weights):
    kept = [shared.keep(each) for each in weights]
    shared.offer()
    return kept


def are_equal(kept, weights):
    return all(torch.equal(found.cpu(), expected) for found, expected in zip(kept, weights, strict=True))


@pytest.mark.parametrize("quantization", ["auto", "int4"])
def test_a_second_worker_maps_the_firsts_weights_for_reading(driver, llama, quantization):
    settings = {"quantization": quantization, "max_batch": 1, "share": 0.5}
    offered = []
    first, second = (load(llama, shared_weights=SharedWeights(offered), **settings) for _ in range(2))
    assert len(offered) == 1 and first.info.notices == second.info.notices == ()
    assert torch.equal(logits(second, TOKENS, (1,)), logits(load(llama, **settings), TOKENS, (1,)))
    if driver:
        assert (driver.num_created, sorted(driver.mapped.values()), driver.handles) == (1, [1, 3], set())
        offered[0].write(bytes(PAGE_BYTES))
        assert not logits(second, TOKENS, (1,)).any(), "it has no copy of its own"


def test_matrices_span_slabs_and_from_the_first_that_differs_a_worker_keeps_its_own(standin, machine, monkeypatch):
    monkeypatch.setattr(weight_memory, "_SLAB_UNIT_BYTES", PAGE_BYTES)
    monkeypatch.setattr(weight_memory, "_COMPARED_BYTES", 1 << 20)
    machine.total, offered = 100 * PAGE_BYTES, []
    first = keep_all(SharedWeights(offered), matrices())
    assert len(offered) == 4 and all(each.data_ptr() % 512 == 0 for each in first)
    changed = matrices()
    changed[1][-1, -1] += 1
    for weights, reason in ((changed, "differ"), (matrices() * 2, "differ"), ([torch.ones(1 << 22)], "only part")):
        shared = SharedWeights(offered)
        assert are_equal(keep_all(shared, weights), weights) and reason in shared.notices[0]
    assert are_equal(first, matrices()) and len(offered) == 4


@pytest.mark.parametrize("call", ["cuMemCreate", "cuMemExportToShareableHandle", "cuda-bindings"])
def test_a_worker_that_cannot_share_says_so_and_keeps_its_own(standin, llama, monkeypatch, call):
    if call == "cuda-bindings":
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    else:
        monkeypatch.setattr(standin, call, lambda *_: (standin.CUresult.CUDA_ERROR_NOT_SUPPORTED, None))
    offered = []
    runner = load(llama, shared_weights=SharedWeights(offered), max_batch=1)
    (notice,) = runner.info.notices
    assert "weights of its own" in notice and call in notice and not offered and not standin.handles
    assert_right(runner, llama)


def test_a_load_that_is_found_wrong_leaves_no_slab(standin, proving, llama, monkeypatch):
    spoil(monkeypatch, kernels, "rms_norm", lambda out, *_: -out)
    offered = []
    shared = SharedWeights(offered)
    assert load(llama, attention="auto", shared_weights=shared).info.backend == "reference"
    assert (standin.num_created, standin.mapped, offered, shared.num_bytes) == (1, {}, [], 0)


def test_the_pools_and_the_limits_count_the_weights_once(standin, machine, llama, monkeypatch):
    monkeypatch.setattr(weight_memory, "_SLAB_UNIT_BYTES", GIB // 2)
    offered = []
    pools = [pool_bytes(llama, 0.5, shared_weights=SharedWeights(offered)) for _ in range(2)]
    assert pools == [pool_bytes(llama, 0.5) - GIB // 4] * 2

    limits, shared = [], SharedWeights(offered)
    monkeypatch.setattr(machine, "set_per_process_memory_fraction", limits.append, raising=False)
    runner = load(llama, max_batch=1, share=0.5, shared_weights=shared)
    for each in (None, shared):
        settle_gpu_memory(opened(llama), runner, Config(model="tiny"), Placement("cuda", 1, 0.5, None), each)
    assert (limits[0] - limits[1]) * machine.total == GIB // 4


def load_and_wait(connection, on_standin):
    if on_standin:
        monkeypatch = pytest.MonkeyPatch()
        Machine(monkeypatch)
        Driver().install(monkeypatch)
    files = SharedFiles([], HOST, TIMEOUT_S, on_gpu=True)
    kept = keep_all(files.open_on_gpu(), matrices())
    connection.send((files.address, len(kept)))
    connection.recv()


@pytest.mark.slow
def test_the_weights_outlive_the_worker_that_loaded_them_and_pass_to_its_replacement(driver):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    first = context.Process(target=load_and_wait, args=(theirs, driver is not None))
    first.start()
    theirs.close()
    try:
        first_address, _ = ours.recv()
        second = SharedFiles([first_address], HOST, TIMEOUT_S, on_gpu=True)
        kept = keep_all(second.open_on_gpu(), matrices())
    finally:
        first.kill()
        first.join()
    with closing(second), closing(SharedFiles([], HOST, TIMEOUT_S, on_gpu=True)) as still_empty:
        assert are_equal(kept, matrices())
        neighbours = [first_address, still_empty.address, second.address]
        with closing(SharedFiles(neighbours, HOST, TIMEOUT_S, on_gpu=True)) as third:
            shared = third.open_on_gpu()
    del kept, second
    gc.collect()
    assert are_equal(keep_all(shared, matrices()), matrices()) and shared.notices == ()
    assert driver is None or driver.num_created == 0


@pytest.mark.parametrize(
    ("num_gpus", "num_workers", "expected"),
    [(1, 2, ["join", "load", "loaded"] * 2), (1, 1, ["load", "loaded"]), (2, 2, ["load", "load", "loaded", "loaded"])],
)
def test_only_workers_that_share_a_gpu_load_one_after_another(num_gpus, num_workers, expected):
    pytest.importorskip("ray")
    from kvbaton.cluster.launch.supervisor import WorkerSpec

    log, config = [], Config(model="tiny", workers=num_workers)

    class Worker:
        nodes = (SimpleNamespace(num_cores=4),)
        request = ResourceRequest.of(config, [{"GPU": num_gpus}], embedded=True)

        async def join_neighbours(self, workers):
            log.append("join")

        async def load(self, *arguments):
            log.append("load")
            await asyncio.sleep(0)
            log.append("loaded")

    async def start():
        spec = WorkerSpec({None: Worker.request}, {}, None, embedded=True)
        workers, head = [Worker() for _ in range(num_workers)], SimpleNamespace(checkpoint=object(), config=config)
        await asyncio.gather(*(spec.load(worker, head, workers) for worker in workers))

    asyncio.run(start())
    assert log == expected
