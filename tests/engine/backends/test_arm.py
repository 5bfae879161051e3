"""The products of ARM's kernels, cross-compiled and run under qemu-user, with and without its dot product."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from kvbaton.engine.backends import cpu
from kvbaton.engine.backends.base import Weight
from kvbaton.engine.backends.cpu.ops import Kind, pack_op
from kvbaton.engine.backends.cpu.packing import Packer
from kvbaton.engine.backends.cpu.weight_memory import PrivateWeights
from kvbaton.engine.model.formats import Format
from tests.coded import ARRANGEMENTS, random_coded

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
pytestmark = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)), reason=f"needs {COMPILER} and {EMULATOR}"
)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("arm") / "one_product"
    flags = ["-std=c++17", "-O2", "-static", "-pthread", "-ffp-contract=off", f"-I{Path(cpu.__file__).parent}/native"]
    subprocess.run([COMPILER, *flags, Path(__file__).with_name("one_product.cpp"), "-o", path], check=True)
    return path


@pytest.mark.parametrize("format", [None, *Format])
def test_products(program, format):
    coded, weights = random_coded(format or Format.INT8, ARRANGEMENTS["a short last group"])
    matrix = Packer(4, PrivateWeights()).pack(Weight(coded if format else weights.bfloat16()), gated=False)
    x = torch.randn(11, weights.shape[1], generator=torch.Generator().manual_seed(0))
    expected = x @ weights.T
    arrays = [pack_op(Kind.LINEAR, x, expected, matrix=matrix), matrix.panels.numpy().tobytes(), x.numpy().tobytes()]
    message = b"".join(len(array).to_bytes(8, "little") + array for array in arrays)

    plain, with_dot = (
        subprocess.run([EMULATOR, "-cpu", model, program], input=message, capture_output=True, check=False)
        for model in ("cortex-a72", "neoverse-n1")
    )
    assert (plain.returncode, with_dot.returncode) == (0, 1)
    assert plain.stdout == with_dot.stdout
    found = torch.frombuffer(bytearray(plain.stdout), dtype=torch.float32).view_as(expected)
    assert (found - expected).norm() < 0.01 * expected.norm()
