"""Reads a checkpoint's `quantization_config` into a Scheme, and refuses by name what the readers cannot read.

Lists of the modules that were left alone are not read, since each module's own tensors say whether it is quantized.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec

from ..families.unsupported import UnsupportedError
from ..formats import MX_GROUP_SIZE, Format, Scheme
from ..spec import ModelSpec
from .compressed_config import read_compressed

Settings = dict[str, Any]

_KEYS = ("quantization_config", "compression_config", "quantization")
# kvbaton finds its own scales for activations and KV.
_IGNORED = (
    r".*\.(input|output|q|k|v|kv|prob)_(scale|zero_point)$",
    r".*[._]activation_scale$",
)


class _Awq(msgspec.Struct):
    bits: int = 4
    group_size: int = 128


class _GptqException(msgspec.Struct):
    """What differs in the modules that a pattern matches."""

    bits: int | None = None
    group_size: int | None = None


class _Gptq(msgspec.Struct):
    bits: int
    group_size: int = 128
    desc_act: bool | None = None
    pack_dtype: str = "int32"
    dynamic: dict[str, _GptqException | bool | None] | None = None


class _Fp8(msgspec.Struct):
    fmt: str = "e4m3"
    expert_dtype: str = "fp8"
    weight_block_size: tuple[int, int] | None = None  # outputs, inputs


def with_scheme(spec: ModelSpec, settings: Settings) -> ModelSpec:
    """`settings` is the whole of config.json."""
    quantization = _find_quantization(settings)
    if quantization is None:
        return spec
    method = str(quantization.get("quant_method", "unnamed")).lower()
    if method not in _READERS:
        raise UnsupportedError(f"quantized weights ({method})", ", ".join(_READERS))
    tensors = replace(spec.tensors, ignored=(*spec.tensors.ignored, *_IGNORED))
    return replace(spec, scheme=_READERS[method](quantization), tensors=tensors)


def _find_quantization(settings: Settings) -> Settings | None:
    for source in (settings, settings.get("text_config") or {}):
        for key in _KEYS:
            if found := source.get(key):
                return found if isinstance(found, dict) else {"quant_method": found}
    return None


def _read_awq(settings: Settings) -> Scheme:
    version = _layout_name(settings, ("version", "checkpoint_format", "format"), default="gemm")
    if settings.get("backend") == "llm-awq":
        version = "llm-awq"
    if version != "gemm":
        raise UnsupportedError(f"AWQ weights of version {version}", "version gemm")
    awq = msgspec.convert(settings, _Awq)
    if awq.bits != 4:
        raise UnsupportedError(f"{awq.bits}-bit AWQ weights", "4 bits")
    return Scheme.of("awq", [Format.INT4], [awq.group_size])


def _read_gptq(settings: Settings) -> Scheme:
    layout = _layout_name(settings, ("checkpoint_format", "format"), default="gptq")
    if settings.get("is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        raise UnsupportedError(f"GPTQ weights in the {layout} format", "the formats gptq and gptq_v2")
    for key in ("adapter", "rotation"):
        if settings.get(key):
            raise UnsupportedError(f"GPTQ weights with `{key}` set", "those without it")
    gptq = msgspec.convert(settings, _Gptq)
    if gptq.pack_dtype != "int32":
        raise UnsupportedError(f"GPTQ weights packed into {gptq.pack_dtype}", "int32")
    exceptions = [each for each in (gptq.dynamic or {}).values() if isinstance(each, _GptqException)]
    widths = [gptq.bits, *(each.bits for each in exceptions if each.bits not in (None, 16))]
    group_sizes = [gptq.group_size, *(each.group_size for each in exceptions)]
    scheme = Scheme.of(layout, map(_gptq_format, widths), group_sizes)
    return replace(scheme, activation_order=bool(gptq.desc_act))


def _gptq_format(bits: int | None) -> Format:
    if bits not in (4, 8):
        raise UnsupportedError(f"{bits}-bit GPTQ weights", "4 and 8 bits")
    return Format(f"int{bits}")


def _read_fp8(settings: Settings) -> Scheme:
    fp8 = msgspec.convert(settings, _Fp8)
    if fp8.fmt not in ("e4m3", "float8_e4m3fn"):
        raise UnsupportedError(f"FP8 weights in {fp8.fmt}", "e4m3")
    if fp8.expert_dtype != "fp8":
        raise UnsupportedError(f"FP8 weights with {fp8.expert_dtype} experts", "fp8 experts")
    return Scheme.of("fp8", [Format.FP8], reversed(fp8.weight_block_size or ()))


def _read_mxfp4(settings: Settings) -> Scheme:
    return Scheme("mxfp4", Format.FP4, (MX_GROUP_SIZE,))


def _layout_name(settings: Settings, keys: tuple[str, ...], default: str) -> str:
    """Libraries have renamed this setting more than once. The first key that is set counts."""
    return next((str(settings[key]).lower() for key in keys if settings.get(key)), default)


_READERS: dict[str, Callable[[Settings], Scheme | None]] = {
    "awq": _read_awq,
    "compressed-tensors": read_compressed,
    "fp8": _read_fp8,
    "gptq": _read_gptq,
    "mxfp4": _read_mxfp4,
}
