"""What one rank holds of a model: a range of its layers and, in each of them, a share of the heads and of every MLP.

KV heads are replicated when ranks outnumber them. Importing this does not load torch.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from ..errors import StartError
from .spec import LayerSpec, MlpSpec, ModelSpec, RopeSpec
from .tensors import split_among_ranks


@dataclass(frozen=True)
class Shard:
    model: ModelSpec
    layers: range  # of the model's layers. `KvLayout`, and so a backend, counts them from 0
    rank: int
    num_ranks: int

    @classmethod
    def of(cls, model: ModelSpec, rank: int = 0, num_ranks: int = 1) -> Self:
        """One rank's share of every layer. Raises StartError if the model cannot be split evenly."""
        for layer in model.layers:
            if not _splits_evenly(layer, num_ranks):
                raise _uneven_split(model, layer, num_ranks)
        return cls(model, range(len(model.layers)), rank, num_ranks)

    @cached_property
    def kv_heads(self) -> range:
        """Which of a layer's KV heads this rank holds. `KvLayout` needs them to be the same in all its layers."""
        (num_kv_heads,) = {self.model.layers[index].attention.num_kv_heads for index in self.layers}
        return self._share(num_kv_heads)

    @cached_property
    def layer_specs(self) -> tuple[LayerSpec, ...]:
        """The shard's layers, with the sizes that this rank computes."""
        return tuple(self._split(self.model.layers[index]) for index in self.layers)

    @property
    def ropes(self) -> tuple[RopeSpec, ...]:
        """The different rotary embeddings of the shard's layers."""
        return tuple(dict.fromkeys(layer.attention.rope for layer in self.layer_specs))

    def _split(self, layer: LayerSpec) -> LayerSpec:
        num_heads = len(self._share(layer.attention.num_heads))
        num_kv_heads = len(self._share(layer.attention.num_kv_heads))
        return replace(
            layer,
            attention=replace(layer.attention, num_heads=num_heads, num_kv_heads=num_kv_heads),
            mlp=layer.mlp and self._split_mlp(layer.mlp),
            experts=layer.experts and replace(layer.experts, mlp=self._split_mlp(layer.experts.mlp)),
        )

    def _split_mlp(self, mlp: MlpSpec) -> MlpSpec:
        return replace(mlp, width=len(self._share(mlp.width)))

    def _share(self, count: int) -> range:
        return split_among_ranks(count, self.rank, self.num_ranks)


def _splits_evenly(layer: LayerSpec, num_ranks: int) -> bool:
    num_kv_heads = layer.attention.num_kv_heads
    kv_splits = num_kv_heads % num_ranks == 0 or num_ranks % num_kv_heads == 0
    mlps_split = all(mlp.width % num_ranks == 0 for mlp in layer.mlps)
    return kv_splits and mlps_split and layer.attention.num_heads % num_ranks == 0


def _uneven_split(model: ModelSpec, layer: LayerSpec, num_ranks: int) -> StartError:
    attention = layer.attention
    valid = []
    for count in range(1, attention.num_heads + 1):
        if all(_splits_evenly(each, count) for each in model.layers):
            valid.append(str(count))
    widths = " and ".join(dict.fromkeys(str(mlp.width) for mlp in layer.mlps))
    return StartError(
        f"tensor_parallel is {num_ranks}, which cannot evenly split this model's {attention.num_heads} heads, "
        f"{attention.num_kv_heads} KV heads and MLP of {widths}: use one of {', '.join(valid)}"
    )
