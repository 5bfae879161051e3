"""How the result of a layer's attention or MLP joins the residual."""

from dataclasses import dataclass

from ...backends.base import Backend, Matrix, Norm, Step, Value
from ..spec import LayerSpec
from .loader import Loader


@dataclass(frozen=True)
class Branch:
    norm: Norm | None
    scale: float

    def add(self, ops: Backend[Matrix, Value, Step], hidden: Value, result: Value) -> Value:
        """`result` is that of all ranks together."""
        if self.norm is not None:
            result = ops.norm(result, self.norm)
        return ops.add(hidden, result, self.scale)

    def add_projection(self, ops: Backend[Matrix, Value, Step], hidden: Value, x: Value, matrix: Matrix) -> Value:
        if self.norm is None and self.scale == 1:
            return ops.add_linear(hidden, x, matrix)
        return self.add(ops, hidden, ops.sum_over_ranks(ops.linear(x, matrix)))


def load_branch(spec: LayerSpec, norm_module: str, loader: Loader[Matrix, Value, Step]) -> Branch:
    return Branch(loader.norm(norm_module) if spec.output_norms else None, spec.branch_scale)
