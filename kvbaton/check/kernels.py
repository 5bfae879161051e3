"""Compares a model's logits on each backend that the machine has with the reference's, for each number format."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ..engine.backends.cuda.attention import DISAGREES
from ..engine.model.spec import Checkpoint
from ..engine.runtime.load import vector_paths
from ..engine.runtime.runner import ModelRunner
from ..engine.step import BlockId, Row, SequenceId, StepPlan
from .models import Device, load
from .result import Check, CheckError

_TOLERANCE = 0.08
_NUM_TOKENS = 64
_FORMATS: dict[str, dict[str, Any]] = {
    "16 bits": {},
    "int8 weights": {"quantization": "int8"},
    "int4 weights": {"quantization": "int4"},
    "fp8 weights": {"quantization": "fp8"},
    "int8 KV": {"kv": {"dtype": "int8"}},
}


def kernel_checks(checkpoint: Checkpoint, device: Device) -> Iterator[Check]:
    paths: list[str | None] = [*vector_paths()] if device == "cpu" else []
    for path in paths or [None]:
        for name, settings in _FORMATS.items():
            yield Check(f"{path or device}, {name}", partial(_compare, checkpoint, device, path, settings))
    if device == "cuda":
        yield Check("cuda, batch_invariant", partial(_compare, checkpoint, device, None, {"batch_invariant": True}))


def _compare(checkpoint: Checkpoint, device: Device, vector_path: str | None, settings: dict[str, Any]) -> str:
    """On a GPU, loading has already compared each kernel and a graph's replay."""
    runner = load(checkpoint, device, vector_path, chunk_tokens=_NUM_TOKENS, **settings)
    notices = "; ".join(runner.info.notices)
    if runner.info.backend == "reference" or DISAGREES in notices:
        raise CheckError(notices)
    found = _logits(runner)
    expected = _logits(load(checkpoint, "cpu", None, quantization=settings.get("quantization", "auto")))
    error = ((found - expected).norm() / expected.norm()).item()
    outcome = f"{runner.info.backend} differs from the reference by {error:.1%}"
    if not error <= _TOLERANCE:
        raise CheckError(outcome)
    return outcome


def _logits(runner: ModelRunner) -> torch.Tensor:
    """After a prompt, and after one more token."""
    *prompt, last = range(_NUM_TOKENS)
    table = tuple(map(BlockId, range(_NUM_TOKENS)))
    rows = [Row(SequenceId(0), 0, tuple(prompt), table), Row(SequenceId(0), len(prompt), (last,), table)]
    return torch.cat([runner.logits(StepPlan((row,))) for row in rows]).cpu()
