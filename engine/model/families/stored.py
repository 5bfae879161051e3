"""How a family says where its checkpoints keep a module's weight."""

from collections.abc import Mapping
from typing import NamedTuple

from ..spec import ExpertsSpec
from ..tensors import Rows


class Stored(NamedTuple):
    """As in `TensorSpec`, but the name is counted from the layer's."""

    name: str
    rows: Rows | None = None
    transposed: bool = False


def fused(name: str, sizes: Mapping[str, int], transposed: bool = False) -> dict[str, Stored]:
    """Projections that take turns in one tensor, with so many rows each."""
    stored = {}
    first = 0
    for projection, size in sizes.items():
        stored[projection] = Stored(name, Rows(first, size, period=sum(sizes.values())), transposed)
        first += size
    return stored


def stacked_experts(module: str, spec: ExpertsSpec) -> dict[str, Stored]:
    """As transformers holds them in memory."""
    widths = {"experts.gate_proj": spec.mlp.width, "experts.up_proj": spec.mlp.width}
    return fused(f"{module}.gate_up_proj", widths) | {"experts.down_proj": Stored(f"{module}.down_proj")}
