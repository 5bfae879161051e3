"""Reading a call's arguments as they arrive. Whatever form the model writes them in, they come out as JSON."""

import json
from collections.abc import Collection
from typing import NamedTuple, Protocol

import msgspec

from .parameters import Schema, alternatives, json_type
from .scanner import Scanner
from .tool_formats import Pairs

_MAX_KEY_CHARS = 512  # no key is longer, markup included, which bounds the search after each token
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as some templates show these to their models


class Read(NamedTuple):
    arguments: str
    rest: str | None  # the text after them, once they have ended
    stray: str = ""  # text among them that belongs to no argument


class Reader(Protocol):
    def read(self, text: str) -> Read: ...

    def flush(self) -> Read:
        """What is still held when the output ends inside the arguments."""


class ObjectReader:
    """Passes a JSON object through, and finds where it ends."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def read(self, text: str) -> Read:
        for num_chars, char in enumerate(text, start=1):
            if self._escaped:
                self._escaped = False
            elif char == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = char == "\\"
            elif char == "{":
                self._depth += 1
            elif char == "}":
                self._depth -= 1
                if self._depth == 0:
                    return Read(text[:num_chars], text[num_chars:])
        return Read(text, None)

    def flush(self) -> Read:
        return Read("", None)


class PairsReader:
    def __init__(self, pairs: Pairs, parameters: Schema) -> None:
        self._pairs = pairs
        self._parameters = parameters
        self._has_keys = False
        self._held = ""  # the text since the last value
        self._value: _ValueReader | None = None

    def read(self, text: str) -> Read:
        arguments = stray = ""
        while True:
            if self._value is not None:
                value = self._value.read(text)
                arguments += value.arguments
                if value.rest is None:
                    return Read(arguments, None, stray)
                self._value = None
                text = value.rest
            search_from = max(0, len(self._held) - _MAX_KEY_CHARS)
            self._held += text
            before_end, end, after_end = self._held.partition(self._pairs.end.strip())
            key = self._pairs.key_pattern.search(before_end + end, search_from)
            if key is not None:
                stray += self._held[: key.start()].strip()
                arguments += self._begin_value(key[1].strip())
                text = self._held[key.end() :]
                self._held = ""
            elif end:
                return Read(arguments + ("}" if self._has_keys else "{}"), after_end, stray + before_end.strip())
            else:
                return Read(arguments, None, stray)

    def flush(self) -> Read:
        if self._value is not None:
            return self._value.flush()
        return Read("", None, "" if self._holds_cut_markup() else self._held.strip())

    def _holds_cut_markup(self) -> bool:
        held = self._held.strip()
        before_key = self._pairs.key.partition("KEY")[0].strip()
        return held.startswith(before_key) or before_key.startswith(held) or self._pairs.end.strip().startswith(held)

    def _begin_value(self, name: str) -> str:
        types = [schema.get("type") for schema in alternatives(self._parameters, name)]
        self._value = _ValueReader(self._pairs.value_end, types)
        lead = ", " if self._has_keys else "{"
        self._has_keys = True
        return f"{lead}{quoted(name)}: "


class _ValueReader:
    """What can only be a string streams. Any other value is held to its end, as its type may depend on all of it."""

    def __init__(self, end: str, types: Collection[object]) -> None:
        self._end = end.strip()
        self._scanner = Scanner([end, self._end])
        self._types = types
        self._is_string = all(each == "string" for each in types)
        self._opening_quote = '"'
        self._held: list[str] = []

    def read(self, text: str) -> Read:
        value, from_end = self._scanner.feed(text, last=False)
        rest = None if from_end is None else from_end.partition(self._end)[2]
        if self._is_string:
            piece = self._opening_quote + escaped(value) + ("" if rest is None else '"')
            self._opening_quote = ""
            return Read(piece, rest)
        self._held.append(value)
        return Read("" if rest is None else self._as_json("".join(self._held)), rest)

    def flush(self) -> Read:
        return Read("".join(self._held), None)

    def _as_json(self, text: str) -> str:
        spelt = as_json(text)
        found_type = json_type(msgspec.json.decode(spelt))
        is_allowed = found_type in self._types or (found_type == "integer" and "number" in self._types)
        if "string" in self._types and (found_type == "string" or not is_allowed):
            return quoted(text)
        return spelt


def as_json(text: str) -> str:
    """The JSON value that `text` spells, or else `text` as a string."""
    spelt = _FROM_PYTHON.get(text.strip(), text.strip())
    try:
        msgspec.json.decode(spelt)
    except (msgspec.MsgspecError, RecursionError):
        return quoted(text)
    return spelt


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaped(text: str) -> str:
    """`text` as a part of a JSON string."""
    return quoted(text)[1:-1]
