"""The llguidance grammar that holds an answer to a format or to tool calls. Workers enforce it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .conversation import Tool
from .literals import ANY_TEXT, literal
from .pair_grammar import PairRules
from .prompt import Opening
from .reasoning import Thinking
from .schema import lenient_rule, strict_rule
from .tool_formats import ToolFormat

_NO_PARAMETERS = {"additionalProperties": False}


@dataclass(frozen=True)
class AllowedCalls:
    """The tool calls that an answer may make."""

    format: ToolFormat
    tools: Sequence[Tool]
    required: bool
    parallel: bool
    others_shown: bool = False  # the prompt also describes tools that may not be called

    @property
    def enforced(self) -> bool:
        """Whether these calls need a grammar even when the answer has no format."""
        return self.required or self.others_shown or any(tool.strict for tool in self.tools)


def build_grammar(
    answer_format: str | None, calls: AllowedCalls | None, opening: Opening, added_ids: Mapping[str, int]
) -> str | None:
    """Reasoning, where the model may reason, then calls or an answer. None if there is nothing to enforce.

    `answer_format` is a Lark grammar. It stays a grammar of its own, so that its rules cannot meet ours.
    """
    if answer_format is None and (calls is None or not calls.enforced):
        return None

    thinking, form = opening.thinking, opening.reasoning_format
    head = "" if thinking is Thinking.OVER else literal(form.answer_head, added_ids)
    rules = {"answer": _answer_rule(calls, head, has_format=answer_format is not None), "THOUGHT": f"/{ANY_TEXT}/"}
    if calls is not None:
        rules |= _call_rules(calls, added_ids)

    match thinking:
        case Thinking.POSSIBLE:
            rules["start"] = f"({literal(form.open, added_ids)} thought)? answer"
        case Thinking.UNDER_WAY:
            rules["start"] = "thought answer"
        case Thinking.OVER:
            rules["start"] = "answer"
    if thinking is not Thinking.OVER:
        line_breaks = "" if head else r"/\n\n?/?"
        rules["thought"] = f"THOUGHT {literal(form.close, added_ids)} {line_breaks}"

    grammars = [{"lark_grammar": "\n".join(f"{name}: {rule}" for name, rule in rules.items())}]
    if answer_format is not None:
        grammars.append({"name": "format", "lark_grammar": answer_format})
    return json.dumps({"grammars": grammars})


def _answer_rule(calls: AllowedCalls | None, head: str, *, has_format: bool) -> str:
    """`head` comes before whatever is not a call."""
    if calls is None:
        return f"{head} @format"
    if calls.required:
        return "calls"
    if has_format:
        return f"calls | {head} @format"
    return f"calls | {head} PROSE?" if head else "PROSE? calls?"


def _call_rules(calls: AllowedCalls, added_ids: Mapping[str, int]) -> dict[str, str]:
    """The rules up to `calls`, and `PROSE`, which is text in which no call begins."""
    form = calls.format
    rules = {}
    alternatives = []
    for index, tool in enumerate(calls.tools):
        name = f"arguments{index}"
        if form.pairs is None:
            rules[name] = _object_rule(tool)
        else:
            rules |= PairRules(name, tool, form.pairs, added_ids).rules
        head = form.head.replace("NAME", tool.name)
        alternatives.append(f"{literal(head, added_ids)} {name} {literal(form.tail, added_ids)}")
    rules["call"] = " | ".join(alternatives)

    further_calls = f"({literal(form.between, added_ids)} call)*" if calls.parallel and not form.single else ""
    rules["calls"] = f"{literal(form.begin, added_ids)} call {further_calls} {literal(form.end, added_ids)}"

    opening = r"\s*\{" if form.bare else ANY_TEXT + re.escape(form.openers[0])
    rules["PROSE"] = f"/{ANY_TEXT}/ & ~/{opening}{ANY_TEXT}/"
    return rules


def _object_rule(tool: Tool) -> str:
    parameters = {**(tool.parameters or _NO_PARAMETERS), "type": "object"}
    return strict_rule(parameters) if tool.strict else lenient_rule(parameters)
