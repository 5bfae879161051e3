"""The rules for one tool's arguments, where a format does not write them as JSON: what all such notations share."""

import json
from collections.abc import Mapping

from llguidance import regex_to_lark

from ..engine.errors import RequestError
from .conversation import Tool
from .literals import ANY_TEXT, is_plain, literal, without
from .parameters import Schema, definitions
from .schema import checked, lenient_rule, strict_rule

REMARKS = {"title", "description", "default", "examples", "$schema", "$comment"}
OF_OBJECTS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_OF_STRINGS = {"type", "enum", "minLength", "maxLength", "pattern"}

_MAX_COUNT = 1_000_000  # of a string's characters or an array's items, beyond which a bound is not enforced
_MAX_RULES = 20_000  # references can multiply a schema that is itself within its limits


class ArgumentRules:
    """Collects rules under names of their own. A method that returns text returns a term for use in another rule."""

    def __init__(self, prefix: str, tool: Tool, added_ids: Mapping[str, int]) -> None:
        self.by_name: dict[str, str] = {}
        self.parameters: Schema = tool.parameters or {}
        self._prefix = prefix
        self._tool = tool
        self._added_ids = added_ids
        checked(self.parameters)

    def add(self, rule: str, is_terminal: bool = False) -> str:
        if len(self.by_name) >= _MAX_RULES:
            raise RequestError(f"the schema of the tool {self._tool.name!r} needs more than {_MAX_RULES} rules")
        name = f"{self._prefix}_{len(self.by_name)}"
        name = name.upper() if is_terminal else name
        self.by_name[name] = rule
        return name

    def literal(self, text: str) -> str:
        return literal(text, self._added_ids)

    def json_value(self, schema: Schema) -> str:
        whole = {**schema, **definitions(self.parameters)}
        return self.add(strict_rule(whole) if self._tool.strict else lenient_rule(whole))

    def bare_string(self, schema: Schema, end: str) -> str:
        """A string with no quotes or escapes, and the `end` that follows it."""
        text = self._text(schema, end)
        if is_plain(end, self._added_ids):
            return self.add(f"({text}) {self.literal(end)}", is_terminal=True)
        return f"{self.add(text, is_terminal=True)} {self.literal(end)}"

    def bounds(self, schema: Schema, lower: str, upper: str) -> tuple[int, int | None]:
        """The counts under the two keywords, as far as they can be enforced."""
        least = self._count(schema, lower) or 0
        most = self._count(schema, upper)
        if most is not None and most < least:
            self.pass_over(upper)
            return least, None
        return least, most

    def check_keywords(self, schema: Schema, known: set[str]) -> None:
        if unknown := schema.keys() - known - REMARKS:
            self.pass_over(min(unknown))

    def pass_over(self, keyword: str) -> None:
        """Leave a keyword unenforced, which a strict tool does not allow."""
        if self._tool.strict:
            raise RequestError(
                f"the strict tool {self._tool.name!r} uses `{keyword}`, which cannot be enforced in the form "
                "that this model writes arguments in"
            )

    def _count(self, schema: Schema, keyword: str) -> int | None:
        count = schema.get(keyword)
        if type(count) is int and 0 <= count <= _MAX_COUNT:
            return count
        if count is not None:
            self.pass_over(keyword)
        return None

    def _text(self, schema: Schema, end: str) -> str:
        self.check_keywords(schema, _OF_STRINGS)
        if isinstance(schema.get("enum"), list):
            return " | ".join(json.dumps(value, ensure_ascii=False) for value in schema["enum"])
        least, most = self.bounds(schema, "minLength", "maxLength")
        text = f"/(?s:.{{{least},{'' if most is None else most}}})/ & {without(end.strip())}"
        if self._tool.strict and isinstance(schema.get("pattern"), str):
            text += f" & /{_anywhere(schema['pattern'])}/"
        return text


def _anywhere(pattern: str) -> str:
    """A schema's pattern may match any part of a text unless it is anchored, and a grammar's must match all."""
    before = "" if pattern.startswith("^") else ANY_TEXT
    is_anchored = pattern.endswith("$") and not pattern.endswith("\\$")
    inner = pattern.removeprefix("^").removesuffix("$" if is_anchored else "")
    return f"{before}(?:{regex_to_lark(inner, '')}){'' if is_anchored else ANY_TEXT}"
