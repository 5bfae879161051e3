"""How near the kernels come to what torch gets from the same device. A low share fails no check."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from ..engine import host
from ..engine.runtime.load import vector_paths
from ..engine.runtime.torch_threads import set_torch_threads
from ..engine.step import BlockId, Row, SequenceId, StepPlan
from .models import Device, load, write_llama


class _Sizes(NamedTuple):
    """The weights and the matrices must be far larger than a cache."""

    hidden_size: int
    num_layers: int
    chunk_tokens: int
    side: int  # of the square matrices that find the ceilings


SIZES = {"cpu": _Sizes(1024, 12, 256, 1024), "cuda": _Sizes(4096, 4, 2048, 4096)}


def measure_rates(folder: Path, device: Device) -> str:
    sizes = SIZES[device]
    set_torch_threads(host.num_cores())
    bytes_per_s, flops = ceilings(sizes.side, device)
    checkpoint = write_llama(folder, sizes.hidden_size, sizes.num_layers)
    runner = load(checkpoint, device, next(iter(vector_paths()), None), chunk_tokens=sizes.chunk_tokens)

    def step_seconds(num_tokens: int) -> float:
        row = Row(SequenceId(0), 0, (0,) * num_tokens, tuple(map(BlockId, range(num_tokens))))
        return best_seconds(lambda: runner.logits(StepPlan((row,))), device)

    layer_weights = sum(torch.Size(tensor.shape).numel() for tensor in checkpoint.spec.tensors.layers[0].values())
    decode_share = 2 * layer_weights * sizes.num_layers / step_seconds(1) / bytes_per_s
    prefill_flops = 2 * layer_weights * (sizes.num_layers - 1) * sizes.chunk_tokens  # most of the last layer is skipped
    prefill_share = prefill_flops / step_seconds(sizes.chunk_tokens) / flops
    return (
        f"decode reaches {decode_share:.0%} of {bytes_per_s / 1e9:,.0f} GB/s, "
        f"and prefill {prefill_share:.0%} of {flops / 1e9:,.0f} GFLOP/s"
    )


def ceilings(side: int, device: str) -> tuple[float, float]:
    """Bytes/s of the fastest way to stream memory, and FLOP/s of a large product."""

    def rate(amount: int, work: Callable[[], object]) -> float:
        return 5 * amount / best_seconds(lambda: all(work() is not None for _ in range(5)), device)

    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    tall = torch.randn(64 * side, side, dtype=dtype, device=device)
    left, right = tall[:side], tall[-side:]
    source, target = tall.chunk(2)
    flops = rate(2 * side**3, lambda: left @ right.T)
    ways = (lambda: left[:1] @ tall.T, tall.view(torch.float32).sum, lambda: target.copy_(source))
    return max(rate(tall.nbytes, way) for way in ways), flops


def best_seconds(work: Callable[[], object], device: str) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times[1:])  # the first round warms up
