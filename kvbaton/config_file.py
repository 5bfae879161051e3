"""Reads settings from a YAML file.

Values stay text until the config gives them a type. YAML's own guesses would read the ratio 1:3 as 63, the revision
0123456 as octal and the key `no` as false.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from .engine.config import Config
from .engine.errors import ConfigError
from .textfile import UNREADABLE, decode

_KEPT_GUESSES = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [resolver for resolver in resolvers if resolver[0] in _KEPT_GUESSES]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> str:
        if UNREADABLE in node.value:
            raise yaml.MarkedYAMLError(problem="this is not UTF-8: save the file as that", problem_mark=node.start_mark)
        return super().construct_scalar(node)


def read_config(path: str | os.PathLike[str] | None, overrides: Mapping[str, Any] | None = None) -> Config:
    """The file's settings, with `overrides` on top of them key by key."""
    settings = {} if path is None else _read_settings(Path(path).expanduser())
    try:
        return Config.parse(_merge(settings, overrides or {}))
    except ConfigError as error:
        raise error if path is None else ConfigError(f"{path}: {error}") from None


def _merge(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        old = merged.pop(next((name for name in merged if str(name).lower() == key.lower()), key), None)
        merged[key] = _merge(old, value) if isinstance(old, Mapping) and isinstance(value, Mapping) else value
    return merged


def _read_settings(path: Path) -> Mapping[str, Any]:
    try:
        with decode(path.open("rb")) as file:
            text = file.read().rstrip("\x1a")  # some Windows tools end a file with Ctrl-Z
        text = text.replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
        text = "\n".join(line.rstrip() for line in text.split("\n"))  # YAML trips over a trailing tab
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except OSError as error:
        raise ConfigError(f"cannot read the config {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        raise ConfigError(f"{path}{line}: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not a YAML file: {error}") from None
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise ConfigError(f"{path} should be one set of `key: value` lines, such as `model: Qwen/Qwen3-8B`")
    return documents[0]
