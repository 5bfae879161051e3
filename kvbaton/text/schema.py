"""A JSON schema as a rule of an llguidance grammar."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from llguidance import LLMatcher

from ..engine.errors import RequestError

# llguidance recurses along references and along an object's fields. A few times beyond these sizes it overflows the
# stack, which kills the process.
MAX_SCHEMA_VALUES = 5000
MAX_REFERRING_OBJECTS = 500

# At most one space after a comma or a colon: given free whitespace, small models pad until they run out of tokens.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

# llguidance knows these keywords, so its lenient mode keeps them, but it fails at some of their values.
_BOUNDS = frozenset(
    {"pattern", "format", "minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
)
_DATA_KEYWORDS = frozenset({"const", "enum", "default", "examples"})  # what they hold is no schema


def strict_rule(schema: Mapping[str, Any]) -> str:
    """The whole schema. A keyword that llguidance cannot enforce makes the grammar invalid."""
    check_size(schema)
    return _rule(schema, lenient=False)


def lenient_rule(schema: Mapping[str, Any]) -> str:
    """As much of a schema as llguidance can enforce."""
    check_size(schema)
    if _compiles(schema):
        return _rule(schema, lenient=True)
    loosened = _without_failing_bounds(schema)
    if _compiles(loosened):
        return _rule(loosened, lenient=True)
    return _rule({"type": "object"} if schema.get("type") == "object" else {}, lenient=True)


def _rule(schema: Mapping[str, Any], *, lenient: bool) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _COMPACT | {"lenient": lenient}})


def _compiles(schema: Mapping[str, Any]) -> bool:
    grammar = LLMatcher.grammar_from_lark(f"start: {_rule(schema, lenient=True)}")
    is_error, _ = LLMatcher.validate_grammar_with_warnings(grammar)
    return not is_error


def _without_failing_bounds(node: Any) -> Any:
    if isinstance(node, list):
        return [_without_failing_bounds(child) for child in node]
    if not isinstance(node, dict):
        return node
    kept = {}
    for key, value in node.items():
        if key in _DATA_KEYWORDS:
            kept[key] = value
        elif key not in _BOUNDS or isinstance(value, dict):  # the latter is a property with a keyword's name
            kept[key] = _without_failing_bounds(value)
        elif _compiles({"type": node.get("type", ["string", "number", "array", "object"]), key: value}):
            kept[key] = value
    return kept


def check_size(schema: Mapping[str, Any]) -> None:
    size = _measure(schema)
    if size.num_values > MAX_SCHEMA_VALUES or size.num_referring > MAX_REFERRING_OBJECTS:
        raise RequestError(
            f"the JSON schema is too large: it has {size.num_values} values (at most {MAX_SCHEMA_VALUES}), and "
            f"{size.num_referring} objects that hold or enclose a `$ref` (at most {MAX_REFERRING_OBJECTS})"
        )


class _SchemaSize(NamedTuple):
    num_values: int  # an `enum` of strings is one
    num_referring: int  # the objects that a chain of references could cross


def _measure(node: Any, key: str | None = None) -> _SchemaSize:
    if isinstance(node, dict):
        children = [_measure(child, name) for name, child in node.items()]
    elif isinstance(node, list) and not _is_enum_of_strings(key, node):
        children = [_measure(child) for child in node]
    else:
        return _SchemaSize(1, 0)
    num_referring = sum(child.num_referring for child in children)
    if isinstance(node, dict) and (num_referring > 0 or "$ref" in node):
        num_referring += 1
    return _SchemaSize(1 + sum(child.num_values for child in children), num_referring)


def _is_enum_of_strings(key: str | None, items: list[Any]) -> bool:
    return key == "enum" and all(isinstance(item, str) for item in items)
