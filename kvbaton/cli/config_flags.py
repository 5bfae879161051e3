"""Config keys as flags: `kv.block_size` is `--kv-block-size`. Values stay text until the config gives them a type."""

import argparse
import json
import re
from collections.abc import Iterable
from typing import Any

from ..engine import vllm_options
from ..engine.errors import ConfigError

_DEST_PREFIX = "config."
_VLLM_DEST_PREFIX = "vllm."
_SHORT_FLAGS = {
    "tensor_parallel": ["-tp"],
    "pipeline_parallel": ["-pp"],
    "workers": ["-dp"],
    "server.allow_keyless": ["--allow-keyless"],
}
_LIST_KEYS = ("served_model_name", "server.cors_origins")
_PAIRS_KEYS = ("adapters", "prefill.resources", "decode.resources")
_SWITCH_KEYS = ("server.allow_keyless", "kv.replicate")

# Values that vLLM spells differently.
_SYNONYMS = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv.dtype": {"fp8_e4m3": "fp8"},
    "max_model_len": {"-1": "auto"},
}
_TOKEN_COUNT_KEYS = ("max_model_len", "chunk_tokens")
_MULTIPLES = {"k": 1000, "K": 1 << 10, "m": 1000**2, "M": 1 << 20}


def add_config_flags(parser: argparse.ArgumentParser, keys: Iterable[str]) -> None:
    """Add a flag for each dotted key, under vLLM's name for it too."""
    group = parser.add_argument_group("config keys")
    for key in keys:
        vllm_names = [name for name, equivalent in vllm_options.EQUIVALENTS.items() if equivalent == key]
        flags = [*map(_flag, [key, *vllm_names]), *_SHORT_FLAGS.get(key, ())]
        form: dict[str, Any] = {"metavar": "VALUE"}
        if key in _LIST_KEYS:
            form["nargs"] = "+"
        elif key in _PAIRS_KEYS:
            form = {"metavar": "NAME=VALUE", "nargs": "+", "action": "extend"}
        elif key in _SWITCH_KEYS:
            form = {"action": "store_const", "const": True}
        group.add_argument(*flags, dest=_DEST_PREFIX + key, help=f"sets {key}", **form)

        # vLLM takes underscores for dashes. These are left out of the help.
        underscored = [f"--{name}" for name in (key, *vllm_names) if "_" in name and "." not in name]
        if underscored:
            group.add_argument(*underscored, dest=_DEST_PREFIX + key, help=argparse.SUPPRESS, **form)


def add_vllm_hints(parser: argparse.ArgumentParser) -> None:
    """Recognize the flags of vLLM's that set no key, so that `read_config_flags` can say what to do instead."""
    for name in vllm_options.ADVICE:
        flags = dict.fromkeys([_flag(name), f"--{name}", _flag(f"no_{name}")])
        parser.add_argument(*flags, dest=_VLLM_DEST_PREFIX + name, nargs="*", help=argparse.SUPPRESS)


def read_config_flags(options: argparse.Namespace) -> dict[str, Any]:
    """The settings that the flags give, nested as in a config file. Raises ConfigError for a flag that sets none."""
    refused = _given(options, _VLLM_DEST_PREFIX)
    if refused:
        hints = [f"\n  {_flag(name)}: {vllm_options.ADVICE[name]}" for name in refused]
        raise ConfigError("leave out these flags of vLLM's:" + "".join(hints))

    given = _given(options, _DEST_PREFIX)
    settings: dict[str, Any] = {}
    for key, written in given.items():
        section, _, name = key.rpartition(".")
        if section in given:
            raise ConfigError(f"give either {_flag(section)} or {_flag(key)}")
        target = settings
        for heading in key.split(".")[:-1]:
            target = target.setdefault(heading, {})
        target[name] = _value(key, written)
    return settings


def _flag(name: str) -> str:
    return "--" + name.replace(".", "-").replace("_", "-")


def _given(options: argparse.Namespace, prefix: str) -> dict[str, Any]:
    return {
        dest.removeprefix(prefix): value
        for dest, value in vars(options).items()
        if dest.startswith(prefix) and value is not None
    }


def _value(key: str, written: Any) -> Any:
    if key in _LIST_KEYS:
        return _list_value(key, written)
    if key in _PAIRS_KEYS:
        return _pairs_value(key, written)
    if key in _TOKEN_COUNT_KEYS and (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", written)):
        return round(float(match[1]) * _MULTIPLES[match[2]])
    return _SYNONYMS.get(key, {}).get(written, written)


def _pairs_value(key: str, words: list[str]) -> dict[str, str]:
    pairs = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            raise ConfigError(f"{_flag(key)} has {word}, which should be NAME=VALUE, such as sql=./adapters/sql")
        if name in pairs:
            raise ConfigError(f"{_flag(key)} gives '{name}' twice")
        pairs[name] = value
    return pairs


def _list_value(key: str, words: list[str]) -> Any:
    """Several words, or one JSON list, as vLLM's `--allowed-origins` takes. One word alone is as in a config file."""
    if len(words) > 1:
        return words
    if not words[0].startswith("["):
        return words[0]
    try:
        return json.loads(words[0])
    except ValueError:
        raise ConfigError(f"{_flag(key)} is {words[0]}, which is not a JSON list: give its items as words") from None
