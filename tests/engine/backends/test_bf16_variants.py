"""The two variants of `avx512_bf16` give the same bits, whatever the numbers. Only a NaN's payload may differ."""

import importlib.util
import shutil

import numpy as np
import pytest
import torch

from kvbaton.engine.backends.base import Weight
from kvbaton.engine.backends.cpu.ops import AttentionShape, Kind, KvLayer, pack_op
from kvbaton.engine.backends.cpu.packing import Packer
from kvbaton.engine.backends.cpu.weight_memory import PrivateWeights
from tests.engine.harness import NATIVE

PATH = "avx512_bf16"
pytestmark = pytest.mark.skipif(PATH not in NATIVE, reason="needs AVX-512-BF16")

# Ranges of binary exponents. Below -126 a number is subnormal, and above 127 infinite.
ORDINARY, SMALL, TINY, HUGE, ANY = (-3, 1), (-68, -58), (-135, -120), (120, 129), (-150, 129)


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    """A module picks its variant as it loads, so each is a copy of the library."""
    installed = importlib.util.find_spec("kvbaton.engine.backends.cpu._native").origin
    modules = []
    for variant in ("dot", "fused"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KVBATON_BF16_VARIANT", variant)
            copy = shutil.copy(installed, tmp_path_factory.mktemp(variant))
            modules.append(importlib.util.module_from_spec(importlib.util.spec_from_file_location("_native", copy)))
    return modules


def numbers(rng, exponents, *shape):
    """Floats of ten significant bits, so that many lie halfway between two bfloat16."""
    significands = rng.choice([-1, 1], shape) * rng.integers(512, 1024, shape) / 512
    return torch.from_numpy(np.ldexp(significands, rng.integers(*exponents, shape))).float()


def assert_same_bits(one, other):
    assert one.isfinite().any()
    assert torch.equal(one.isnan(), other.isnan())
    assert torch.equal(one.view(torch.int32)[~one.isnan()], other.view(torch.int32)[~one.isnan()])


@pytest.mark.parametrize("kind", [Kind.LINEAR, Kind.ADD_LINEAR, Kind.GATED_LINEAR])
@pytest.mark.parametrize(
    ("inputs", "weights"),
    [(ORDINARY, ORDINARY), (SMALL, SMALL), (TINY, ORDINARY), (ORDINARY, TINY), (TINY, HUGE), (HUGE, TINY), (ANY, ANY)],
)
def test_products(variants, kind, inputs, weights):
    rng = np.random.default_rng(0)
    gated = kind == Kind.GATED_LINEAR
    matrix = Packer(16, PrivateWeights()).pack(Weight(numbers(rng, weights, 256, 6).bfloat16(), None), gated)
    x = numbers(rng, inputs, 101, 6)
    x[0, 0], x[1, 1] = torch.nan, torch.inf
    residual = numbers(rng, TINY, 101, matrix.num_outputs)  # which must not be flushed
    outs = [residual.clone() for _ in variants]
    for native, out in zip(variants, outs, strict=True):
        native.run(native.create(PATH, 2), pack_op(kind, x, out, matrix=matrix), len(x))
    assert_same_bits(*outs)
    assert torch.tensor(1e-40) * 2 > 0  # the calling thread has its subnormals back


@pytest.mark.parametrize("queries", [ORDINARY, (2, 6), TINY, (100, 126)])
@pytest.mark.parametrize("kv", [ORDINARY, SMALL, TINY, (-130, 3)])
def test_attention(variants, queries, kv):
    rng = np.random.default_rng(0)
    pool = numbers(rng, kv, 20, 2 * 32 * 32).bfloat16()
    x = numbers(rng, queries, 640, 3 * 32)
    positions = np.arange(640, dtype=np.int32)
    layer = KvLayer(AttentionShape(num_heads=3, num_kv_heads=1, head_dim=32, window=640, score_divisor=32**0.5))
    outs = [torch.empty_like(x) for _ in variants]
    for native, out in zip(variants, outs, strict=True):
        engine = native.create(PATH, 2)
        native.add_rope(engine, np.ones(16, np.float32), 1.0)
        native.attach(engine, pool.data_ptr(), len(pool), pool[0].nbytes, 32)
        native.prepare(
            engine, positions, positions, np.array([0, 640], np.int32), positions[:20], positions, b"", b"", 1
        )
        native.run(engine, pack_op(Kind.ATTEND, x, out, layer=layer), len(x))
    assert_same_bits(*outs)
