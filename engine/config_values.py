"""The kinds of value that config keys have, each read as people write it: `2GB`, `Auto`, a heading left empty."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

_UNIT_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024), ("", 1024))
}


def lowercase(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def parse_http_url(value: Any) -> Any:
    if value is not None and not re.fullmatch(r"https?://[^/?#\s]+\S*", str(value), re.IGNORECASE):
        raise ValueError("should be an HTTP address, such as http://127.0.0.1:4318")
    return value


def refuse_bool(value: Any) -> Any:
    """pydantic would take True for 1."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def auto_to_none(value: Any) -> Any:
    return None if lowercase(value) == "auto" else value


def _path_to_text(value: Any) -> Any:
    return str(value) if isinstance(value, PurePath) else value


def _parse_size(value: Any) -> Any:
    if not isinstance(value, str):
        return refuse_bool(value)
    match = re.fullmatch(r"(?P<number>\d+(?:\.\d+)?)\s*(?P<unit>[a-z]*)", lowercase(value))
    if match is None or match["unit"] not in _UNIT_BYTES:
        raise ValueError("should be a size such as 512MiB or 2GB")
    return int(float(match["number"]) * _UNIT_BYTES[match["unit"]])


Count = Annotated[int, Field(gt=0), BeforeValidator(refuse_bool)]
Amount = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(refuse_bool)]
Size = Annotated[int, Field(gt=0), BeforeValidator(_parse_size)]
SizeOrZero = Annotated[int, Field(ge=0), BeforeValidator(_parse_size)]
Text = Annotated[str, Field(min_length=1)]
PathOrName = Annotated[Text, BeforeValidator(_path_to_text)]
AutoCount = Annotated[Count | None, BeforeValidator(auto_to_none)]  # None is `auto`


class Section(BaseModel):
    """A group of keys, which may be written in any letter case. An unknown one is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _lowercase_keys(cls, value: Any) -> Any:
        if value is None:  # a heading with every line under it commented out
            return {}
        if not isinstance(value, Mapping):
            return value
        keys = [lowercase(key) for key in value]
        for key in keys:
            if keys.count(key) > 1:
                raise ValueError(f"gives '{key}' twice")
        return dict(zip(keys, value.values(), strict=True))
