"""Quantized matrices: what their numbers mean, and the native products with them."""

import pytest
import torch

from kvbaton.engine.backends.base import Norm, Weight
from kvbaton.engine.backends.coded import Coded, concatenated
from kvbaton.engine.backends.cpu.ops import Kind, pack_op
from kvbaton.engine.backends.cpu.packing import Packer
from kvbaton.engine.backends.cpu.weight_memory import PrivateWeights
from kvbaton.engine.model.formats import Format, Scheme
from kvbaton.engine.model.quantizer import quantize
from tests.coded import ARRANGEMENTS, random_coded
from tests.engine.harness import NATIVE

every_format = pytest.mark.parametrize("format", Format)
every_arrangement = pytest.mark.parametrize("arrangement", ARRANGEMENTS)


def product(path, coded, x, threads=2, norm=None):
    from kvbaton.engine.backends.cpu import _native

    matrix = Packer(_native.paths()[path], PrivateWeights()).pack(Weight(coded), gated=False)
    out = torch.empty(len(x), matrix.num_outputs)
    _native.run(_native.create(path, threads), pack_op(Kind.LINEAR, x, out, matrix=matrix, norm=norm), len(x))
    return out


@every_format
@every_arrangement
def test_widening(format, arrangement):
    coded, weights = random_coded(format, ARRANGEMENTS[arrangement])
    assert torch.equal(coded.widened(torch.float32), weights)


@every_format
@every_arrangement
@pytest.mark.parametrize("path", NATIVE)
def test_products(path, format, arrangement):
    coded, weights = random_coded(format, ARRANGEMENTS[arrangement])
    x = torch.randn(29, weights.shape[1], generator=torch.Generator().manual_seed(0))
    norm = Norm(1 + x[0].abs(), 1e-6)
    expected = torch.rms_norm(x, norm.weight.shape, norm.weight, norm.eps) @ weights.T
    found = product(path, coded, x, norm=norm)
    assert (found - expected).norm() < 0.01 * expected.norm()
    for num_rows in range(1, 14):  # each size of tile
        assert torch.equal(product(path, coded, x[:num_rows], threads=3, norm=norm), found[:num_rows])


@pytest.mark.parametrize("format", [Format.INT8, Format.INT4])
@pytest.mark.parametrize("path", NATIVE)
def test_the_largest_integers_do_not_saturate(path, format):
    top = 2**format.bits - 1
    codes = torch.full((3, 64), top, dtype=torch.uint8)
    coded = Coded.of(format, codes, torch.ones(3, 1), None, torch.zeros(64, dtype=torch.long))
    x = torch.tensor([[127.0], [-127.0]]).repeat(1, 64)
    assert torch.allclose(product(path, coded, x), x[:, :3] * top * 64, rtol=1e-6)


def test_matrices_that_are_not_quantized_alike_are_joined_as_numbers():
    (plain, one), (shuffled, other) = (random_coded(Format.INT4, ARRANGEMENTS[name]) for name in ("even", "shuffled"))
    assert torch.equal(concatenated([plain, plain], torch.float32).widened(torch.float32), torch.cat([one, one]))
    assert torch.equal(concatenated([plain, shuffled, one], torch.float32), torch.cat([one, other, one]))


@pytest.mark.parametrize(("format", "error"), [(Format.INT8, 0.006), (Format.INT4, 0.075), (Format.FP8, 0.027)])
@pytest.mark.parametrize("width", [7, 200, 256])
def test_the_quantizers_error(format, error, width):
    """Rounding to a group's own range costs four bits 0.078."""
    weights = torch.randn(500, width, generator=torch.Generator().manual_seed(0)).bfloat16()
    found = quantize(weights, Scheme.at_load(format)).widened(torch.float32)
    assert (found - weights).norm() < error * weights.float().norm()


@pytest.mark.parametrize("format", [Format.INT8, Format.INT4, Format.FP8])
def test_groups_that_are_constant_or_far_from_zero(format):
    ramp = torch.linspace(0, 1, 128)
    weights = torch.stack([ramp * 0, ramp * 0 + 3, ramp * 0 - 3, 100 + ramp, -100 - ramp, ramp * 1e-20, ramp * 1e20])
    found = quantize(weights, Scheme.at_load(format)).widened(torch.float32)
    assert ((found - weights).abs() <= 0.05 * weights.abs().amax(1, keepdim=True)).all()
