"""Blocks in an overflow give the bits that they would in the pool."""

import os
from pathlib import Path

import pytest
import torch

from tests.engine.harness import BACKENDS, NATIVE, load, logits, prompt, with_overflow
from tests.families import FAMILIES

TOKENS = prompt(300)  # past one span of the native attention


def check(model, path, tier, block_size=16, **settings):
    expected = logits(load(model, path, block_size=block_size, **settings), TOKENS, chunk=299)
    runner = load(model, path, block_size=block_size, threads=1 if path is None else 2, **settings)
    runner, table = with_overflow(runner, tier, 1, -(-len(TOKENS) // block_size) - 1)
    assert torch.equal(logits(runner, TOKENS, table, chunk=299), expected)


@pytest.mark.parametrize("path", BACKENDS)
@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize(
    ("block_size", "kv_dtype"), [(16, "auto"), (5, "auto"), (272, "auto"), (32, "int4"), (5, "fp8")]
)
def test_any_block_size_and_format(saved, path, tier, block_size, kv_dtype):
    check(saved("llama"), path, tier, block_size, kv={"dtype": kv_dtype})


@pytest.mark.parametrize("path", BACKENDS[:2])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_from_disk(saved, path, family):
    check(saved(family), path, "disk")


@pytest.mark.parametrize("path", NATIVE[:1])
def test_a_disk_that_cannot_be_read_fails_the_step(saved, path):
    runner, table = with_overflow(load(saved("llama"), path), "disk", 1, 20)
    logits(runner, TOKENS[:40], table)
    with Path(os.devnull).open("rb") as empty:
        os.dup2(empty.fileno(), runner.overflow.file.fileno())
    with pytest.raises(RuntimeError, match=r"kv\.disk_path cannot be read: Input/output error"):
        logits(runner, TOKENS[:41], table, start=40)
