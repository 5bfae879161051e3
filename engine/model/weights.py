"""Reads one rank's share of the weights, a tensor at a time, checking that each is there and has the right shape."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import StartError
from .files import INDEX, WEIGHTS, ModelFiles, read_index
from .spec import Checkpoint, ModelSpec

# The axes of each module's weight. A bias has the first axis. An axis that `ModelSpec.shard` shrinks is split.
_AXES = {
    "embed_tokens": ("vocab", "hidden"),
    "input_layernorm": ("hidden",),
    "q_proj": ("queries", "hidden"),
    "k_proj": ("keys", "hidden"),
    "v_proj": ("keys", "hidden"),
    "q_norm": ("head",),
    "k_norm": ("head",),
    "o_proj": ("hidden", "queries"),
    "post_attention_layernorm": ("hidden",),
    "gate_proj": ("mlp", "hidden"),
    "up_proj": ("mlp", "hidden"),
    "down_proj": ("hidden", "mlp"),
    "norm": ("hidden",),
    "lm_head": ("vocab", "hidden"),
}
_NUM_DOWNLOADS = 4


def _sizes(spec: ModelSpec) -> dict[str, int]:
    return {
        "vocab": spec.vocab_size,
        "hidden": spec.hidden_size,
        "head": spec.head_dim,
        "queries": spec.num_heads * spec.head_dim,
        "keys": spec.num_kv_heads * spec.head_dim,
        "mlp": spec.intermediate_size,
    }


def fetch_weights(checkpoint: Checkpoint) -> Path:
    """The folder on this node that holds the weights, downloaded if need be. Many processes may call it at once."""
    files = ModelFiles(checkpoint.name, checkpoint.revision, checkpoint.folder)
    names = checkpoint.weight_files + (() if checkpoint.weight_files == (WEIGHTS,) else (INDEX,))
    with ThreadPoolExecutor(_NUM_DOWNLOADS) as downloads:
        return list(downloads.map(files.require, names))[-1].parent


class Weights:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, rank: int = 0, num_ranks: int = 1) -> None:
        self._checkpoint, self._dtype = checkpoint, dtype
        self.rank, self._num_ranks = rank, num_ranks
        self._whole, self._part = _sizes(checkpoint.spec), _sizes(checkpoint.spec.shard(num_ranks))
        self._folder = fetch_weights(checkpoint)
        if checkpoint.weight_files == (WEIGHTS,):
            with self._open(WEIGHTS) as file:
                self._files = dict.fromkeys(file.keys(), WEIGHTS)
        else:
            self._files = read_index(self._folder / INDEX)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str) -> Tensor:
        """This rank's slice of a tensor, in memory of its own."""
        if name not in self:
            raise StartError(f"the weights of {self._checkpoint.name} lack {name}")
        *_, module, kind = name.split(".")
        axes = _AXES[module][:1] if kind == "bias" else _AXES[module]
        # The file is mapped anew for each tensor, so that the pages already read do not stay resident.
        with self._open(self._files[name]) as file:
            stored = file.get_tensor(name)
            shape = tuple(self._whole[axis] for axis in axes)
            if stored.shape != shape:
                raise StartError(f"{name} has the shape {tuple(stored.shape)}, but config.json implies {shape}")
            if not stored.is_floating_point() or stored.itemsize < 2:
                raise StartError(f"{name} is {stored.dtype}, and kvbaton does not implement quantized weights")
            part: Tensor = stored[tuple(map(self._slice, axes))]
            return part.to(self._dtype, copy=True, memory_format=torch.contiguous_format)

    def identity(self) -> str:
        """Changes whenever the weights do. A hub commit already names their content."""
        if self._checkpoint.revision is not None:
            return self._checkpoint.revision
        with ThreadPoolExecutor() as hashers:
            return " ".join(hashers.map(self._digest, self._checkpoint.weight_files))

    def _digest(self, name: str) -> str:
        with (self._folder / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _slice(self, axis: str) -> slice:
        size = self._part[axis]
        index = self.rank * (self._whole[axis] // size) // self._num_ranks  # with few parts, neighbours share one
        return slice(index * size, (index + 1) * size)

    @contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        try:
            with safe_open(self._folder / name, framework="pt") as file:
                yield file
        except (SafetensorError, OSError) as error:
            raise StartError(f"{self._folder / name} cannot be read: {error}") from error
