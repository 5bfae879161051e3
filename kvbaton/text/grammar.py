"""The llguidance grammar that holds an answer to a JSON schema or to tool calls. Workers enforce it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher

from ..engine.errors import RequestError
from .reasoning import CLOSE, OPEN, Thinking
from .tools import TAGS, ToolFormat

# At most one space after a comma or a colon: given free whitespace, small models pad until they run out of tokens.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_TAG = re.compile(f"({'|'.join(map(re.escape, (*TAGS, OPEN, CLOSE)))})")
_ANY = "(?s:.*)"
# llguidance recurses along references and along an object's fields. A few times beyond these sizes it overflows the
# stack, which kills the process.
MAX_SCHEMA_VALUES, MAX_REFERRING_OBJECTS = 5000, 500


@dataclass(frozen=True)
class Function:
    name: str
    parameters: Mapping[str, Any]
    strict: bool  # otherwise, keywords that llguidance cannot enforce are passed over


@dataclass(frozen=True)
class Tools:
    """The calls that an answer may make."""

    form: ToolFormat
    functions: Sequence[Function]
    required: bool
    parallel: bool


def build_grammar(
    schema: Mapping[str, Any] | None, tools: Tools | None, thinking: Thinking, added_ids: Mapping[str, int]
) -> str | None:
    """Reasoning, where the model may reason, then calls or an answer. None if there is nothing to enforce."""
    if schema is None and not (tools and (tools.required or any(function.strict for function in tools.functions))):
        return None

    def literal(text: str) -> str:  # a grammar's strings never match added tokens, so those are given by id
        parts = filter(None, _TAG.split(text))
        return " ".join(f"<[{added_ids[part]}]>" if part in added_ids else json.dumps(part) for part in parts)

    rules = {"answer": "value", "THOUGHT": f"/{_ANY}/"}
    if schema is not None:
        rules["value"] = _json(schema, strict=True)
    if tools is not None:
        form = tools.form
        calls = []
        for index, function in enumerate(tools.functions):
            rules[f"arguments{index}"] = _json({**function.parameters, "type": "object"}, strict=function.strict)
            calls.append(f"{literal(form.head.replace('NAME', function.name))} arguments{index} {literal(form.tail)}")
        rules["call"] = " | ".join(calls)
        more = f"({literal(form.between)} call)*" if tools.parallel else ""
        rules["calls"] = f"{literal(form.begin)} call {more} {literal(form.end)}"
        opening = r"\s*\{" if form.bare else _ANY + re.escape(form.openers[0])
        rules["PROSE"] = f"/{_ANY}/ & ~/{opening}{_ANY}/"
        rules["answer"] = "calls" if tools.required else "PROSE? calls?" if schema is None else "calls | value"
    rules["start"] = "answer"
    if thinking is not Thinking.OVER:
        rules["thought"] = rf"THOUGHT {literal(CLOSE)} /\n\n?/?"
        rules["start"] = "thought answer" if thinking is Thinking.UNDER_WAY else f"({literal(OPEN)} thought)? answer"
    return LLMatcher.grammar_from_lark("\n".join(f"{name}: {rule}" for name, rule in rules.items()))


def _json(schema: Mapping[str, Any], *, strict: bool) -> str:
    num_values, num_referring = _measure(schema)
    if num_values > MAX_SCHEMA_VALUES or num_referring > MAX_REFERRING_OBJECTS:
        raise RequestError(
            f"the JSON schema is too large: it has {num_values} values (at most {MAX_SCHEMA_VALUES}), and "
            f"{num_referring} objects that hold or enclose a `$ref` (at most {MAX_REFERRING_OBJECTS})"
        )
    return "%json " + json.dumps({**schema, "x-guidance": _COMPACT | {"lenient": not strict}})


def _measure(node: Any, key: object = None) -> tuple[int, int]:
    """Count the values, with an `enum` of strings as one, and the objects that a chain of references could cross."""
    if not isinstance(node, (dict, list)) or (key == "enum" and _is_strings(node)):
        return 1, 0
    num_values, num_referring = 1, 0
    for name, child in node.items() if isinstance(node, dict) else enumerate(node):
        values, referring = _measure(child, name)
        num_values, num_referring = num_values + values, num_referring + referring
    return num_values, num_referring + (isinstance(node, dict) and (num_referring > 0 or "$ref" in node))


def _is_strings(node: Any) -> bool:
    return isinstance(node, list) and all(isinstance(item, str) for item in node)
