"""The llguidance grammar that holds an answer to a format or to tool calls. Workers enforce it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .argument_rules import ArgumentRules
from .bare_key_grammar import BareKeyGrammar
from .conversation import Tool
from .literals import ANY_TEXT, is_plain, literal, without
from .pair_grammar import pairs_rule
from .prompt import Opening
from .reasoning import ReasoningFormat, Thinking
from .schema import lenient_rule, strict_rule
from .tool_formats import BareKeys, Pairs, ToolFormat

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
    rules = {"answer": _answer_rule(calls, opening, added_ids, has_format=answer_format is not None)}
    if calls is not None:
        rules |= _call_rules(calls, added_ids)

    match thinking:
        case Thinking.POSSIBLE:
            rules["start"] = rf'("\n"? {literal(form.open, added_ids)} thought)? answer'  # GLM breaks the line first
        case Thinking.UNDER_WAY:
            rules["start"] = "thought answer"
        case Thinking.OVER:
            rules["start"] = "answer"
    if thinking is not Thinking.OVER:
        rules |= _thought_rules(form, added_ids)

    grammars = [{"lark_grammar": "\n".join(f"{name}: {rule}" for name, rule in rules.items())}]
    if answer_format is not None:
        grammars.append({"name": "format", "lark_grammar": answer_format})
    return json.dumps({"grammars": grammars})


def _thought_rules(form: ReasoningFormat, added_ids: Mapping[str, int]) -> dict[str, str]:
    """The rules up to `thought`, which is what follows the opening tag until the answer."""
    close = literal(form.close, added_ids)
    line_breaks = "" if form.needs_answer_head else r"/\n\n?/?"
    if is_plain(form.close, added_ids):
        return {"THOUGHT": f"(/{ANY_TEXT}/ & {without(form.close)}) {close}", "thought": f"THOUGHT {line_breaks}"}
    return {"THOUGHT": f"/{ANY_TEXT}/", "thought": f"THOUGHT {close} {line_breaks}"}


def _answer_rule(
    calls: AllowedCalls | None, opening: Opening, added_ids: Mapping[str, int], *, has_format: bool
) -> str:
    form = opening.reasoning_format
    has_head = form.needs_answer_head and opening.thinking is not Thinking.OVER
    head = literal(form.answer_head, added_ids) if has_head else ""  # comes before whatever is not a call
    formatted = f"{head} @format"
    if form.answer_end:
        formatted = f"({literal(form.answer_head, added_ids)})? @format ({literal(form.answer_end, added_ids)})?"

    if calls is None:
        return formatted
    if calls.required:
        return "calls"
    if has_format:
        return f"calls | {formatted}"
    return f"calls | {head} PROSE?" if has_head else "PROSE? | prose_and_calls"


def _call_rules(calls: AllowedCalls, added_ids: Mapping[str, int]) -> dict[str, str]:
    """The rules up to `calls` and `prose_and_calls`. `PROSE` is text in which no call begins."""
    form = calls.format
    rules: dict[str, str] = {}
    alternatives = []
    for index, tool in enumerate(calls.tools):
        name = f"arguments{index}"
        rules |= _argument_rules(name, tool, form, added_ids)
        head = form.head.replace("NAME", tool.name)
        alternatives.append(f"{literal(head, added_ids)} {name} {literal(form.tail, added_ids)}")
    rules["call"] = " | ".join(alternatives)

    further_calls = f"({literal(form.between, added_ids)} call)*" if calls.parallel and not form.single else ""
    rules["call_list"] = f"call {further_calls} {literal(form.end, added_ids)}"
    begin = literal(form.begin, added_ids)
    rules["calls"] = f"{begin} call_list"

    opening = r"\s*\{" if form.bare else ANY_TEXT + re.escape(form.openers[0])
    rules["PROSE"] = f"/{ANY_TEXT}/ & ~/{opening}{ANY_TEXT}/"
    if begin and is_plain(form.begin, added_ids):
        rules["PROSE_AND_BEGIN"] = f"PROSE {begin}"
        rules["prose_and_calls"] = "PROSE_AND_BEGIN call_list"
    else:
        rules["prose_and_calls"] = "PROSE? calls"
    return rules


def _argument_rules(name: str, tool: Tool, form: ToolFormat, added_ids: Mapping[str, int]) -> dict[str, str]:
    """The rule called `name` matches the tool's arguments. The others are those that it refers to."""
    if form.notation is None:
        return {name: _object_rule(tool)}
    rules = ArgumentRules(name, tool, added_ids)
    match form.notation:
        case Pairs() as pairs:
            whole = pairs_rule(pairs, rules)
        case BareKeys() as bare_keys:
            whole = BareKeyGrammar(bare_keys, rules).arguments()
    return rules.by_name | {name: whole}


def _object_rule(tool: Tool) -> str:
    parameters = {**(tool.parameters or _NO_PARAMETERS), "type": "object"}
    return strict_rule(parameters) if tool.strict else lenient_rule(parameters)
