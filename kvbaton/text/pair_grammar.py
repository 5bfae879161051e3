"""The rules that hold arguments to a tool's schema, where a format writes them as `Pairs` and not as JSON."""

import json
from collections.abc import Mapping

from llguidance import regex_to_lark

from ..engine.errors import RequestError
from .conversation import Tool
from .literals import ANY_TEXT, literal
from .parameters import Schema, alternatives, definitions, properties
from .schema import check_size, lenient_rule, strict_rule
from .tool_formats import Pairs

_REMARKS = {"title", "description", "default", "examples", "$schema", "$comment"}
_OF_OBJECTS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_OF_STRINGS = {"type", "enum", "minLength", "maxLength", "pattern"}


class PairRules:
    """`rules[name]` matches the arguments, in the schema's order. The other rules are those that it refers to."""

    def __init__(self, name: str, tool: Tool, pairs: Pairs, added_ids: Mapping[str, int]) -> None:
        self.rules: dict[str, str] = {}
        self._name = name
        self._tool = tool
        self._pairs = pairs
        self._added_ids = added_ids
        self._parameters = tool.parameters or {}
        check_size(self._parameters)
        self._check_keywords(self._parameters, _OF_OBJECTS)
        required = self._parameters.get("required")
        terms = []
        for key in properties(self._parameters):
            values = " | ".join(map(self._value, alternatives(self._parameters, key)))
            pair = self._add(f"{literal(pairs.key.replace('KEY', key), added_ids)} ({values})")
            terms.append(pair if isinstance(required, list) and key in required else f"{pair}?")
        self.rules[name] = " ".join([*terms, literal(pairs.end, added_ids)])

    def _value(self, schema: Schema) -> str:
        """A value and its end."""
        end = literal(self._pairs.value_end, self._added_ids)
        if schema.get("type") != "string":
            whole = {**schema, **definitions(self._parameters)}
            return f"{self._add(strict_rule(whole) if self._tool.strict else lenient_rule(whole))} {end}"
        if self._pairs.value_end in self._added_ids:
            return f"{self._add(self._text(schema), is_terminal=True)} {end}"
        return self._add(f"({self._text(schema)}) {end}", is_terminal=True)  # or the text would run on into its end

    def _text(self, schema: Schema) -> str:
        self._check_keywords(schema, _OF_STRINGS)
        if isinstance(schema.get("enum"), list):
            return " | ".join(json.dumps(value, ensure_ascii=False) for value in schema["enum"])
        least, most = (schema.get(keyword) for keyword in ("minLength", "maxLength"))
        lengths = f"{least if isinstance(least, int) else 0},{most if isinstance(most, int) else ''}"
        end = regex_to_lark(self._pairs.value_end.strip(), "")
        text = f"/(?s:.{{{lengths}}})/ & ~/{ANY_TEXT}{end}{ANY_TEXT}/"
        if self._tool.strict and isinstance(schema.get("pattern"), str):
            text += f" & /{_anywhere(schema['pattern'])}/"
        return text

    def _add(self, rule: str, is_terminal: bool = False) -> str:
        name = f"{self._name}_{len(self.rules)}"
        name = name.upper() if is_terminal else name
        self.rules[name] = rule
        return name

    def _check_keywords(self, schema: Schema, known: set[str]) -> None:
        if self._tool.strict and (unknown := schema.keys() - known - _REMARKS):
            raise RequestError(
                f"the strict tool {self._tool.name!r} uses `{min(unknown)}`, which cannot be enforced in the form "
                "that this model writes arguments in"
            )


def _anywhere(pattern: str) -> str:
    """A schema's pattern may match any part of a text unless it is anchored, and a grammar's must match all."""
    before = "" if pattern.startswith("^") else ANY_TEXT
    is_anchored = pattern.endswith("$") and not pattern.endswith("\\$")
    inner = pattern.removeprefix("^").removesuffix("$" if is_anchored else "")
    return f"{before}(?:{regex_to_lark(inner, '')}){'' if is_anchored else ANY_TEXT}"
