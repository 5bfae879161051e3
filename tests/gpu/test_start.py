"""Which attention is taken, how large the pool is, and what start-up says when either goes wrong."""

import gc
import importlib.metadata
import os
import re
import sys
from pathlib import Path

import pytest
import torch
import triton

from kvbaton.cluster.worker import rank
from kvbaton.engine.backends.cuda import device, graphs
from kvbaton.engine.config import Config
from kvbaton.engine.errors import StartError
from kvbaton.engine.placement import Placement
from kvbaton.engine.request import Sampling
from kvbaton.engine.runtime.runner import ModelRunner
from kvbaton.engine.step import Row, SampleRequest, StepPlan
from kvbaton.transfer.links.memory import PoolMemory
from tests.engine import harness as on_cpu

from .harness import chosen, load
from .standins import GIB

MIB = 1 << 20


@pytest.fixture(autouse=True)
def only_stand_ins_are_installed(monkeypatch, tmp_path):
    def version(name, real=importlib.metadata.version):
        if name.startswith("flash-attn") and not list(tmp_path.glob(f"{name.replace('-', '_')}-*")):
            raise importlib.metadata.PackageNotFoundError(name)
        return real(name)

    monkeypatch.setattr(importlib.metadata, "version", version)


@pytest.mark.parametrize(
    ("installed", "settings", "name", "block_size", "notice"),
    [
        (None, {}, "triton", 32, None),
        ("flash-attn", {}, "flash-attn", 256, None),
        ("flash-attn", {"kv": {"block_size": 512}}, "flash-attn", 512, None),
        ("flash-attn", {"attention": "triton"}, "triton", 32, None),
        ("flash-attn", {"kv": {"block_size": 16}}, "triton", 16, "multiple of 256"),
        ("flash-attn-4", {}, "flash-attn-4", 128, None),
        ("flash-attn-4", {"kv": {"block_size": 16}}, "flash-attn-4", 16, None),
        ("flash-attn", {"kv": {"window": 8, "sink_tokens": 4}}, "triton", 32, "sink_tokens"),
        ("flash-attn-4", {"kv": {"window": 8}}, "triton", 32, "leave the window"),
        ("flash-attn-4", {"dtype": "float32"}, "triton", 32, "bfloat16 or float16"),
    ],
)
def test_auto_takes_the_best_that_can_run(machine, llama, tmp_path, installed, settings, name, block_size, notice):
    if installed:
        machine.install(installed, tmp_path)
    info = load(llama, **{"attention": "auto", "max_batch": 1} | settings).info
    assert (info.backend, info.block_size) == (f"cuda ({name})", block_size)
    assert [notice in each for each in info.notices] == ([True] if notice else [])


@pytest.mark.parametrize("name", ["flash-attn", "flash-attn-4"])
def test_the_manual_names_the_attention_that_takes_no_sliding_window(machine, llama, tmp_path, name):
    machine.install(name, tmp_path)
    page = (Path(__file__).parents[2] / "docs/gpu.md").read_text()
    is_passed_over = name not in load(llama, attention="auto", max_batch=1, kv={"window": 8}).info.backend
    assert is_passed_over == (name in re.findall(r"`([\w-]+)` does not take a sliding window", page))


def test_a_named_attention_that_cannot_run_is_refused(machine, llama, tmp_path, monkeypatch):
    with pytest.raises(StartError, match="attention is triton, which needs a GPU"):
        on_cpu.load(llama, None, attention="triton")
    machine.install("flash-attn", tmp_path)
    with pytest.raises(StartError, match=r"flash-attn-4, but it is not installed .*\[flash-attn-4\]"):
        load(llama, attention="flash-attn-4")
    with pytest.raises(StartError, match="multiple of 256, not 16"):
        load(llama, attention="flash-attn", kv={"block_size": 16})
    with pytest.raises(StartError, match="multiple of 8"):
        chosen("flash-attn", "float16", 20, None)
    monkeypatch.delitem(sys.modules, "flash_attn")
    (tmp_path / "flash_attn.py").write_text("raise ImportError('undefined symbol')")
    importlib.invalidate_caches()
    with pytest.raises(StartError, match="cannot be imported: undefined symbol"):
        load(llama, attention="flash-attn")
    assert "undefined symbol" in chosen("auto", "float16", 16, None)[1][0]


@pytest.mark.parametrize("reason", ["compute capability 8.0", "not installed", "C compiler"])
def test_without_triton_auto_announces_the_reference(machine, llama, monkeypatch, reason):
    with monkeypatch.context() as patch:
        if reason == "not installed":
            patch.setitem(sys.modules, "triton", None)
        elif reason == "C compiler":
            patch.setattr(triton.runtime.driver.active, "get_current_target", lambda: 1 / 0)
        else:
            machine.capability = (7, 5)
        info = load(llama, attention="auto", dtype="auto").info
        assert (info.backend, info.depth) == ("reference", 1) and reason in info.notices[0]
        with pytest.raises(StartError, match=reason):
            load(llama, attention="triton")


def pool_bytes(llama, share, **settings):
    def allocate(num_bytes):
        return torch.empty(num_bytes, dtype=torch.uint8, device=device.DEVICE)

    kv = {"memory": "auto", "gpu_memory_utilization": 0.75}
    return load(llama, kv=kv, share=share, allocate=allocate, max_batch=1, **settings).pool.nbytes


def test_workers_that_share_a_gpu_get_equal_pools_in_any_order(machine, llama):
    first = pool_bytes(llama, 0.5)
    assert first == 3 * GIB - machine.reserved - machine.step_bytes - GIB
    machine.others = 3 * GIB
    assert pool_bytes(llama, 0.5) == first


def test_the_pool_leaves_room_for_every_graph(machine, llama, monkeypatch):
    monkeypatch.setattr(graphs, "_MIXED_TOKENS", (2,))
    monkeypatch.setattr(graphs, "_LENGTHS", (64, 128))
    without = pool_bytes(llama, 1.0)
    gc.collect()
    machine.graph_bytes, machine.graph_driver_bytes = 400 * MIB, 100 * MIB  # torch sees only the first
    assert without - pool_bytes(llama, 1.0) == 3 * 500 * MIB


def test_flash_attn_4_meets_short_chunks_and_long_at_the_start_and_has_a_cache(machine, llama, tmp_path, monkeypatch):
    """test_real_libraries.py shows that these are all the kinds of batch."""
    monkeypatch.setattr(os, "environ", {name: text for name, text in os.environ.items() if "FLASH" not in name})
    machine.install("flash-attn-4", tmp_path)
    library, met = sys.modules["flash_attn.cute"], set()

    def note(queries, *args, attend=library.flash_attn_varlen_func, **options):
        met.add((len(options["page_table"]), len(queries)))
        return attend(queries, *args, **options)

    library.flash_attn_varlen_func = note
    load(llama, attention="flash-attn-4", chunk_tokens=5)
    assert met >= {(num_rows, num_tokens) for num_rows in (1, 2) for num_tokens in (2, 3, 5, 6)}
    assert os.environ["FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED"] == "1"
    assert os.environ["FLASH_ATTENTION_CUTE_DSL_CACHE_DIR"].startswith(str(device.cache_folder()))


def test_the_pool_yields_to_another_program_or_says_what_is_lacking(machine, llama):
    machine.others = 5 * GIB
    assert pool_bytes(llama, 1.0) == GIB // 2
    with pytest.raises(StartError, match=r"run fewer workers on it.* needs 1\.0 GiB more"):
        pool_bytes(llama, 0.25)


def test_the_pool_leaves_room_for_the_link_to_every_possible_peer(machine, llama):
    alone = pool_bytes(llama, 1.0, workers=1)
    assert alone - pool_bytes(llama, 1.0, workers=2) == 2 * 64 * MIB + 128 * MIB
    assert alone - pool_bytes(llama, 1.0, workers={"min": 1, "max": 8}) == 2 * 64 * MIB + 7 * 128 * MIB
    assert pool_bytes(llama, 0.5, workers=2) == pool_bytes(llama, 0.5)  # on one GPU there is no communicator


@pytest.mark.parametrize(
    ("settings", "share", "others", "limit_mib"),
    [
        ({"kv": {"gpu_memory_utilization": 0.4}}, 1.0, 0, 4096 - 512),
        ({"kv": {"memory": "1MiB", "gpu_memory_utilization": 0.4}}, 1.0, 0, 8192 - 512),
        ({"kv": {"memory": "1MiB"}, "workers": 2}, 0.5, 0, 4096 - 512),
        ({"kv": {"memory": "1MiB"}, "workers": 4}, 1.0, 0, 8192 - 512 - 3 * 128),
        ({"kv": {"memory": "1MiB"}, "workers": 4}, 1.0, 5 * GIB, 3072 - 3 * 128),
        ({"kv": {"memory": "1MiB"}, "workers": 4}, 1.0, 7 * GIB, 1024 + 2 * 64),
    ],
    ids=["auto", "kv.memory", "a neighbour", "peers", "another program", "never below what it needs"],
)
def test_a_rank_runs_its_largest_step_after_the_captures_and_is_then_limited(
    machine, llama, monkeypatch, settings, share, others, limit_mib
):
    log, new_graph, launch = [], machine.CUDAGraph, ModelRunner.launch
    machine.others = others
    monkeypatch.setattr(machine, "CUDAGraph", lambda: log.append("capture") or new_graph())
    monkeypatch.setattr(machine, "set_per_process_memory_fraction", log.append, raising=False)
    monkeypatch.setattr(ModelRunner, "launch", lambda runner, plan: log.append(plan) or launch(runner, plan))
    monkeypatch.setattr(rank, "PoolMemory", lambda device: PoolMemory("cpu"))
    config = Config(model="tiny", dtype="float16", max_batch=1, chunk_tokens=2, attention="triton", **settings)
    location = rank.RankLocation(0, "node", "127.0.0.1")
    loaded = rank.load_rank(on_cpu.opened(llama), config, Placement("cuda", 1, share, None), location, None)
    loaded._leader.close()

    trial = next(each for each in log if each != "capture")
    *_, last_capture, step, fraction = log
    assert (last_capture, step) == ("capture", trial)
    assert type(fraction) is float and fraction * machine.total == limit_mib * MIB
    assert not loaded._leader._runner.pool[0].any()


@pytest.mark.gpu
def test_a_pool_sized_by_profiling_leaves_room_for_a_full_step(real_gpu, llama):
    runner = load(llama, kv={"memory": "auto"}, share=0.5, max_batch="auto", chunk_tokens="auto")
    rows = [Row(0, 0, (1,) * 8, (block,), SampleRequest(Sampling(temperature=1.0, top_k=5), 0)) for block in range(256)]
    runner.launch(StepPlan(tuple(rows)))
    assert all(result.token_id is not None for result in runner.collect())
    assert runner.pool.nbytes < torch.cuda.max_memory_reserved() < 0.45 * torch.cuda.mem_get_info()[1]


@pytest.mark.parametrize("name", ["flash-attn", "flash-attn-4"])
def test_only_triton_reads_quantized_blocks(machine, llama, tmp_path, name):
    machine.install(name, tmp_path)
    attention, (notice,) = chosen("auto", "float16", 64, None, "int8")
    assert attention.name == "triton" and "cannot read blocks of kv.dtype int8" in notice
    with pytest.raises(StartError, match=f"attention is {name}, but it cannot read blocks of kv.dtype fp8"):
        load(llama, attention=name, kv={"dtype": "fp8"})
