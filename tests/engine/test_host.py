"""A container's limits are what sizes pools, tiers, threads and estimates."""

import json
import os

import psutil
import pytest
import torch

from kvbaton import StartError
from kvbaton.cli import main
from kvbaton.engine import host
from kvbaton.engine.config import Config
from kvbaton.transfer.tiers.rank_tiers import open_stores

from .harness import load

LIMIT = 8 << 20


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def write(own, files):
        (tmp_path / "own").write_text(own)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host, "_CGROUP_ROOT", tmp_path)
    return write


@pytest.fixture
def container(cgroups):
    cgroups("0::/\n", {"memory.max": LIMIT})


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/\n", {"memory.max": LIMIT}),
        ("0::/pod/app\n", {"pod/memory.max": LIMIT, "pod/app/memory.max": "max"}),
        ("0::/pod/app\n", {"pod/memory.max": 2 * LIMIT, "pod/app/memory.max": LIMIT}),
        ("4:memory:/docker/1f\n1:cpu:/\n0::/\n", {"memory/memory.limit_in_bytes": LIMIT}),
        ("4:cpu,memory:/job\n", {"memory/job/memory.limit_in_bytes": LIMIT}),
    ],
)
def test_the_tightest_limit_counts(cgroups, own, files):
    cgroups(own, files)
    assert host.memory_bytes() == LIMIT


def test_without_a_limit_it_is_the_machines_memory(cgroups):
    assert host.memory_bytes() == psutil.virtual_memory().total
    cgroups("4:memory:/\n0::/\n", {"memory.max": "max", "memory/memory.limit_in_bytes": 2**63 - 4096})
    assert host.memory_bytes() == psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("own", "files", "num_allowed", "num_cores"),
    [
        ("0::/\n", {"cpu.max": "max 100000"}, 64, 16),
        ("0::/\n", {"cpu.max": "max 100000"}, 3, 3),
        ("0::/\n", {"cpu.max": "450000 100000"}, 64, 4),
        ("0::/\n", {"cpu.max": "50000 100000"}, 64, 1),
        ("0::/pod/app\n", {"pod/cpu.max": "100000 50000", "pod/app/cpu.max": "800000 100000"}, 64, 2),
        ("2:cpu,cpuacct:/job\n", {"cpu/job/cpu.cfs_quota_us": 600000, "cpu/job/cpu.cfs_period_us": 100000}, 64, 6),
        ("2:cpu,cpuacct:/\n", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64, 16),
    ],
)
def test_cores_are_limited_by_quotas_and_affinity(cgroups, monkeypatch, own, files, num_allowed, num_cores):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(num_allowed)), raising=False)
    cgroups(own, files)
    assert host.num_cores() == num_cores


def test_the_default_pool_is_a_share_of_the_limit(container, llama):
    assert 0 < load(llama, None, memory="auto").pool.nbytes <= LIMIT // 8


def test_a_host_tier_over_the_limit_is_refused(container):
    config = Config.parse({"model": "tiny", "kv": {"host_memory": 2 * LIMIT}})
    with pytest.raises(StartError, match=f"only {LIMIT:,}"):
        open_stores(config, torch.zeros(4, 64, dtype=torch.uint8), b"", 0, 0, None)


def test_size_goes_by_the_limit(container, llama, capsys):
    main(["size", str(llama), "--json"])
    assert 0 < json.loads(capsys.readouterr().out)["pool_bytes"] <= LIMIT // 8
