import importlib.metadata
import importlib.util

import pytest
import torch

from kvbaton.engine.backends.cuda import device, graphs
from kvbaton.engine.runtime import proof, tuning
from kvbaton.engine.sampling import proof as sampling_proof
from tests.checkpoints import tiny_checkpoint

# Triton has no build for macOS.
collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(autouse=True)
def restore_torch_threads():
    """Loading a runner sets them for the whole process."""
    num_threads = torch.get_num_threads()
    yield
    torch.set_num_threads(num_threads)


@pytest.fixture
def machine(monkeypatch, request):
    from .standins import Machine

    # Each capture is an interpreted step, so only the tests of mixed graphs ask for those.
    monkeypatch.setattr(graphs, "_MIXED_TOKENS", ())
    # The same goes for the proof at start-up.
    if "proving" not in request.fixturenames:
        monkeypatch.setattr(proof, "wrong_operations", lambda *_: {})
        monkeypatch.setattr(proof, "replays_agree", lambda *_: True)
    if "proving_sampling" not in request.fixturenames:
        monkeypatch.setattr(sampling_proof, "card_fault", lambda *_: None)
    if "tuning_tiles" not in request.fixturenames:
        monkeypatch.setattr(tuning, "choose_tiles", lambda *_: None)
    machine = Machine(monkeypatch)
    with machine.interpreting():
        yield machine


@pytest.fixture
def proving(monkeypatch):
    """Lets a start on the stand-in prove itself, with a short prompt."""
    monkeypatch.setattr(proof, "PROMPT_TOKENS", 5)


@pytest.fixture
def proving_sampling():
    """Lets a start on the stand-in prove its sampler."""


@pytest.fixture
def tuning_tiles(monkeypatch, tmp_path):
    """Lets a start on the stand-in choose its tiles, with an empty cache."""
    monkeypatch.setattr(device, "cache_folder", lambda: tmp_path / "cache")


@pytest.fixture
def real_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if not device.is_ampere_or_newer():
        pytest.skip("needs compute capability 8.0 or more")
    yield
    torch.cuda.synchronize()  # a kernel's fault is to fail its own test


@pytest.fixture(params=["machine", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def gpu(request):
    """Runs a test on the stand-in, which it returns, and on a real GPU, for which it returns None."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["triton", "flash-attn", "flash-attn-4"])
def attention(request, gpu, tmp_path_factory):
    if request.param != "triton" and gpu is not None:
        gpu.install(request.param, tmp_path_factory.mktemp("site"))
    elif request.param != "triton":
        try:
            importlib.metadata.version(request.param)
        except importlib.metadata.PackageNotFoundError:
            pytest.skip(f"needs {request.param}")
    return request.param
