"""Reads one rank's share of the weights, a tensor at a time, checking that each is there and has the right shape.

A quantized module's tensors are read by its method's layout, in schemes/.
"""

import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..backends.coded import Coded, Data, stacked
from ..errors import StartError
from .files import INDEX, WEIGHTS, ModelFiles, read_index
from .schemes.experts import made_alike
from .schemes.layouts import LAYOUTS
from .schemes.module import StoredModule, part_name
from .spec import Checkpoint
from .tensors import Rows, TensorSpec

_NUM_DOWNLOADS = 4

Fetch = Callable[[str], Tensor]  # gives a view of a mapped file, by the table's name for the tensor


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
        self._parts = LAYOUTS[checkpoint.spec.scheme.method].parts if checkpoint.spec.scheme else ()
        self._quantized = self._list_quantized()
        if unread := self._list_unread():
            others = f" and {len(unread) - 1} more tensors" if len(unread) > 1 else ""
            raise StartError(
                f"the weights of {checkpoint.name} have {min(unread)}{others}, for which a {checkpoint.family} model "
                "with this config.json has no use, so kvbaton cannot be sure to run it right"
            )

    def __contains__(self, name: str) -> bool:
        return name in self._stored_names or name in self._quantized

    def read(self, tensor: TensorSpec, dtype: torch.dtype | None = None) -> Tensor:
        """This rank's slice of a tensor, in memory of its own. That of experts has them along a new first axis.

        A quantized one is widened.
        """
        tensor = self._as_stored(tensor)
        shape = [part.stop - part.start for part in tensor.slices(self._rank, self._num_ranks)]
        parts = torch.empty(tensor.num_experts or 1, *shape, dtype=dtype or self._dtype)
        with self._mapped() as fetch:
            for expert, part in enumerate(parts):
                data = self._slice(tensor, expert, fetch)
                part.copy_(data.widened(part.dtype) if isinstance(data, Coded) else data)
        return parts[0] if tensor.num_experts is None else parts

    def read_matrix(self, tensor: TensorSpec) -> Data:
        """As `read`, but a quantized matrix stays so. Experts do if all of them have one format."""
        tensor = self._as_stored(tensor)
        experts = range(tensor.num_experts or 1)
        if not all(tensor.name_of(expert) in self._quantized for expert in experts):
            return self.read(tensor)
        with self._mapped() as fetch:
            parts = [self._quantized_slice(tensor, expert, fetch) for expert in experts]
        return parts[0] if tensor.num_experts is None else stacked(made_alike(parts), self._dtype)

    def identity(self) -> str:
        """A name that changes whenever the weights do. A hub commit already names their content."""
        if self._checkpoint.revision is not None:
            return self._checkpoint.revision
        with ThreadPoolExecutor() as hashers:
            return " ".join(hashers.map(self._digest, self._checkpoint.weight_files))

    def _as_stored(self, tensor: TensorSpec) -> TensorSpec:
        if tensor.otherwise is not None and tensor.name_of(0) not in self and tensor.otherwise.name in self:
            return tensor.otherwise
        return tensor

    def _slice(self, tensor: TensorSpec, expert: int, fetch: Fetch) -> Data:
        if tensor.name_of(expert) in self._quantized:
            return self._quantized_slice(tensor, expert, fetch)
        stored = fetch(tensor.name_of(expert))
        name = self._stored_names[tensor.name_of(expert)]
        if stored.shape != tensor.stored_shape:
            raise StartError(
                f"{name} has the shape {tuple(stored.shape)}, but config.json implies {tensor.stored_shape}"
            )
        if not stored.is_floating_point() or stored.itemsize < 2:
            lack = "it has no scales" if self._parts else "config.json has no quantization_config for its weights"
            raise StartError(f"{name} is {stored.dtype}, as if quantized, but {lack}")
        return _find_within(stored, tensor, expert)[tensor.slices(self._rank, self._num_ranks)]

    def _quantized_slice(self, tensor: TensorSpec, expert: int, fetch: Fetch) -> Coded:
        scheme = self._checkpoint.spec.scheme
        assert scheme is not None
        layout = LAYOUTS[scheme.method]
        name = tensor.name_of(expert)
        if tensor.transposed and not layout.replaces_transposed:
            raise StartError(f"{name} is stored transposed, and kvbaton does not implement {scheme.method} for that")
        if tensor.is_stacked:
            fetch = partial(_fetch_expert, fetch, tensor.num_experts, expert)
        num_outputs, num_inputs = replace(tensor, transposed=False).stored_shape[-2:]
        whole = layout.read(StoredModule(name, num_outputs, num_inputs, scheme, self._stored_names, fetch))
        outputs, inputs = tensor.slices(self._rank, self._num_ranks)
        return whole.part(_take_rows(torch.arange(num_outputs), tensor.rows)[outputs], inputs)

    @contextmanager
    def _mapped(self) -> Iterator[Fetch]:
        """Files are mapped anew for each read, so that the pages already read do not stay resident.

        Within a read each is opened once: the header of a file with every expert in it is slow to parse.
        """
        with ExitStack() as stack:
            files: dict[str, Any] = {}

            def fetch(own_name: str) -> Tensor:
                if own_name not in self._stored_names:
                    raise StartError(f"the weights of {self._checkpoint.name} lack {own_name}")
                name = self._stored_names[own_name]
                file_name = self._file_of_tensor[name]
                if file_name not in files:
                    files[file_name] = stack.enter_context(self._open(file_name))
                with self._reading(file_name):
                    tensor: Tensor = files[file_name].get_tensor(name)
                return tensor

            yield fetch

    def _list_tensors(self) -> dict[str, str]:
        if _has_index(self._checkpoint):
            return read_index(self._folder / INDEX)
        with self._open(WEIGHTS) as file:
            return dict.fromkeys(file.keys(), WEIGHTS)

    def _list_quantized(self) -> set[str]:
        """The table's names for the matrices that are."""
        matrices = {name for name, tensor in self._checkpoint.spec.tensors.entries() if len(tensor.shape) == 2}
        return {name for name in matrices for part in self._parts if part_name(name, part) in self._stored_names}

    def _list_unread(self) -> list[str]:
        table = self._checkpoint.spec.tensors
        parts = {part_name(name, part) for name in self._quantized for part in self._parts}
        unread = table.unread(stored for own, stored in self._stored_names.items() if own not in parts)
        # AutoGPTQ gives every module a bias, of zeros where the model has none.
        biases = {part_name(name, "bias") for name in self._quantized} & set(map(table.own_name, unread))
        with self._mapped() as fetch:
            zero_biases = {name for name in biases if not fetch(name).any()}
        return [name for name in unread if table.own_name(name) not in zero_biases]

    def _digest(self, file_name: str) -> str:
        with (self._folder / file_name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _open(self, file_name: str) -> Any:
        with self._reading(file_name):
            return safe_open(self._folder / file_name, framework="pt")

    @contextmanager
    def _reading(self, file_name: str) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, OSError) as error:
            raise StartError(f"{self._folder / file_name} cannot be read: {error}") from error


def _fetch_expert(fetch: Fetch, num_experts: int | None, expert: int, name: str) -> Tensor:
    stack = fetch(name)
    if stack.shape[:1] != (num_experts,):
        raise StartError(f"{name} has the shape {tuple(stack.shape)}, but config.json implies {num_experts} experts")
    return stack[expert]


def _find_within(stored: Tensor, tensor: TensorSpec, expert: int) -> Tensor:
    if tensor.is_stacked:
        stored = stored[expert]
    if tensor.transposed:
        stored = stored.T
    return _take_rows(stored, tensor.rows)


def _take_rows(stored: Tensor, rows: Rows | None) -> Tensor:
    if rows is None:
        return stored
    first, length, period = rows
    return torch.unflatten(stored, 0, (-1, period))[:, first : first + length].flatten(0, 1)


def _has_index(checkpoint: Checkpoint) -> bool:
    return checkpoint.weight_files != (WEIGHTS,)
