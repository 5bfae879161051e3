"""The rule that holds arguments to a tool's schema, where a format writes them as `Pairs` and not as JSON."""

import json

from .argument_rules import OF_OBJECTS, ArgumentRules
from .parameters import Schema, alternatives, properties
from .tool_formats import Pairs


def pairs_rule(pairs: Pairs, rules: ArgumentRules) -> str:
    """The arguments, in the schema's order. The rules that this one refers to are added to `rules`."""
    parameters = rules.parameters
    rules.check_keywords(parameters, OF_OBJECTS)
    required = parameters.get("required")
    terms = []
    for key in properties(parameters):
        values = " | ".join(_value(schema, pairs, rules) for schema in alternatives(parameters, key))
        pair = rules.add(f"{rules.literal(pairs.key.replace('KEY', key))} ({values})")
        terms.append(pair if isinstance(required, list) and key in required else f"{pair}?")
    return " ".join([*terms, rules.literal(pairs.end)])


def _value(schema: Schema, pairs: Pairs, rules: ArgumentRules) -> str:
    """A value and its end."""
    if schema.get("type") == "string":
        return rules.bare_string(schema, pairs.value_end)
    spellings = [rules.json_value(schema)]
    if pairs.python_constants:
        spellings += [json.dumps(repr(constant)) for constant in _constants(schema)]
    return f"({' | '.join(spellings)}) {rules.literal(pairs.value_end)}"


def _constants(schema: Schema) -> list[bool | None]:
    """Which of true, false and null the schema names as allowed."""
    if schema.get("type") == "null":
        return [None]
    if schema.get("type") == "boolean":
        return [value for value in (True, False) if value in schema.get("enum", [value])]
    return []
