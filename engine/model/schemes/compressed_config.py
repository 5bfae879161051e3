"""Reads the `quantization_config` of compressed-tensors, where each group of modules has settings of its own."""

from dataclasses import replace
from typing import Any

import msgspec

from ..families.unsupported import UnsupportedError
from ..formats import Format, Scheme

# By the library's name for how the codes are stored.
_FORMATS = {
    "pack-quantized": (Format.INT4, Format.INT8),
    "int-quantized": (Format.INT4, Format.INT8),
    "float-quantized": (Format.FP8,),
    "naive-quantized": (Format.INT4, Format.INT8, Format.FP8),
    "mxfp4-pack-quantized": (Format.FP4,),
}
_NUMBERS = {("int", 4): Format.INT4, ("int", 8): Format.INT8, ("float", 4): Format.FP4, ("float", 8): Format.FP8}
_STRATEGIES = ("tensor", "channel", "group", "block")


class _Weights(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None  # outputs, inputs
    actorder: str | bool | None = None

    @property
    def group_sizes(self) -> list[int | None]:
        return [self.group_size, *reversed(self.block_structure or ())]


class _Group(msgspec.Struct):
    targets: list[str] = []
    weights: _Weights | None = None
    format: str | None = None


class _Config(msgspec.Struct):
    format: str = "dense"
    config_groups: dict[str, _Group] | None = None
    sparsity_config: dict[str, Any] | None = None
    moe_sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def read_compressed(settings: dict[str, Any]) -> Scheme | None:
    """None if only activations or KV are quantized."""
    config = msgspec.convert(settings, _Config)
    _refuse_other_compression(config)
    groups = list((config.config_groups or {}).values())
    groups.sort(key=lambda group: "Linear" not in group.targets)  # that target stands for most matrices
    formats = [_read_format(group.weights, group.format or config.format) for group in groups if group.weights]
    if not formats:
        return None
    weights = [group.weights for group in groups if group.weights]
    scheme = Scheme.of("compressed-tensors", formats, [size for each in weights for size in each.group_sizes])
    return replace(
        scheme,
        activation_order=all(each.actorder in ("group", "dynamic") for each in weights),
        asymmetric=not any(each.symmetric for each in weights),
    )


def _refuse_other_compression(config: _Config) -> None:
    sparsity = (config.sparsity_config or {}).get("format", "dense")  # a dense one only counts the zeros
    if sparsity != "dense":
        raise UnsupportedError(f"sparse weights ({sparsity})", "weights that are stored dense")
    if config.moe_sparsity_config:
        raise UnsupportedError("pruned experts (moe_sparsity_config)", "the experts that the rest of the config gives")
    if config.transform_config:
        raise UnsupportedError("transformed weights (transform_config)", "weights with no transforms")


def _read_format(weights: _Weights, storage: str) -> Format:
    if storage not in _FORMATS:
        raise UnsupportedError(f"compressed-tensors weights in the {storage} format", ", ".join(_FORMATS))
    format = _NUMBERS.get((weights.type, weights.num_bits))
    if format is None or format not in _FORMATS[storage]:
        numbers = f"{weights.num_bits}-bit {weights.type}"
        raise UnsupportedError(f"{numbers} weights in the {storage} format", ", ".join(_FORMATS[storage]))
    if weights.strategy is not None and weights.strategy not in _STRATEGIES:
        raise UnsupportedError(f"weights quantized by the strategy {weights.strategy}", ", ".join(_STRATEGIES))
    if format.floating and not weights.symmetric:
        raise UnsupportedError(f"asymmetric {format} weights", "zero points for integers")
    return format
