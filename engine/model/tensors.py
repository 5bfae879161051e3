"""The tensor table: the one description of a checkpoint's tensors, which loading, sharding and the planner all read.

A family fills the table in. Its keys say what a tensor is for, in Llama's words, such as `q_proj.weight`, so the code
that loads a layer does not depend on what a family calls that tensor on disk. Importing this does not load torch.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"
OWN_EMBEDDING = "own_input.embedding"  # the one matrix of a layer that is looked up, and not multiplied
EXPERT = "{expert}"  # stands for an expert's number in a name


class Rows(NamedTuple):
    """Where a projection lies in a tensor that it shares: `length` rows from `first` on, of every `period`."""

    first: int
    length: int
    period: int


class Module(NamedTuple):
    layer: int
    key: str  # such as "q_proj"


@dataclass(frozen=True)
class TensorSpec:
    name: str  # in the checkpoint's files
    shape: tuple[int, ...]  # as it is read. For experts, that of one
    split_axis: int | None = None  # the axis that tensor parallelism divides; None if every rank holds it all
    split_unit: int = 1  # that axis is cut only at multiples of this, such as a head's size
    num_experts: int | None = None  # they have a tensor each if the name has EXPERT in it, and are otherwise stacked
    rows: Rows | None = None
    transposed: bool = False  # it is stored as [inputs, outputs]
    adaptable: bool = False  # it is a projection's weight, which an adapter may add to
    otherwise: "TensorSpec | None" = None  # how checkpoints that lack this name store it

    def within(self, prefix: str) -> "TensorSpec":
        return replace(self, name=prefix + self.name, otherwise=self.otherwise and self.otherwise.within(prefix))

    @property
    def is_stacked(self) -> bool:
        return self.num_experts is not None and EXPERT not in self.name

    @property
    def stored_shape(self) -> tuple[int, ...]:
        shape = self.shape
        if self.rows is not None:
            shape = (shape[0] // self.rows.length * self.rows.period, *shape[1:])
        if self.transposed:
            shape = shape[::-1]
        if self.num_experts is not None and self.is_stacked:
            shape = (self.num_experts, *shape)
        return shape

    def name_of(self, expert: int) -> str:
        return self.name.replace(EXPERT, str(expert))

    def slices(self, rank: int, num_ranks: int) -> tuple[slice, ...]:
        """The part that one rank holds."""
        slices = [slice(0, size) for size in self.shape]
        if self.split_axis is not None:
            units = split_among_ranks(self.shape[self.split_axis] // self.split_unit, rank, num_ranks)
            slices[self.split_axis] = slice(units.start * self.split_unit, units.stop * self.split_unit)
        return tuple(slices)

    def num_elements(self, rank: int, num_ranks: int) -> int:
        """The size of the part that one rank holds, of all the experts together."""
        return (self.num_experts or 1) * math.prod(part.stop - part.start for part in self.slices(rank, num_ranks))


Tensors = Mapping[str, TensorSpec]


@dataclass(frozen=True)
class TensorTable:
    outer: Tensors  # outside the layers: the embedding, the final norm and the head, which a tied model may not store
    layers: tuple[Tensors, ...]
    ignored: tuple[str, ...] = ()  # patterns for the start of names that may be stored, and play no part in text
    renamed: tuple[tuple[str, str], ...] = ()  # a stored name's start, and the table's for it. The first match counts

    def own_name(self, stored_name: str) -> str:
        for stored_start, own_start in self.renamed:
            if stored_name.startswith(stored_start):
                return own_start + stored_name.removeprefix(stored_start)
        return stored_name

    def entries(self) -> Iterator[tuple[str, TensorSpec]]:
        """Every name that a checkpoint may have a use for, and its tensor."""
        for tensors in (self.outer, *self.layers):
            for tensor in tensors.values():
                for expert in range(tensor.num_experts or 1):
                    yield tensor.name_of(expert), tensor
                if tensor.otherwise is not None:
                    yield tensor.otherwise.name, tensor.otherwise

    def unread(self, stored_names: Iterable[str]) -> list[str]:
        """Those that the table neither lists nor ignores. The model that wrote them computes something else."""
        listed = {name for name, _ in self.entries()}
        unlisted = [name for name in stored_names if self.own_name(name) not in listed]
        return [name for name in unlisted if not any(re.match(pattern, name) for pattern in self.ignored)]


def split_among_ranks(count: int, rank: int, num_ranks: int) -> range:
    """Which of `count` things one rank holds. When ranks outnumber the things, neighbours hold copies of one."""
    first = rank * count // num_ranks
    return range(first, first + max(1, count // num_ranks))
