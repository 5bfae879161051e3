"""Reading a call's arguments as they arrive. Whatever form the model writes them in, they come out as JSON."""

import json
from collections.abc import Collection
from typing import NamedTuple

import msgspec

from .parameters import Schema, alternatives, json_type
from .scanner import Scanner
from .tool_formats import Pairs

_MAX_KEY_CHARS = 512  # no key is longer, markup included, which bounds the search after each token
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as some templates show these to their models


class Read(NamedTuple):
    arguments: str
    rest: str | None  # the text after them, once they have ended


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


class PairsReader:
    def __init__(self, pairs: Pairs, parameters: Schema) -> None:
        self._pairs = pairs
        self._parameters = parameters
        self._has_keys = False
        self._held = ""  # the text since the last value
        self._value: _ValueReader | None = None

    def read(self, text: str) -> Read:
        arguments = ""
        while True:
            if self._value is not None:
                piece, rest = self._value.read(text)
                arguments += piece
                if rest is None:
                    return Read(arguments, None)
                self._value = None
                text = rest
            self._held = self._held[-_MAX_KEY_CHARS:] + text
            before_end, end, after_end = self._held.partition(self._pairs.end.strip())
            key = self._pairs.key_pattern.search(before_end + end)
            if key is not None:
                arguments += self._begin_value(key[1].strip())
                text = self._held[key.end() :]
                self._held = ""
            elif end:
                return Read(arguments + ("}" if self._has_keys else "{}"), after_end)
            else:
                return Read(arguments, None)

    def _begin_value(self, name: str) -> str:
        types = [schema.get("type") for schema in alternatives(self._parameters, name)]
        self._value = _ValueReader(self._pairs.value_end, types)
        lead = ", " if self._has_keys else "{"
        self._has_keys = True
        return f"{lead}{_quoted(name)}: "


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
            piece = self._opening_quote + _quoted(value)[1:-1] + ("" if rest is None else '"')
            self._opening_quote = ""
            return Read(piece, rest)
        self._held.append(value)
        return Read("" if rest is None else self._as_json("".join(self._held)), rest)

    def _as_json(self, text: str) -> str:
        spelt = _FROM_PYTHON.get(text.strip(), text.strip())
        try:
            found_type = json_type(msgspec.json.decode(spelt))
        except (msgspec.MsgspecError, RecursionError):
            return _quoted(text)
        is_allowed = found_type in self._types or (found_type == "integer" and "number" in self._types)
        if "string" in self._types and (found_type == "string" or not is_allowed):
            return _quoted(text)
        return spelt


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
