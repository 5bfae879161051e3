"""The rules that hold arguments to a tool's schema, where a format writes them with `BareKeys` and not as JSON.

Keys come in alphabetical order, in which Gemma's template shows the model both a tool's parameters and its past calls.
"""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from .argument_rules import OF_OBJECTS, REMARKS, ArgumentRules
from .parameters import Schema, alternatives_of, properties
from .tool_formats import BareKeys

_OF_ARRAYS = {"type", "items", "minItems", "maxItems"}
_ANY_VALUE = {"type": ["string", "number", "boolean", "null", "array", "object"]}
_BARE_KEY = r'[^\s"<:{}]+( [^\s"<:{}]+)*'  # any other key has to be written as a string
_MAX_DEPTH = 64  # of arrays and objects, as both this module and llguidance recurse into them


class _Members(NamedTuple):
    """One or more neighbouring members of an object, with commas between them."""

    term: str
    required: bool  # whether one of them is


class BareKeyGrammar:
    """A method that returns text returns a term, and adds the rules that it refers to."""

    def __init__(self, notation: BareKeys, rules: ArgumentRules) -> None:
        self._notation = notation
        self._rules = rules
        self._name_of_schema: dict[str, str] = {}  # so that a schema can refer to itself

    def arguments(self) -> str:
        parameters = self._rules.parameters or {"properties": {}}
        schemas = self._alternatives({**parameters, "type": "object"})
        return " | ".join(self._object(schema, depth=0) for schema in schemas)

    def _value(self, part: object, depth: int) -> str:
        schema = {key: value for key, value in part.items() if key not in REMARKS} if isinstance(part, dict) else {}
        key = json.dumps(schema, sort_keys=True)
        if key in self._name_of_schema:
            return self._name_of_schema[key]
        if schema and depth > _MAX_DEPTH:
            self._rules.pass_over(f"a depth of more than {_MAX_DEPTH}")
            return self._value({}, depth)
        name = self._name_of_schema[key] = self._rules.add("")
        alternatives = self._alternatives(schema or _ANY_VALUE)
        self._rules.by_name[name] = " | ".join(self._alternative(each, depth) for each in alternatives)
        return name

    def _alternatives(self, schema: Schema) -> list[Schema]:
        """A branch's keywords replace those beside the list, which is wrong for the members of an object."""
        branching = schema.keys() & {"anyOf", "oneOf"}
        if branching and schema.keys() & {"properties", "required"}:
            self._rules.pass_over(min(branching))
            schema = {key: value for key, value in schema.items() if key not in branching}
        return alternatives_of(schema, self._rules.parameters)

    def _alternative(self, schema: Schema, depth: int) -> str:
        match schema.get("type"):
            case "string":
                return self._string(schema)
            case "integer" | "number" | "boolean" | "null":
                return self._rules.json_value(schema)
            case "array" | "object" if isinstance(schema.get("enum"), list):
                return " | ".join(map(self._constant, schema["enum"]))
            case "array":
                return self._array(schema, depth)
            case "object":
                return self._object(schema, depth)
            case None if "properties" in schema:
                return self._object(schema, depth)
            case None if "items" in schema:
                return self._array(schema, depth)
            case _:
                self._rules.check_keywords(schema, known=set())
                return self._value({}, depth)

    def _string(self, schema: Schema) -> str:
        quote = self._notation.quote
        return f"{self._rules.literal(quote)} {self._rules.bare_string(schema, quote)}"

    def _constant(self, value: object) -> str:
        if isinstance(value, dict):
            members = [f'{self._key(key)} ":" {self._constant(value[key])}' for key in sorted(value, key=str.lower)]
            return '"{" ' + ' "," '.join(members) + ' "}"'
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, str):
            return self._string({"enum": [value]})
        return json.dumps(json.dumps(value))

    def _array(self, schema: Schema, depth: int) -> str:
        self._rules.check_keywords(schema, _OF_ARRAYS)
        least, most = self._rules.bounds(schema, "minItems", "maxItems")
        if most == 0 or schema.get("items") is False:
            return '"[" "]"'
        if isinstance(schema.get("items"), list):
            self._rules.pass_over("items")
        item = self._value(schema.get("items"), depth + 1)
        num_further = f"{max(least - 1, 0)},{'' if most is None else most - 1}"
        further = "" if most == 1 else f'("," {item}){{{num_further}}}'
        return f'"[" ({item} {further}){"" if least else "?"} "]"'

    def _object(self, schema: Schema, depth: int) -> str:
        """An object that names its keys gets no others."""
        self._rules.check_keywords(schema, OF_OBJECTS)
        listed = schema.get("required")
        required = {key for key in listed if isinstance(key, str)} if isinstance(listed, list) else set()
        others = schema.get("additionalProperties", "properties" not in schema)
        parts = {**dict.fromkeys(sorted(required), others), **properties(schema)}
        members = [
            _Members(f'{self._key(key)} ":" {self._value(parts[key], depth + 1)}', key in required)
            for key in sorted(parts, key=str.lower)
            if parts[key] is not False or key in required
        ]
        if members:
            joined = self._joined(members)
            return f'"{{" ({joined.term}){"" if joined.required else "?"} "}}"'
        if others is False:
            return '"{" "}"'
        member = self._rules.add(f'/{_BARE_KEY}/ ":" {self._value(others, depth + 1)}')
        return f'"{{" ({member} ("," {member})*)? "}}"'

    def _key(self, key: str) -> str:
        if re.fullmatch(_BARE_KEY, key):
            return json.dumps(key, ensure_ascii=False)
        return self._string({"enum": [key]})

    def _joined(self, members: Sequence[_Members]) -> _Members:
        """Halving them keeps the rules few and shallow, however many may be left out."""
        if len(members) == 1:
            return _Members(self._rules.add(members[0].term), members[0].required)
        first = self._joined(members[: len(members) // 2])
        second = self._joined(members[len(members) // 2 :])
        options = [f'{first.term} "," {second.term}']
        if not second.required:
            options.append(first.term)
        if not first.required:
            options.append(second.term)
        return _Members(self._rules.add(" | ".join(options)), first.required or second.required)
