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
from .spec import Checkpoint
from .tensors import TensorSpec

_NUM_DOWNLOADS = 4


def fetch_weights(checkpoint: Checkpoint) -> Path:
    """The folder on this node that holds the weights, downloaded if need be. Many processes may call it at once."""
    files = ModelFiles(checkpoint.name, checkpoint.revision, checkpoint.folder)
    names = list(checkpoint.weight_files)
    if _has_index(checkpoint):
        names.append(INDEX)
    with ThreadPoolExecutor(_NUM_DOWNLOADS) as downloads:
        paths = list(downloads.map(files.require, names))
    return paths[-1].parent  # the index may name files in folders below its own


class WeightReader:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, rank: int = 0, num_ranks: int = 1) -> None:
        self._checkpoint = checkpoint
        self._dtype = dtype
        self._rank = rank
        self._num_ranks = num_ranks
        self._folder = fetch_weights(checkpoint)
        self._file_of_tensor = self._list_tensors()
        table = checkpoint.spec.tensors
        self._stored_names = {table.own_name(name): name for name in self._file_of_tensor}
        if unread := table.unread(self._file_of_tensor):
            others = f" and {len(unread) - 1} more tensors" if len(unread) > 1 else ""
            raise StartError(
                f"the weights of {checkpoint.name} have {min(unread)}{others}, for which a {checkpoint.family} model "
                "with this config.json has no use, so kvbaton cannot be sure to run it right"
            )

    def __contains__(self, name: str) -> bool:
        return name in self._stored_names

    def read(self, tensor: TensorSpec, dtype: torch.dtype | None = None) -> Tensor:
        """This rank's slice of a tensor, in memory of its own. That of experts has them along a new first axis."""
        if tensor.otherwise is not None and tensor.name_of(0) not in self and tensor.otherwise.name in self:
            tensor = tensor.otherwise
        slices = tensor.slices(self._rank, self._num_ranks)
        shape = [part.stop - part.start for part in slices]
        parts = torch.empty(tensor.num_experts or 1, *shape, dtype=dtype or self._dtype)
        for expert, part in enumerate(parts):
            with self._mapped(tensor, expert) as whole:
                part.copy_(whole[slices])
        return parts[0] if tensor.num_experts is None else parts

    def identity(self) -> str:
        """A name that changes whenever the weights do. A hub commit already names their content."""
        if self._checkpoint.revision is not None:
            return self._checkpoint.revision
        with ThreadPoolExecutor() as hashers:
            return " ".join(hashers.map(self._digest, self._checkpoint.weight_files))

    @contextmanager
    def _mapped(self, tensor: TensorSpec, expert: int) -> Iterator[Tensor]:
        """The file is mapped anew for each tensor, so that the pages already read do not stay resident."""
        if tensor.name_of(expert) not in self:
            raise StartError(f"the weights of {self._checkpoint.name} lack {tensor.name_of(expert)}")
        name = self._stored_names[tensor.name_of(expert)]
        with self._open(self._file_of_tensor[name]) as file:
            stored = file.get_tensor(name)
            if stored.shape != tensor.stored_shape:
                raise StartError(
                    f"{name} has the shape {tuple(stored.shape)}, but config.json implies {tensor.stored_shape}"
                )
            if not stored.is_floating_point() or stored.itemsize < 2:
                raise StartError(f"{name} is {stored.dtype}, and kvbaton does not implement quantized weights")
            yield _find_within(stored, tensor, expert)

    def _list_tensors(self) -> dict[str, str]:
        if _has_index(self._checkpoint):
            return read_index(self._folder / INDEX)
        with self._open(WEIGHTS) as file:
            return dict.fromkeys(file.keys(), WEIGHTS)

    def _digest(self, file_name: str) -> str:
        with (self._folder / file_name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @contextmanager
    def _open(self, file_name: str) -> Iterator[Any]:
        try:
            with safe_open(self._folder / file_name, framework="pt") as file:
                yield file
        except (SafetensorError, OSError) as error:
            raise StartError(f"{self._folder / file_name} cannot be read: {error}") from error


def _find_within(stored: Tensor, tensor: TensorSpec, expert: int) -> Tensor:
    if tensor.is_stacked:
        stored = stored[expert]
    if tensor.transposed:
        stored = stored.T
    if tensor.rows is not None:
        first, length, period = tensor.rows
        stored = torch.unflatten(stored, 0, (-1, period))[:, first : first + length].flatten(0, 1)
    return stored


def _has_index(checkpoint: Checkpoint) -> bool:
    return checkpoint.weight_files != (WEIGHTS,)
