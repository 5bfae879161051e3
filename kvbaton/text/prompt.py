"""The one prompt builder: text or a conversation to token ids, for HTTP, the client and jobs alike.

A prompt has at most one BOS, and a control token that a message spells out stays ordinary text.
"""

import hashlib
import inspect
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..engine.errors import RequestError
from .reasoning import CLOSE, OPEN, Thinking
from .tools import MISTRAL, MISTRAL_ARGS, QWEN, tool_format
from .vocabulary import Vocabulary

Message = dict[str, Any]  # as chat templates read it: `content` is a string, and a call's `arguments` an object

_TOOL_INSTRUCTIONS = """You can use these tools:
{tools}

To use one, answer in this form:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>"""


class PromptBuilder:
    """It never changes, so threads may share it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer  # from transformers
        self.vocabulary = Vocabulary(tokenizer.backend_tokenizer)
        templates = tokenizer.chat_template or ""
        source = "".join(templates.values()) if isinstance(templates, dict) else templates
        self._knows_tools = tool_format(source) is not None
        self.tool_format = tool_format(source) or QWEN
        self._reasons = CLOSE in source and {OPEN, CLOSE} <= self.vocabulary.added_ids.keys()
        self._added_token = re.compile("|".join(map(re.escape, self.vocabulary.added_ids)))
        self._bos_id = tokenizer.bos_token_id
        # A request must not reach these through its template variables: `chat_template` would run its own Jinja.
        self._reserved = frozenset(inspect.signature(tokenizer.apply_chat_template).parameters)

    def from_text(self, text: str, limit: int) -> list[int]:
        ids = self.vocabulary.encode(text, limit, add_special_tokens=True)
        if ids[:2] == [self._bos_id] * 2:  # the caller applied the template, and the tokenizer added its own
            return self.vocabulary.encode(text, limit, add_special_tokens=False)
        return ids

    def from_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        limit: int,
        *,
        add_generation_prompt: bool,
        continue_final_message: bool,
    ) -> list[int]:
        if not self._tokenizer.chat_template:
            raise RequestError("this model has no chat template: send it a plain prompt, at /v1/completions")
        if reserved := sorted(self._reserved & variables.keys()):
            raise RequestError(f"`chat_template_kwargs` may not set `{reserved[0]}`")
        if not self._knows_tools:
            messages, tools = _spell_out_tools(messages, tools), []
        elif self.tool_format in (MISTRAL, MISTRAL_ARGS):
            messages = [_with_short_ids(message) for message in messages]

        def render(**options: bool) -> Any:
            try:
                return self._tokenizer.apply_chat_template(
                    list(messages),
                    tools=list(tools) or None,
                    add_generation_prompt=add_generation_prompt,
                    continue_final_message=continue_final_message,
                    **options,
                    **variables,
                )
            except Exception as error:  # a template is a program, and may raise anything at what it is given
                raise RequestError(f"the model's chat template refused the messages: {error}") from None

        ids = self.vocabulary.encode(render(tokenize=False), limit, add_special_tokens=False)
        if self._added_token.search(repr((messages, tools, variables))):
            return list(render(sanitize_control_tokens=True, return_dict=False))
        return ids

    def thinking(self, prompt: Sequence[int]) -> Thinking:
        """Where a chat prompt leaves the model: a template may open the reasoning itself, or close it unused."""
        tail = b"".join(map(self.vocabulary.token_bytes, prompt[-8:])).rstrip()
        if not self._reasons or tail.endswith(CLOSE.encode()):
            return Thinking.OVER
        return Thinking.UNDER_WAY if tail.endswith(OPEN.encode()) else Thinking.POSSIBLE


def _spell_out_tools(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Put tools, calls and results into plain turns, in Qwen's format, for a template that would drop them."""
    plain: list[Message] = []
    for previous, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if previous.get("role") == "tool":  # many templates insist that turns alternate
                result = f"{plain.pop()['content']}\n{result}"
            message = {"role": "user", "content": result}
        elif calls := message.get("tool_calls"):
            written = QWEN.between.join(json.dumps(call["function"], ensure_ascii=False) for call in calls)
            message = {"role": message["role"], "content": message["content"] + QWEN.begin + written + QWEN.end}
        plain.append(message)
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        # They go into the first turn, whatever its role, as some templates refuse a system message.
        plain[0] = plain[0] | {"content": f"{_TOOL_INSTRUCTIONS.format(tools=listed)}\n\n{plain[0]['content']}"}
    return plain


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates refuse a call id that is not nine letters or digits."""

    def short(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    if "tool_call_id" in message:
        message = message | {"tool_call_id": short(message["tool_call_id"])}
    if "tool_calls" in message:
        message = message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    return message
