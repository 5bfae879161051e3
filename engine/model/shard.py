"""What one rank holds of a model: a range of its layers and, in each of them, a share of the heads and of every MLP.

KV heads are replicated when ranks outnumber them. Importing this does not load torch.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from ..config import Config
from ..errors import StartError
from .spec import AttentionSpec, DeltaNetSpec, LayerSpec, MlpSpec, ModelSpec, RopeSpec
from .stages import split_into_stages
from .tensors import split_among_ranks


@dataclass(frozen=True)
class Shard:
    model: ModelSpec
    layers: range  # of the model's layers. `KvLayout`, and so a backend, counts them from 0
    rank: int
    num_ranks: int

    @classmethod
    def of(cls, model: ModelSpec, rank: int = 0, num_ranks: int = 1, stage: int = 0, num_stages: int = 1) -> Self:
        """One rank's share of a stage's layers. Raises StartError if the model cannot be split evenly."""
        for layer in model.layers:
            if not _splits_evenly(layer, num_ranks):
                raise _uneven_split(model, layer, num_ranks)
        return cls(model, split_into_stages(model, num_stages)[stage], rank, num_ranks)

    @property
    def is_first_stage(self) -> bool:
        return self.layers.start == 0

    @property
    def is_last_stage(self) -> bool:
        return self.layers.stop == len(self.model.layers)

    @property
    def has_head(self) -> bool:
        """Whether this is the worker's leader, which alone takes logits."""
        return self.is_last_stage and self.rank == 0

    @cached_property
    def layer_specs(self) -> tuple[LayerSpec, ...]:
        """The shard's layers, with the sizes that this rank computes."""
        return tuple(self._split(self.model.layers[index]) for index in self.layers)

    @cached_property
    def attentions(self) -> tuple[AttentionSpec, ...]:
        return tuple(layer.attention for layer in self.layer_specs if isinstance(layer.attention, AttentionSpec))

    @cached_property
    def delta_nets(self) -> tuple[DeltaNetSpec, ...]:
        return tuple(layer.attention for layer in self.layer_specs if isinstance(layer.attention, DeltaNetSpec))

    @property
    def ropes(self) -> tuple[RopeSpec, ...]:
        """The different rotary embeddings of the shard's layers."""
        return tuple(dict.fromkeys(attention.rope for attention in self.attentions))

    def storage_index(self, layer: int) -> int:
        """Which of `delta_nets` a layer is, or else which of `KvLayout.layers` it reads."""
        attention = self.model.layers[layer].attention
        earlier = [each.attention for each in self.model.layers[self.layers.start : layer]]
        if isinstance(attention, DeltaNetSpec):
            return sum(isinstance(each, DeltaNetSpec) for each in earlier)
        if attention.reads_kv_of is not None:
            return self.storage_index(attention.reads_kv_of)
        return sum(isinstance(each, AttentionSpec) and each.reads_kv_of is None for each in earlier)

    def _split(self, layer: LayerSpec) -> LayerSpec:
        return replace(
            layer,
            attention=self._split_heads(layer.attention),
            mlp=layer.mlp and self._split_mlp(layer.mlp),
            experts=layer.experts and replace(layer.experts, mlp=self._split_mlp(layer.experts.mlp)),
        )

    def _split_heads(self, spec: AttentionSpec | DeltaNetSpec) -> AttentionSpec | DeltaNetSpec:
        num_heads, num_key_heads = (len(self._share(count)) for count in _head_counts(spec))
        if isinstance(spec, DeltaNetSpec):
            return replace(spec, num_value_heads=num_heads, num_key_heads=num_key_heads)
        return replace(spec, num_heads=num_heads, num_kv_heads=num_key_heads)

    def _split_mlp(self, mlp: MlpSpec) -> MlpSpec:
        return replace(mlp, width=len(self._share(mlp.width)))

    def _share(self, count: int) -> range:
        return split_among_ranks(count, self.rank, self.num_ranks)


def as_configured(model: ModelSpec, config: Config) -> ModelSpec:
    """The model that a config's workers run."""
    model = model.narrowed(config.kv.window, config.kv.sink_tokens).sparse(config.kv.sparse_tokens)
    model = model.limited(config.max_model_len).quantized(config.quantization)
    if config.has_stages:  # stages would each group their layers differently, yet they share one block table
        return replace(model, groups_layers=False)
    return model


def _head_counts(spec: AttentionSpec | DeltaNetSpec) -> tuple[int, int]:
    """The heads that have a result each, and those that have keys."""
    if isinstance(spec, DeltaNetSpec):
        return spec.num_value_heads, spec.num_key_heads
    return spec.num_heads, spec.num_kv_heads


def _splits_evenly(layer: LayerSpec, num_ranks: int) -> bool:
    num_heads, num_kv_heads = _head_counts(layer.attention)
    kv_splits = num_kv_heads % num_ranks == 0 or num_ranks % num_kv_heads == 0
    mlps_split = all(mlp.width % num_ranks == 0 for mlp in layer.mlps)
    return kv_splits and mlps_split and num_heads % num_ranks == 0


def _uneven_split(model: ModelSpec, layer: LayerSpec, num_ranks: int) -> StartError:
    num_heads, num_kv_heads = _head_counts(layer.attention)
    valid = []
    for count in range(1, num_heads + 1):
        if all(_splits_evenly(each, count) for each in model.layers):
            valid.append(str(count))
    widths = " and ".join(dict.fromkeys(str(mlp.width) for mlp in layer.mlps))
    return StartError(
        f"tensor_parallel is {num_ranks}, which cannot evenly split this model's {num_heads} heads, "
        f"{num_kv_heads} KV heads and MLP of {widths}: use one of {', '.join(valid)}"
    )
