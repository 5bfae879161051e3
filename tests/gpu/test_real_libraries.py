"""flash-attn-4 and cuda-bindings themselves, as far as they go with no GPU. libraries.txt says where they come from."""

import gc
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kvbaton.engine.backends.cuda.weight_memory import SharedWeights

from .driver_standin import Driver

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def libraries():
    if "GPU_LIBRARIES" not in os.environ:
        pytest.skip("needs GPU_LIBRARIES, the folder that `make test-slow` installs them in")
    return Path(os.environ["GPU_LIBRARIES"]).resolve()


@pytest.fixture(scope="module")
def flash(libraries, tmp_path_factory):
    folder = tmp_path_factory.mktemp("flash")
    script = f"""if True:
        import json, pathlib, site
        site.addsitedir({str(libraries)!r})
        from tests.gpu.real_flash import report
        pathlib.Path({str(folder / "report")!r}).write_text(json.dumps(report()))
    """
    environment = {name: value for name, value in os.environ.items() if not name.startswith("FLASH_ATTENTION")}
    environment |= {"XDG_CACHE_HOME": str(folder), "CUTE_DSL_ARCH": "sm_80"}
    command = [sys.executable, "-c", script]
    root = Path(__file__).parents[2]
    ran = subprocess.run(command, cwd=root, env=environment, text=True, capture_output=True, check=False)
    assert ran.returncode == 0, ran.stderr[-5000:]
    return json.loads((folder / "report").read_text())


def test_serving_selects_only_the_flash_attn_4_kernels_that_were_warmed(flash):
    assert {case: num_cold for case, (_, num_cold) in flash["variants"].items() if num_cold} == {}
    num_warmed = [flash["variants"][f"sm_{capability}"][0] for capability in (80, 89, 90, 100, 120)]
    assert num_warmed == [1, 1, 1, 3, 1]


def test_flash_attn_4_compiles_for_each_card_and_keeps_its_kernels_on_disk(flash):
    assert [len(tiles) for tiles in flash["key_tiles"].values()] == [1, 1, 1, 3, 1]
    assert flash["num_cached"] == 7


def test_a_block_is_the_tile_of_keys_where_flash_attn_4_can_load_it_by_tma(flash):
    assert {*flash["key_tiles"]["90"], *flash["key_tiles"]["100"]} == {flash["block_size"]}


def test_cuda_bindings_takes_the_calls_that_share_weights(libraries, machine, monkeypatch):
    """It converts a call's arguments, and only then finds that there is no driver. The stand-in then answers."""
    if torch.cuda.is_available():
        pytest.skip("the calls would reach a driver")
    monkeypatch.syspath_prepend(libraries)
    real, called = importlib.import_module("cuda.bindings.driver"), set()
    standin = Driver(real)

    class Both:
        def __getattr__(self, name):
            def call(*arguments):
                with pytest.raises(RuntimeError, match="driver"):
                    getattr(real, name)(*arguments)
                called.add(name)
                return getattr(standin, name)(*arguments)

            return call if name.startswith("cu") else getattr(real, name)

    standin.install(monkeypatch, module=Both())
    offered = []
    for _ in range(2):
        weights = SharedWeights(offered)
        assert weights.keep(torch.arange(5)).tolist() == [0, 1, 2, 3, 4] and weights.notices == ()
        weights.offer()
    del weights
    gc.collect()
    assert called == {name for name in vars(Driver) if name.startswith("cu")}
