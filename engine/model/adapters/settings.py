"""Reads adapter_config.json, and refuses every setting under which PEFT would compute more than W + scale * b @ a."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import msgspec
from msgspec import Meta, Struct

from ...errors import StartError
from ..families.unsupported import UnsupportedError

_T = TypeVar("_T")
_Rank = Annotated[int, Meta(gt=0)]

_PLAIN_LORA = "plain LoRA and rsLoRA"
# The other ways to start an adapter rewrite the model's own weights, and the adapter is right only on top of those.
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# These describe the training, or count only beside a setting that is refused.
_WITHOUT_EFFECT = (
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "layers_pattern", "ensure_weight_tying", "runtime_config", "megatron_core"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "qalora_group_size"),
)
_MEANINGS = {
    "alora_invocation_tokens": "aLoRA",
    "layer_replication": "repeated layers",
    "lora_bias": "a bias on lora_B",
    "modules_to_save": "whole modules in place of the model's",
    "target_parameters": "factors for experts",
    "trainable_token_indices": "trained rows of the embedding",
    "use_dora": "DoRA",
}


class Settings(Struct, frozen=True):
    """The defaults are PEFT's."""

    peft_type: str = "LORA"
    bias: str = "none"
    init_lora_weights: bool | str = True
    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None

    @classmethod
    def parse(cls, written: Mapping[str, Any]) -> Self:
        """Raises UnsupportedError, or msgspec's ValidationError."""
        given = {key: value for key, value in written.items() if value is not None}
        settings = msgspec.convert(given, cls)
        if settings.peft_type != "LORA":
            raise UnsupportedError(f"the peft_type {settings.peft_type!r}", "LORA")
        if settings.bias != "none":
            raise UnsupportedError(f"bias {settings.bias!r} (biases in place of the model's)", _PLAIN_LORA)
        if settings.init_lora_weights not in _INITS_THAT_KEEP_THE_BASE:
            what = f"init_lora_weights {settings.init_lora_weights!r} (a change to the model's own weights)"
            raise UnsupportedError(what, "such an adapter once PEFT has converted it to plain LoRA")
        # PEFT gains variants often, and each is off unless its setting is given. So an unknown one is refused too.
        for key, value in given.items():
            if value and key not in (*cls.__struct_fields__, *_WITHOUT_EFFECT):
                raise UnsupportedError(f"{key} ({_MEANINGS.get(key, 'an unknown setting')})", _PLAIN_LORA)
        return settings

    def rank_of(self, module: str) -> int:
        return _first_match(self.rank_pattern, module, self.r)

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        alpha = _first_match(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def leaves_out(self, module: str, layer: int) -> bool:
        """Whether PEFT would pass over this module, even if the file has factors for it."""
        if self.exclude_modules and _is_among(module, self.exclude_modules):
            return True
        targets = self.target_modules
        if targets is None or targets == "all-linear":
            return False
        if not _is_among(module, targets):
            return True
        layers = self.layers_to_transform
        if layers in (None, []) or module in targets:
            return False
        return layer not in (layers if isinstance(layers, list) else [layers])


def read_settings(path: Path) -> Settings:
    """Raises UnsupportedError or StartError."""
    try:
        written = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(written, dict):
        raise StartError(f"{path} is not a JSON object")
    try:
        return Settings.parse(written)
    except msgspec.ValidationError as error:
        raise StartError(f"{path} is not valid: {error}") from error


def _first_match(by_pattern: Mapping[str, _T], module: str, default: _T) -> _T:
    """A pattern is a regex for the last parts of a module's name."""
    for pattern, value in by_pattern.items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return value
    return default


def _is_among(module: str, modules: str | Iterable[str]) -> bool:
    """`modules` is a regex for a whole name, or a list of names' last parts."""
    if isinstance(modules, str):
        return re.fullmatch(modules, module) is not None
    return any(f".{module}".endswith(f".{ending}") for ending in modules)
