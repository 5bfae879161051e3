"""A JSON schema as a rule of an llguidance grammar."""

import json
from collections.abc import Mapping
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

from llguidance import LLMatcher

from ..engine.errors import RequestError

# llguidance recurses along references and along an object's fields. A few times beyond these sizes it overflows the
# stack, which kills the process.
MAX_SCHEMA_VALUES = 5000
MAX_REFERRING_OBJECTS = 500
MAX_STRING_CHARS = 16_384  # each token of a longer pattern or constant would hold up a whole step
MAX_SCHEMA_CHARS = 1 << 20
MAX_OPTIONAL_RUN = 490  # llguidance's parser has room for 2,000 ways on, and each optional property takes four

# At most one space after a comma or a colon: given free whitespace, small models pad until they run out of tokens.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

# llguidance knows these keywords, so its lenient mode keeps them, but it fails at some of their values.
_BOUNDS = frozenset(
    {"pattern", "format", "minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
)
_DATA_KEYWORDS = frozenset({"const", "enum", "default", "examples"})  # what they hold is no schema
_ANNOTATIONS = frozenset({"description", "title", "$comment", "default"})


def strict_rule(schema: Mapping[str, Any]) -> str:
    """The whole schema. A keyword that llguidance cannot enforce makes the grammar invalid."""
    return _rule(checked(schema), lenient=False)


def lenient_rule(schema: Mapping[str, Any]) -> str:
    """As much of a schema as llguidance can enforce."""
    schema = checked(schema)
    if _compiles(schema):
        return _rule(schema, lenient=True)
    loosened = _without_failing_bounds(schema)
    if _compiles(loosened):
        return _rule(loosened, lenient=True)
    return _rule({"type": "object"} if schema.get("type") == "object" else {}, lenient=True)


def _rule(schema: Mapping[str, Any], *, lenient: bool) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _COMPACT | {"lenient": lenient}})


def _compiles(schema: Mapping[str, Any]) -> bool:
    return _is_valid(_rule(schema, lenient=True))


@lru_cache(maxsize=32)  # a job's items have the same tools
def _is_valid(rule: str) -> bool:
    grammar = LLMatcher.grammar_from_lark(f"start: {rule}")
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


def checked(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The schema without its annotations, which bind nothing. Raises RequestError if the rest is past a limit."""
    bare: dict[str, Any] = _without_annotations(dict(schema))
    size = _measure(bare)
    if size.num_values > MAX_SCHEMA_VALUES or size.num_referring > MAX_REFERRING_OBJECTS:
        raise RequestError(
            f"the JSON schema is too large: it has {size.num_values} values (at most {MAX_SCHEMA_VALUES}), and "
            f"{size.num_referring} objects that hold or enclose a `$ref` (at most {MAX_REFERRING_OBJECTS})"
        )
    _check_limit("characters in one `pattern`, `const` or other string", size.longest_string, MAX_STRING_CHARS)
    _check_limit("characters in all its strings", size.num_chars, MAX_SCHEMA_CHARS)
    _check_limit("optional properties in a row", size.longest_optional_run, MAX_OPTIONAL_RUN)
    return bare


def _check_limit(unit: str, size: int, limit: int) -> None:
    if size > limit:
        raise RequestError(f"the JSON schema has {size} {unit}, over the limit of {limit}")


def _without_annotations(node: Any) -> Any:
    """A property with an annotation's name has a schema for its value, and never a string."""
    if isinstance(node, list):
        return list(map(_without_annotations, node))
    if not isinstance(node, dict):
        return node
    kept = ((key, value) for key, value in node.items() if not (key in _ANNOTATIONS and isinstance(value, str)))
    return {key: value if key in _DATA_KEYWORDS else _without_annotations(value) for key, value in kept}


class _SchemaSize(NamedTuple):
    num_values: int = 1  # an `enum` of strings is one
    num_referring: int = 0  # the objects that a chain of references could cross
    num_chars: int = 0
    longest_string: int = 0
    longest_optional_run: int = 0


def _measure(node: Any, key: str | None = None) -> _SchemaSize:
    if isinstance(node, dict):
        children = [_measure(child, name) for name, child in node.items()]
        own = _of_strings(list(node))._replace(longest_optional_run=_longest_optional_run(node))
        if "$ref" in node or any(child.num_referring for child in children):
            own = own._replace(num_referring=1)
    elif not isinstance(node, list):
        return _of_strings([node] if isinstance(node, str) else [])
    elif key == "enum" and set(map(type, node)) <= {str}:
        return _of_strings(node)
    else:
        children = list(map(_measure, node))
        own = _SchemaSize()
    values, referring, chars, strings, runs = zip(own, *children, strict=True)
    return _SchemaSize(sum(values), sum(referring), sum(chars), max(strings), max(runs))


def _of_strings(strings: list[str]) -> _SchemaSize:
    return _SchemaSize(num_chars=sum(map(len, strings)), longest_string=max(map(len, strings), default=0))


def _longest_optional_run(schema: dict[str, Any]) -> int:
    properties, required = schema.get("properties"), schema.get("required")
    if not isinstance(properties, dict):
        return 0
    required_names = {name for name in required if isinstance(name, str)} if isinstance(required, list) else set()
    runs = groupby(properties, required_names.__contains__)
    return max((len(list(names)) for is_required, names in runs if not is_required), default=0)
