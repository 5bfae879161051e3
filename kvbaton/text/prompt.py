"""The one prompt builder: text or a conversation to token ids, for HTTP, the client and jobs alike.

A prompt has at most one BOS, and a control token that a message spells out stays ordinary text. The exception is the
think and tool tags in an assistant's content, which the model wrote as tokens and reads as tokens again, and
those in the example that teaches it to call a tool.
"""

import inspect
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

from ..engine.errors import RequestError
from .conversation import Conversation
from .history import HistoryFitter, template_function, template_message
from .reasoning import (
    CHANNELS,
    THINK,
    THINK_TAGS,
    ReasoningFormat,
    Thinking,
    detect_reasoning_format,
    detect_requested_format,
)
from .tool_formats import QWEN, TOOL_TAGS, detect_tool_format
from .vocabulary import Vocabulary

_TAIL_TOKENS = 16  # enough of a prompt's end to hold a think tag and the line breaks after it
_ASSISTANT_TAGS = frozenset({*THINK_TAGS, *TOOL_TAGS})


class Opening(NamedTuple):
    """Where a prompt leaves the model."""

    thinking: Thinking
    answer_start: str = ""  # what a continued message already has of the answer
    reasoning_format: ReasoningFormat = THINK


class _TemplateInputs(NamedTuple):
    messages: list[dict[str, Any]]
    variables: dict[str, Any]  # with the tools


class PromptBuilder:
    """One model's tokenizer and chat template. A builder never changes, so threads may share one."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer  # from transformers
        self.vocabulary = Vocabulary(tokenizer.backend_tokenizer)
        templates = tokenizer.chat_template or ""
        source = "".join(templates.values()) if isinstance(templates, dict) else templates
        own_tool_format = detect_tool_format(source, self.vocabulary.added_ids)
        self.tool_format = own_tool_format or QWEN
        self.reasoning_format = detect_reasoning_format(source, self.vocabulary.added_ids)
        self._requested_format = detect_requested_format(source)
        control_tokens = _control_tokens(self.vocabulary, tokenizer.chat_control_tokens or source)
        self._control_token = _any_of(control_tokens)
        self._control_token_of_assistant = _any_of(control_tokens - _ASSISTANT_TAGS)
        self._bos_id = tokenizer.bos_token_id
        # A request must not reach these through its template variables: `chat_template` would run its own Jinja.
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved_variables = frozenset(parameters) - {"documents"}
        self._history = HistoryFitter(
            own_tool_format, self.reasoning_format, lambda sample: self._render(sample, _template_inputs(sample))
        )

    def from_text(self, text: str, limit: int, *, add_special_tokens: bool = True) -> list[int]:
        token_ids = self.vocabulary.encode(text, limit, add_special_tokens=add_special_tokens)
        if add_special_tokens and token_ids[:2] == [self._bos_id] * 2:  # the text came with a BOS of its own
            return self.vocabulary.encode(text, limit, add_special_tokens=False)
        return token_ids

    def from_conversation(
        self, conversation: Conversation, limit: int, *, add_special_tokens: bool = False
    ) -> list[int]:
        if not self._tokenizer.chat_template:
            raise RequestError("this model has no chat template: send it a plain prompt, at /v1/completions")
        if reserved := self._reserved_variables & conversation.template_variables.keys():
            raise RequestError(f"`chat_template_kwargs` may not set `{min(reserved)}`")

        inputs = _template_inputs(self._history.fit(conversation))
        # This comes first in any case, because it gives up early on a prompt that is far too long.
        token_ids = self.from_text(self._render(conversation, inputs), limit, add_special_tokens=add_special_tokens)
        if not self._control_token.search(repr(inputs)):
            return token_ids
        marked = self._mark_control_tokens(inputs)
        if marked == inputs:
            return token_ids
        try:
            token_ids = encode_marked_chat(self._tokenizer, self._render(conversation, marked))
        except ValueError as error:
            raise RequestError(f"a message spells out a control token: {error}") from None
        if add_special_tokens and token_ids[:1] != [self._bos_id]:
            return self.vocabulary.with_special_tokens(token_ids)
        return token_ids

    def opening(self, conversation: Conversation, prompt: Sequence[int]) -> Opening:
        """A template may open the reasoning itself, or close it unused, and so may a message that is continued."""
        start = self._continued_text(conversation, prompt)
        form = self._reasoning_format_for(conversation)
        if form is None:
            return Opening(Thinking.OVER, start)
        tail = self.vocabulary.decode(prompt[-_TAIL_TOKENS:]).rstrip()
        if form is CHANNELS:  # its closing tags also begin every answer
            return Opening(Thinking.OVER if conversation.continue_final_message else Thinking.POSSIBLE, start, form)
        if form.close in start:
            return Opening(Thinking.OVER, start.rpartition(form.close)[2].lstrip("\n"), form)
        if tail.endswith(form.open) or start.lstrip().startswith(form.open):
            return Opening(Thinking.UNDER_WAY, "", form)
        if tail.endswith(form.close) or start:
            return Opening(Thinking.OVER, start, form)
        return Opening(Thinking.POSSIBLE, "", form)

    def _reasoning_format_for(self, conversation: Conversation) -> ReasoningFormat | None:
        if self._requested_format is not None and _variables(conversation).get("thinking"):
            return self._requested_format
        return self.reasoning_format

    def _continued_text(self, conversation: Conversation, prompt: Sequence[int]) -> str:
        """The assistant's message that the prompt ends in, if any, as far as the prompt shows it."""
        final_turn = conversation.turns[-1]
        if not conversation.continue_final_message or final_turn.role != "assistant":
            return ""
        prompt_text = self.vocabulary.decode(prompt)
        text = final_turn.content[-len(prompt_text) :]
        return text if prompt_text[-1:].isspace() else text.rstrip()  # many templates trim a message

    def _render(self, conversation: Conversation, inputs: _TemplateInputs) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                inputs.messages,
                tokenize=False,
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
                **inputs.variables,
            )
        except Exception as error:  # a template is a program, and may raise anything at what it is given
            raise RequestError(f"the model's chat template refused the messages: {error}") from None
        return text

    def _mark_control_tokens(self, inputs: _TemplateInputs) -> _TemplateInputs:
        """Mark the control tokens that are to stay text, for `encode_marked_chat`."""
        messages = []
        example = self._history.example_call
        for message in inputs.messages:
            marked = mark_control_tokens(message, self._control_token)
            content = message["content"]
            if message["role"] == "assistant":
                marked["content"] = mark_control_tokens(content, self._control_token_of_assistant)
            elif message["role"] == "system" and example is not None and content.endswith(example):
                marked["content"] = mark_control_tokens(content.removesuffix(example), self._control_token) + example
            messages.append(marked)
        return _TemplateInputs(messages, mark_control_tokens(inputs.variables, self._control_token))


def _template_inputs(conversation: Conversation) -> _TemplateInputs:
    tools = [{"type": "function", "function": template_function(tool)} for tool in conversation.tools]
    messages = [template_message(turn) for turn in conversation.turns]
    return _TemplateInputs(messages, {**_variables(conversation), "tools": tools or None})


def _variables(conversation: Conversation) -> dict[str, Any]:
    """DeepSeek's and Granite's templates know `enable_thinking` as `thinking`."""
    given = conversation.template_variables
    implied = {"thinking": given["enable_thinking"]} if "enable_thinking" in given else {}
    return {**implied, **given}


def _control_tokens(vocabulary: Vocabulary, named: Collection[str]) -> set[str]:
    """The special tokens, and the added ones that a template or a tokenizer's own list names."""
    return {
        token
        for token, token_id in vocabulary.added_ids.items()
        if token_id in vocabulary.special_ids or (token in named and not token.isspace())
    }


def _any_of(tokens: Collection[str]) -> re.Pattern[str]:
    """A pattern that prefers the longest of `tokens`, and matches nothing if there are none."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
