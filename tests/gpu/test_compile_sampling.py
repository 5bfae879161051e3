"""The sampler's kernels compile for real GPUs, from the very arguments that it launches them with."""

from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from kvbaton.engine.request import Sampling
from kvbaton.engine.sampling import kernels
from kvbaton.engine.sampling.sampler import Sampler
from kvbaton.engine.step import SampleRequest

from .standins import Machine

pytestmark = pytest.mark.slow

SAMPLINGS = [Sampling(), Sampling(temperature=1.0, top_p=0.5, presence_penalty=1.0), Sampling(allowed_ids=(1, 2))]


@pytest.mark.parametrize(
    ("capability", "vocab_size"), [(80, 128_256), (89, 49_155), (90, 128_256), (100, 262_144), (120, 272)]
)
def test_all_that_any_step_needs_is_compiled_at_the_start(monkeypatch, capability, vocab_size):
    Machine(monkeypatch)
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    compiled = set()
    for kernel in (kernels._edit, kernels._pick):

        def build(*args, warmup, run=kernel.run, **kwargs):
            compiled.add(run(*args, warmup=True, **kwargs))

        monkeypatch.setitem(vars(kernel), "run", build)

    sampler = Sampler("", vocab_size, frozenset(), rows_on_card=16)
    assert len(compiled) == 2
    for num_rows in (1, 3, 16):
        requests = [(row, SampleRequest(SAMPLINGS[row % 3], 0)) for row in range(num_rows)]
        sampler.sample(torch.empty(num_rows, vocab_size), requests)
    assert len(compiled) == 2
    for kernel in compiled:
        assert kernel.asm["cubin"] and kernel.metadata.shared <= 48 << 10
