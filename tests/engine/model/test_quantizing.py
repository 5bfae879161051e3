"""Whole models that are quantized as they load."""

from dataclasses import replace

import pytest
import torch

from kvbaton.engine.errors import StartError
from kvbaton.engine.model.formats import Format, Scheme
from tests.engine.harness import NATIVE, load, logits, opened, oracle, prompt
from tests.families import FAMILIES

TOKENS = prompt(40)
QUANTIZATIONS = ("int8", "int4", "fp8")


def error(found, wanted):
    """The median, as rounding turns some choices of experts."""
    return ((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_in_int8(saved, family):
    wanted = oracle(saved(family), TOKENS, attention="eager")
    for path in [None, *NATIVE[:1]]:  # these models are made to magnify any error
        assert error(logits(load(saved(family), path, quantization="int8"), TOKENS), wanted) < 0.2


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
@pytest.mark.parametrize("quantization", QUANTIZATIONS)
@pytest.mark.parametrize("path", NATIVE)
def test_the_native_kernels_follow_the_reference_and_keep_their_bits(saved, family, quantization, path):
    whole = logits(load(saved(family), path, quantization=quantization), TOKENS)
    assert error(whole, logits(load(saved(family), None, quantization=quantization), TOKENS)) < 0.03
    for chunk, threads in [(1, 2), (13, 3)]:
        runner = load(saved(family), path, quantization=quantization, threads=threads)
        assert torch.equal(logits(runner, TOKENS, chunk=chunk), whole)


def test_each_format_has_its_own_fingerprint_and_name(saved):
    infos = [load(saved("llama"), None, quantization=name).info for name in ("auto", *QUANTIZATIONS)]
    assert len({info.fingerprint for info in infos}) == 4
    assert [info.weights for info in infos] == ["float32", "int8 (at load)", "int4 (at load)", "fp8 (at load)"]


def test_a_quantized_checkpoint_is_not_quantized_again(saved):
    spec = replace(opened(saved("llama")).spec, scheme=Scheme("awq", Format.INT4, (128,)))
    assert spec.quantized("int4") == spec.quantized("auto") == spec
    with pytest.raises(StartError, match=r"quantization is int8, .* already int4 \(awq\)"):
        spec.quantized("int8")
