"""Anthropic's `/v1/messages` and its `count_tokens`: the next turn after messages that are lists of blocks."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, takewhile

from msgspec.structs import replace

from ...engine.errors import RequestError
from ...text.conversation import Conversation, Tool, ToolCall, ToolChoice, Turn
from ..generation import Generation
from ..json_body import Json, parse_object
from ..preprocessor import Preprocessor
from .dialect import Dialect, Parsed, Query
from .messages_body import (
    AnyMessage,
    AssistantMessage,
    Block,
    CountTokensBody,
    MessagesBody,
    SystemMessage,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    ToolUseChoice,
)
from .messages_json import MessagesRenderer, error_json
from .turn_body import validate_turn_body

# Claude Code begins its system prompt with a block for Anthropic's billing. It varies, which defeats the prefix cache.
_BILLING_BLOCK = "x-anthropic-billing-header:"


def _parse(raw: bytes, preprocessor: Preprocessor, max_model_len: int) -> Parsed:
    body = validate_turn_body(parse_object(raw, preprocessor.limits.json_depth), MessagesBody, preprocessor)
    output_format = body.output_config.format or body.output_format
    options = body.options(None, body.stop_sequences, output_format.schema if output_format else None)
    generation = preprocessor.from_conversation(_conversation(body), options, max_model_len)
    return Parsed(_at_most(generation, body.max_tokens), MessagesRenderer(body, generation.model))


def _at_most(generation: Generation, max_tokens: int) -> Generation:
    """Clients must send `max_tokens`, and send large ones. So more than the context has room for is no error here."""
    [request] = generation.requests
    return dataclasses.replace(generation, requests=[replace(request, max_tokens=min(max_tokens, request.max_tokens))])


def _count_tokens(raw: bytes, preprocessor: Preprocessor, max_model_len: int) -> Json:
    body = validate_turn_body(parse_object(raw, preprocessor.limits.json_depth), CountTokensBody, preprocessor)
    return {"input_tokens": len(preprocessor.tokenize_conversation(_conversation(body)))}


def _conversation(body: CountTokensBody) -> Conversation:
    turns = list(_turns([SystemMessage(body.system), *body.messages]))
    if turns and turns[-1] == Turn("assistant", "", tool_calls=[]):  # a prefill of nothing
        turns.pop()
    if not turns:
        raise RequestError("`messages` has no content")
    is_prefill = turns[-1].role == "assistant"
    if is_prefill and (turns[-1].tool_calls or not turns[-1].content):
        raise RequestError(
            "a final assistant message is continued, so it needs text and no `tool_use`: add a user message after it"
        )

    tools = [] if body.tool_choice.type == "none" else body.tools
    thinking = body.thinking
    return Conversation(
        turns=turns,
        tools=[Tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in tools],
        tool_choice=_tool_choice(body.tool_choice),
        template_variables=body.template_variables(
            enable_thinking=thinking.type != "disabled" if thinking else None,
            thinking_budget=thinking.budget_tokens if thinking else None,
            reasoning_effort=body.output_config.effort,
        ),
        add_generation_prompt=not is_prefill,
        continue_final_message=is_prefill,
    )


def _tool_choice(choice: ToolUseChoice) -> ToolChoice:
    if choice.type == "tool":
        return ToolChoice(required=True, name=choice.name, parallel=False)
    return ToolChoice(required=choice.type == "any", parallel=not choice.disable_parallel_tool_use)


def _turns(messages: Sequence[AnyMessage]) -> Iterator[Turn]:
    """Messages in a row from one side are one message, as they are for Anthropic.

    Many templates refuse or drop a system turn that is not the first, so a later one is on the user's side.
    """
    opening = list(takewhile(lambda message: isinstance(message, SystemMessage), messages))
    yield from _system_turns(_all_blocks(opening))
    for is_assistant, group in groupby(messages[len(opening) :], lambda message: isinstance(message, AssistantMessage)):
        if is_assistant:
            yield _assistant_turn(_all_blocks(group))
        else:
            yield from _user_turns(_all_blocks(group))


def _system_turns(blocks: Sequence[Block]) -> Iterator[Turn]:
    if texts := [text for text in _texts(blocks) if text and not text.startswith(_BILLING_BLOCK)]:
        yield Turn("system", "\n".join(texts))


def _user_turns(blocks: Sequence[Block]) -> Iterator[Turn]:
    """Each result is a turn of its own, and comes straight after the calls."""
    results = [block for block in blocks if isinstance(block, ToolResultBlock)]
    for result in results:
        text = "\n".join(_texts(_blocks(result.content or "")))
        yield Turn("tool", f"Error: {text}" if result.is_error else text, tool_call_id=result.tool_use_id)
    texts = _texts(blocks)
    if texts or not results:
        yield Turn("user", "\n".join(texts))


def _assistant_turn(blocks: Sequence[Block]) -> Turn:
    calls = [ToolCall(block.id, block.name, block.input) for block in blocks if isinstance(block, ToolUseBlock)]
    reasoning = "\n".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock))
    return Turn("assistant", "".join(_texts(blocks)), tool_calls=calls, reasoning=reasoning or None)


def _all_blocks(messages: Iterable[AnyMessage]) -> list[Block]:
    return [block for message in messages for block in _blocks(message.content)]


def _blocks(content: str | Sequence[Block]) -> Sequence[Block]:
    return [TextBlock(content)] if isinstance(content, str) else content


def _texts(blocks: Sequence[Block]) -> list[str]:
    return [block.text for block in blocks if isinstance(block, TextBlock)]


MESSAGES = Dialect("/v1/messages", "messages", MessagesBody, _parse, error_json)
COUNT_TOKENS = Query("/v1/messages/count_tokens", "count_tokens", CountTokensBody, _count_tokens)
