"""Reading harmony, gpt-oss's format, in which an output is several messages with a header each.

    <|channel|>analysis<|message|>REASONING<|end|><|start|>assistant<|channel|>final<|message|>ANSWER

A header with `to=functions.NAME`, before the channel or after it, makes its message a tool call.
"""

import re

from .scanner import Scanner
from .tool_formats import HARMONY

_BODY_START = "<|message|>"
_BODY_END = "<|end|>"
_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")
_REASONING_CHANNEL = "<|channel|>analysis"
_HEADER_STARTS = ("<|", "to=")


class ChannelParser:
    """Splits text into reasoning and answer as it arrives. A call is in the answer, with the head of `HARMONY`."""

    is_over = False  # another header may always come

    def __init__(self) -> None:
        self._header: str | None = ""  # None inside a message's body
        self._is_reasoning = False
        self._body_end = Scanner([_BODY_END])

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """Return the new reasoning and the new answer."""
        reasoning = answer = ""
        while True:
            if self._header is not None:
                header, body_start, text = self._split_header(self._header + text)
                if not body_start:
                    self._header = header
                    return reasoning, answer
                answer += self._begin_body(header)
            body, from_end = self._body_end.feed(text, last)
            if self._is_reasoning:
                reasoning += body
            else:
                answer += body
            if from_end is None:
                return reasoning, answer
            self._header = ""
            text = from_end.removeprefix(_BODY_END)

    @staticmethod
    def _split_header(text: str) -> tuple[str, str, str]:
        start = text.lstrip()
        if any(start.startswith(sign) or sign.startswith(start) for sign in _HEADER_STARTS):
            return text.partition(_BODY_START)
        return "", _BODY_START, text  # the model has left the header out

    def _begin_body(self, header: str) -> str:
        """Returns what the answer gets in place of the header."""
        self._header = None
        recipient = _RECIPIENT.search(header)
        self._is_reasoning = recipient is None and _REASONING_CHANNEL in header
        return HARMONY.head.replace("NAME", recipient[1]) if recipient else ""
