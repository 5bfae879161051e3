"""A conversation as one chat template can read it.

Templates refuse or drop some of what their own models write. So each is tried once on sample turns, and a history is
rewritten only where its template failed. Whatever a model has answered can then be sent back to it.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from ..engine.errors import RequestError
from .arguments import escaped
from .conversation import Conversation, Tool, ToolCall, Turn
from .reasoning import MISTRAL_THINK, ReasoningFormat
from .tool_formats import (
    DEEPSEEK,
    DEEPSEEK_FENCED,
    FUNCTOOLS,
    GEMMA,
    GRANITE,
    HARMONY,
    MISTRAL,
    MISTRAL_ARGS,
    MISTRAL_CALL_ID,
    QWEN,
    ToolFormat,
)

Render = Callable[[Conversation], str]  # raises RequestError if the template refuses

_TOOL_INSTRUCTIONS = """You can use these tools:
{tools}

To use one, answer in this form:
{example}"""
_EXAMPLE_CALL = ToolCall("", "the tool's name", {"an argument": "its value"})

# Each template of these formats wants a past call in a shape of its own, and shows any other wrongly or not at all.
_ALWAYS_SPELT_OUT = (DEEPSEEK, DEEPSEEK_FENCED, FUNCTOOLS)

_SAMPLE_TOOL = Tool("look_up", "Looks a word up.", {"type": "object", "properties": {}})
_UNDESCRIBED_TOOL = replace(_SAMPLE_TOOL, description=None)
_SAMPLE_QUESTION = Turn("user", "Is it a word?")
_SAMPLE_WORDS = ("aardvark", "zebra")


class HistoryFitter:
    def __init__(
        self, tool_format: ToolFormat | None, reasoning_format: ReasoningFormat | None, render: Render
    ) -> None:
        """The formats are the template's own, if it has ones that we know."""
        self._tool_format = tool_format
        takes_call = _takes(render, "", num_calls=1)
        self._spells_out_calls = tool_format in _ALWAYS_SPELT_OUT or (tool_format is GRANITE and not takes_call)
        self._spells_out_reasoning = reasoning_format is MISTRAL_THINK and not _shows_reasoning(render)
        self._needs_descriptions = _takes_tool(render, _SAMPLE_TOOL) and not _takes_tool(render, _UNDESCRIBED_TOOL)
        self.example_call: str | None = None  # ends the system message, if the tools have to be described there
        if tool_format in (DEEPSEEK, DEEPSEEK_FENCED) and not _shows_tools(render):
            self.example_call = _written([_EXAMPLE_CALL], tool_format)
        self._needs_single_calls = takes_call and not _takes(render, "", num_calls=2)
        self._needs_calls_alone = takes_call and not _takes(render, "Yes.", num_calls=1)
        self._needs_content = _takes(render, "Yes.", num_calls=0) and not _takes(render, "", num_calls=0)

    def fit(self, conversation: Conversation) -> Conversation:
        turns = conversation.turns
        tools = conversation.tools
        if self._tool_format is None:
            turns = _spell_out_tools(turns, tools)
            tools = ()
        elif self._spells_out_calls:
            turns = [_spell_out_calls(turn, self._tool_format) for turn in turns]
        if tools and self.example_call is not None:
            turns = _with_system_text(turns, _instructions(tools, self.example_call))
            tools = ()
        if self._tool_format is GEMMA:
            turns = [_with_content_as_reasoning(turn) for turn in turns]
        if self._tool_format is HARMONY:
            turns = [_with_reasoning_as_content(turn) for turn in turns]
        if self._needs_descriptions:
            tools = [replace(tool, description=tool.description or "") for tool in tools]
        if self._needs_single_calls:
            turns = _one_call_a_turn(turns)
        if self._needs_calls_alone:
            turns = [replace(turn, content="") if turn.tool_calls else turn for turn in turns]
        if self._spells_out_reasoning:
            turns = [_with_reasoning_in_tags(turn, MISTRAL_THINK) for turn in turns]
        if self._needs_content:
            num_ended = len(turns) - conversation.continue_final_message
            turns = [*map(_with_content, turns[:num_ended]), *turns[num_ended:]]
        if self._tool_format in (MISTRAL, MISTRAL_ARGS, MISTRAL_CALL_ID):
            turns = [_with_short_ids(turn) for turn in turns]
        return replace(conversation, turns=turns, tools=tools)


def template_message(turn: Turn) -> dict[str, Any]:
    """A turn as transformers' chat templates read it. They test whether a key is there, so empty ones are left out."""
    calls = [{"id": call.id, "type": "function", "function": _template_call(call)} for call in turn.tool_calls]
    optional = {
        "name": turn.name,
        "tool_calls": calls,
        "tool_call_id": turn.tool_call_id,
        "reasoning_content": turn.reasoning,
    }
    return {"role": turn.role, "content": turn.content} | {key: value for key, value in optional.items() if value}


def template_function(tool: Tool) -> dict[str, Any]:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters, "strict": tool.strict}
    return {key: value for key, value in fields.items() if value is not None}


def _template_call(call: ToolCall) -> dict[str, Any]:
    return {"name": call.name, "arguments": call.arguments}


def _takes(render: Render, content: str, num_calls: int) -> bool:
    """Whether the template renders a history that has such an answer in it, and shows all of its calls."""
    words = _SAMPLE_WORDS[:num_calls]
    calls = [ToolCall(f"{index:09}", _SAMPLE_TOOL.name, {"word": word}) for index, word in enumerate(words)]
    results = [Turn("tool", "Found.", tool_call_id=call.id) for call in calls]
    turns = [_SAMPLE_QUESTION, Turn("assistant", content, tool_calls=calls), *(results or [_SAMPLE_QUESTION])]
    return _shows(render, Conversation(turns, tools=[_SAMPLE_TOOL] if calls else ()), words)


def _takes_tool(render: Render, tool: Tool) -> bool:
    return _shows(render, Conversation([_SAMPLE_QUESTION], tools=[tool]), words=())


def _shows_tools(render: Render) -> bool:
    return _shows(render, Conversation([_SAMPLE_QUESTION], tools=[_SAMPLE_TOOL]), [_SAMPLE_TOOL.name])


def _shows_reasoning(render: Render) -> bool:
    answer = Turn("assistant", "Yes.", reasoning=" ".join(_SAMPLE_WORDS))
    return _shows(render, Conversation([_SAMPLE_QUESTION, answer], add_generation_prompt=False), _SAMPLE_WORDS)


def _shows(render: Render, sample: Conversation, words: Sequence[str]) -> bool:
    try:
        prompt = render(sample)
    except RequestError:
        return False
    return all(word in prompt for word in words)


def _with_system_text(turns: Sequence[Turn], text: str) -> list[Turn]:
    """`text` ends the system message, which is added if there is none."""
    first, *rest = turns
    if first.role == "system":
        return [replace(first, content=f"{first.content}\n\n{text}"), *rest]
    return [Turn("system", text), *turns]


def _with_content(turn: Turn) -> Turn:
    is_empty_answer = turn.role == "assistant" and not turn.content and not turn.tool_calls
    return replace(turn, content=" ") if is_empty_answer else turn


def _one_call_a_turn(turns: Sequence[Turn]) -> list[Turn]:
    """Give each call a turn of its own, followed by its result."""
    split: list[Turn] = []
    for turn, results in _with_results(turns):
        if len(turn.tool_calls) < 2:
            split += (turn, *results)
            continue
        place_of_id = {call.id: place for place, call in enumerate(turn.tool_calls) if call.id}
        rounds = [[Turn("assistant", "", tool_calls=[call])] for call in turn.tool_calls]
        rounds[0] = [replace(turn, tool_calls=turn.tool_calls[:1])]
        for place, result in enumerate(results):  # one that names no call answers the call in its own place
            rounds[place_of_id.get(result.tool_call_id or "", min(place, len(rounds) - 1))].append(result)
        split += (each for round_turns in rounds for each in round_turns)
    return split


def _with_results(turns: Sequence[Turn]) -> list[tuple[Turn, list[Turn]]]:
    """The turns, each with the tool results that follow it."""
    groups: list[tuple[Turn, list[Turn]]] = []
    for turn in turns:
        if turn.role == "tool" and groups:
            groups[-1][1].append(turn)
        else:
            groups.append((turn, []))
    return groups


def _spell_out_tools(turns: Sequence[Turn], tools: Sequence[Tool]) -> list[Turn]:
    """Put tools, calls and results into plain turns, in Qwen's format, for a template that would drop them."""
    plain: list[Turn] = []
    for are_results, run in groupby(turns, lambda turn: turn.role == "tool"):
        if are_results:  # they make one turn, as many templates insist that turns alternate
            results = (f"<tool_response>\n{turn.content}\n</tool_response>" for turn in run)
            plain.append(Turn("user", "\n".join(results)))
        else:
            plain += (_spell_out_calls(turn, QWEN) for turn in run)
    if tools:
        instructions = _instructions(tools, _written([_EXAMPLE_CALL], QWEN))
        # The tools go into the first turn, whatever its role, as some templates refuse a system message.
        plain[0] = replace(plain[0], content=f"{instructions}\n\n{plain[0].content}")
    return plain


def _instructions(tools: Sequence[Tool], example: str) -> str:
    listed = "\n".join(json.dumps(template_function(tool), ensure_ascii=False) for tool in tools)
    return _TOOL_INSTRUCTIONS.format(tools=listed, example=example)


def _spell_out_calls(turn: Turn, form: ToolFormat) -> Turn:
    if not turn.tool_calls:
        return turn
    return Turn(turn.role, turn.content + _written(turn.tool_calls, form))


def _written(calls: Sequence[ToolCall], form: ToolFormat) -> str:
    """The calls as the model would write them, in a format whose arguments are JSON."""
    written = [
        form.head.replace("NAME", escaped(call.name)) + json.dumps(call.arguments, ensure_ascii=False) + form.tail
        for call in calls
    ]
    return form.begin + form.between.join(written) + form.end


def _with_content_as_reasoning(turn: Turn) -> Turn:
    """Gemma's template puts a call's content after its result, and ends the turn that the model has yet to finish."""
    if not turn.tool_calls or not turn.content:
        return turn
    return replace(turn, content="", reasoning="\n\n".join(filter(None, [turn.reasoning, turn.content.strip()])))


def _with_reasoning_as_content(turn: Turn) -> Turn:
    """gpt-oss must see the reasoning that led to a call, and its template takes a call's content for that.

    The template refuses a call that has both.
    """
    if not turn.tool_calls or not turn.reasoning:
        return turn
    return replace(turn, content="\n\n".join(filter(None, [turn.reasoning, turn.content])), reasoning=None)


def _with_reasoning_in_tags(turn: Turn, form: ReasoningFormat) -> Turn:
    """Mistral's templates look for reasoning only in a message's content."""
    if not turn.reasoning:
        return turn
    return replace(turn, content=form.open + turn.reasoning + form.close + turn.content, reasoning=None)


def _with_short_ids(turn: Turn) -> Turn:
    """Mistral's templates refuse a call id that is not nine letters or digits."""

    def shorten(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    calls = [replace(call, id=shorten(call.id)) for call in turn.tool_calls]
    tool_call_id = shorten(turn.tool_call_id or "") if turn.role == "tool" else None
    return replace(turn, tool_calls=calls, tool_call_id=tool_call_id)
