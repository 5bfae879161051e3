"""How model families write tool calls, and reading those calls out of text as it arrives.

A call's arguments stream through as the model wrote them. Whatever is not a call to a known tool stays text.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass

from .scanner import Scanner


@dataclass(frozen=True)
class ToolFormat:
    """Calls read `begin head ARGUMENTS tail (between head ARGUMENTS tail)* end`. NAME in `head` is the tool's."""

    openers: tuple[str, ...]  # what shows that calls have begun
    begin: str = ""
    head: str = '{"name": "NAME", "arguments": '
    tail: str = "}"
    between: str = ""
    end: str = ""
    bare: bool = False  # a call has no tag, so it is one only at the very start of the answer


QWEN = ToolFormat(("<tool_call>",), "<tool_call>\n", between="\n</tool_call>\n<tool_call>\n", end="\n</tool_call>")
LLAMA = ToolFormat(("<|python_tag|>", "{"), head='{"name": "NAME", "parameters": ', between="; ", bare=True)
MISTRAL = ToolFormat(("[TOOL_CALLS]",), "[TOOL_CALLS][", between=", ", end="]")
MISTRAL_ARGS = ToolFormat(("[TOOL_CALLS]",), head="[TOOL_CALLS]NAME[ARGS]", tail="")
TAGS = ("<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]")

_HEAD = re.compile(
    r'(?:\{\s*(?:"type":\s*"function",\s*)?"name":\s*"([^"]+)",\s*"(?:arguments|parameters)":'
    r"|\[TOOL_CALLS\]([^\[]+)\[ARGS\])\s*(?=\{)"
)
_HEAD_CHARS = 512  # no head is longer, which bounds the search after each token
_PUNCTUATION = "|".join([*map(re.escape, TAGS), r'"id":\s*"\w*"', r"[\s,;\[\]}]"])
_LEADING_PUNCTUATION = re.compile(f"(?:{_PUNCTUATION})*")
_OPENING = re.compile(rf"(?:{'|'.join(map(re.escape, TAGS))})[\s\[]*$")


def tool_format(template: str) -> ToolFormat | None:
    """The format that a chat template teaches its model, if it is one of ours."""
    if "tools" not in template or "<function=" in template:  # the latter has Qwen's tags, but XML inside them
        return None
    signs = {"[ARGS]": MISTRAL_ARGS, "[TOOL_CALLS]": MISTRAL, "<tool_call>": QWEN, "ipython": LLAMA}
    return next((found for sign, found in signs.items() if sign in template), None)


@dataclass(frozen=True)
class CallPiece:
    index: int
    name: str | None  # in a call's first piece only
    arguments: str


class ToolParser:
    def __init__(self, form: ToolFormat, names: Collection[str], *, parallel: bool) -> None:
        self._form, self._names, self._parallel = form, names, parallel
        self._scanner: Scanner | None = Scanner(form.openers)  # None once the calls have begun
        self._held = ""  # since the opener or the last call's arguments
        self._depth, self._in_string, self._escaped = 0, False, False  # within a call's arguments
        self.num_calls = 0

    @property
    def in_call(self) -> bool:
        return self._depth > 0

    @property
    def done(self) -> bool:
        """Whether the model has made the only call that it may."""
        return not self._parallel and self.num_calls > 0 and not self.in_call

    def feed(self, text: str, last: bool) -> tuple[str, list[CallPiece]]:
        """Return the new content and the new pieces of calls."""
        content = ""
        if self._scanner is not None:
            content, rest = self._scanner.feed(text, last)
            if self._form.bare and content.strip():
                content += (rest or "") + self._scanner.feed("", last=True)[0]
                self._scanner, rest = Scanner(()), None
            if rest is None:
                return content, []
            self._scanner, text = None, rest
        pieces: list[CallPiece] = []
        while text and not self.done:
            name = None
            if not self.in_call:
                start, self._held = max(0, len(self._held) - _HEAD_CHARS), self._held + text
                head = next((h for h in _HEAD.finditer(self._held, start) if (h[1] or h[2]) in self._names), None)
                if head is None:
                    break
                content += _prose(self._held[: head.start()])
                name, text, self._held = head[1] or head[2], self._held[head.end() :], ""
                self.num_calls += 1
            size = self._scan_arguments(text)
            pieces.append(CallPiece(self.num_calls - 1, name, text[:size]))
            text = text[size:]
        if last:
            pieces += self._unusual_calls()
            content += _prose(self._held) if self.num_calls else self._held
        return content, pieces

    def _scan_arguments(self, text: str) -> int:
        """How much of `text` belongs to the JSON object that is being read."""
        for size, char in enumerate(text, start=1):
            if self._in_string:
                self._in_string = self._escaped or char != '"'
                self._escaped = not self._escaped and char == "\\"
            elif char == '"':
                self._in_string = True
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if not self._depth:
                    return size
        return len(text)

    def _unusual_calls(self) -> list[CallPiece]:
        """Take from the held text the calls that could not stream: with the name last, or with no arguments."""
        pieces = []
        while not self.done:
            rest = _skip_punctuation(self._held)
            try:
                call, size = json.JSONDecoder().raw_decode(rest)
            except (ValueError, RecursionError):
                break
            if not isinstance(call, dict) or not isinstance(call.get("name"), str) or call["name"] not in self._names:
                break
            arguments = call.get("arguments", call.get("parameters", {}))
            arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
            pieces.append(CallPiece(self.num_calls, call["name"], arguments.encode(errors="replace").decode()))
            self._held = rest[size:]
            self.num_calls += 1
        return pieces


def _skip_punctuation(text: str) -> str:
    return _LEADING_PUNCTUATION.sub("", text, count=1)


def _prose(text: str) -> str:
    """What the model said between calls, without the tags and brackets that frame them."""
    return _OPENING.sub("", _skip_punctuation(text))
