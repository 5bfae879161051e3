"""What a tool's schema says of one argument. A format that writes strings bare needs that, to tell 7 from "7"."""

from collections.abc import Iterator, Mapping
from typing import Any

Schema = Mapping[str, Any]

_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_DEFINITIONS = ("$defs", "definitions")
_MAX_BRANCHES = 256  # that are followed, so that references in a circle end


def json_type(value: object) -> str:
    return _JSON_TYPES.get(type(value), "null")


def properties(parameters: Schema) -> Schema:
    found = parameters.get("properties")
    return found if isinstance(found, dict) else {}


def definitions(parameters: Schema) -> Schema:
    return {keyword: parameters[keyword] for keyword in _DEFINITIONS if keyword in parameters}


def alternatives(parameters: Schema, name: str) -> list[Schema]:
    """The schemas of which the argument must match one. Each has a single `type`, or none if any will do."""
    return alternatives_of(properties(parameters).get(name), parameters)


def alternatives_of(part: object, parameters: Schema) -> list[Schema]:
    """The same for a part of `parameters` at any depth."""
    found: list[Schema] = []
    branches = [part]
    for _ in range(_MAX_BRANCHES):
        if not branches:
            break
        schema = branches.pop(0)
        if not isinstance(schema, dict):
            found.append({})
        elif further := _branches(schema, parameters):
            branches += further
        else:
            found += _by_type(schema)
    return found or [{}]


def _branches(schema: Schema, parameters: Schema) -> list[Any]:
    """Each keeps the keywords that stood beside the reference or the list."""
    keyword = next((keyword for keyword in ("$ref", "anyOf", "oneOf") if keyword in schema), None)
    if keyword is None:
        return []
    beside = {key: value for key, value in schema.items() if key != keyword}
    branches = [_referred(schema[keyword], parameters)] if keyword == "$ref" else schema[keyword]
    if not isinstance(branches, list):
        return []
    return [beside | branch for branch in branches if isinstance(branch, dict)]


def _referred(reference: object, parameters: Schema) -> object:
    if reference == "#":
        return parameters
    keyword, _, name = str(reference).removeprefix("#/").partition("/")
    defined = definitions(parameters).get(keyword)
    return defined.get(name) if isinstance(defined, dict) else None


def _by_type(schema: Schema) -> Iterator[Schema]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    types = schema.get("type")
    if isinstance(values, list):
        for each in dict.fromkeys(map(json_type, values)):
            yield {"type": each, "enum": [value for value in values if json_type(value) == each]}
    elif isinstance(types, list):
        yield from ({**schema, "type": each} for each in types)
    else:
        yield schema
