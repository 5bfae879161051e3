"""Builds one rank's runner: picks the backend, resolves every `auto`, loads the weights and sizes the pool."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import psutil
import torch
from torch import Tensor

from .backends.base import Backend
from .backends.reference import ReferenceBackend
from .config import Config
from .errors import StartError
from .kv.layout import KvLayout
from .model.decoder import Decoder
from .model.spec import Checkpoint, ModelSpec
from .model.weights import Weights
from .placement import Placement
from .runner import ModelRunner
from .sampling import Sampler
from .step import RunnerInfo

__all__ = ["load_runner", "vector_paths"]

_BLOCK_SIZE = 32
_MAX_NATIVE_HEAD_DIM = 256
_MAX_BATCH = {"cpu": 64, "cuda": 256}
_CHUNK_TOKENS = {"cpu": 256, "cuda": 2048}
_CPU_MEMORY_SHARE = 0.125  # of the machine's memory, for the pools of all its workers


def vector_paths() -> list[str]:
    """The paths of the native CPU kernels that this machine can run, best first. Empty if they are not built."""
    try:
        from .backends.cpu import _native
    except ImportError:
        return []
    return list(_native.paths())


def load_runner(
    checkpoint: Checkpoint, config: Config, placement: Placement, allocate: Callable[[int], Tensor]
) -> ModelRunner:
    """`allocate` returns that many zeroed, page-aligned bytes on the device. A group's ranks must all call at once."""
    if (config.max_model_len or 0) > checkpoint.spec.max_positions:
        raise StartError(
            f"max_model_len is {config.max_model_len}, but {checkpoint.name} has only "
            f"{checkpoint.spec.max_positions} positions"
        )
    rank, num_ranks = (placement.group.rank, placement.group.size) if placement.group else (0, 1)
    spec = checkpoint.spec.shard(num_ranks)
    layout = KvLayout(spec, _dtype(spec, config, placement), config.kv.block_size or _BLOCK_SIZE)
    backend, notices = _backend(checkpoint, layout, placement)
    weights = Weights(checkpoint, getattr(torch, layout.dtype), rank, num_ranks)
    decoder = Decoder(spec, weights, backend)

    max_batch = config.max_batch or _MAX_BATCH[placement.device]
    num_blocks = _num_blocks(layout, config, placement, max_batch)
    pool = allocate(num_blocks * layout.block_bytes)[: num_blocks * layout.block_bytes].view(num_blocks, -1)
    # Only rank 0's fingerprint is used, so the others spare themselves a second read of the weights.
    identity = [weights.identity() if rank == 0 else rank, asdict(layout), backend.kv_format, num_ranks]
    info = RunnerInfo(
        backend=backend.name,
        fingerprint=hashlib.sha256(json.dumps(identity).encode()).digest(),
        num_blocks=num_blocks,
        block_size=layout.block_size,
        max_batch=max_batch,
        chunk_tokens=config.chunk_tokens or _CHUNK_TOKENS[placement.device],
        notices=notices,
    )
    sampler = Sampler(checkpoint.tokenizer_json, spec.vocab_size, checkpoint.eos_ids) if rank == 0 else None
    return ModelRunner(decoder, sampler, pool, info)


def _dtype(spec: ModelSpec, config: Config, placement: Placement) -> str:
    if config.dtype != "auto":
        return config.dtype
    if placement.device == "cuda":
        return "float16" if spec.dtype == "float16" else "bfloat16"
    return "bfloat16" if placement.vector_path else "float32"  # torch's bfloat16 is slow on most CPUs


def _backend(
    checkpoint: Checkpoint, layout: KvLayout, placement: Placement
) -> tuple[Backend[Any, Any, Any], tuple[str, ...]]:
    """The backend, and what the user should be told about it."""
    path = placement.vector_path
    if placement.device != "cpu":
        reason = f"there are no kernels for {placement.device}"
    elif layout.dtype != "bfloat16" and path is not None:
        reason = f"the native kernels need dtype bfloat16, not {layout.dtype}"
    elif path is None:
        reason = "the native kernels are not built on every node (reinstall kvbaton with a C++ compiler at hand)"
    elif layout.spec.head_dim > _MAX_NATIVE_HEAD_DIM:
        reason = f"the native kernels take a head_dim of at most {_MAX_NATIVE_HEAD_DIM}"
    elif path not in vector_paths():
        raise StartError(
            f"this machine cannot run the vector path {path}; it has {', '.join(vector_paths()) or 'none'}"
        )
    else:
        from .backends.cpu.backend import CpuBackend

        torch.set_num_threads(1)  # torch's idle threads would spin on the cores that the kernels need
        stored = checkpoint.spec.dtype
        notices = () if stored == layout.dtype else (f"the {stored} weights of {checkpoint.name} run in bfloat16",)
        return CpuBackend(layout, path, placement.num_threads, placement.group), notices
    torch.set_num_threads(placement.num_threads)
    notice = f"running on the slow reference backend, whose tokens may vary with batching: {reason}"
    return ReferenceBackend(layout, placement.device, placement.group), (notice,)


def _num_blocks(layout: KvLayout, config: Config, placement: Placement, max_batch: int) -> int:
    if config.kv.memory is not None:
        return layout.blocks_in(config.kv.memory)
    if placement.device == "cuda":
        share = torch.cuda.mem_get_info()[1] * config.kv.gpu_memory_utilization * placement.memory_share
        num_bytes = int(share) - torch.cuda.memory_reserved()
    else:
        share = psutil.virtual_memory().total * _CPU_MEMORY_SHARE * placement.memory_share
        full_batch = max_batch * layout.blocks_for(layout.spec.max_positions) * layout.block_bytes
        num_bytes = min(int(share), full_batch)
    if placement.group is not None:  # one scheduler hands out the blocks of all ranks
        num_bytes = int(placement.group.all_gather(torch.tensor([num_bytes], device=placement.device)).min())
    return layout.blocks_in(num_bytes)
