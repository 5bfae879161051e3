"""Keeping a model's reasoning, which it writes between think tags before anything else, apart from its answer."""

from enum import Enum, auto

from .scanner import Scanner

OPEN, CLOSE = "<think>", "</think>"


class Thinking(Enum):
    """Where an output stands."""

    POSSIBLE = auto()
    UNDER_WAY = auto()
    OVER = auto()


class ReasoningParser:
    """The tags and the line breaks around them belong to neither part."""

    def __init__(self, state: Thinking) -> None:
        self._state = state
        self._start = ""  # held until it is, or cannot become, the opening tag
        self._scanner = Scanner(["\n" + CLOSE, CLOSE])
        self._after_tag = state is Thinking.UNDER_WAY

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """Return the new reasoning and the new answer."""
        reasoning = ""
        if self._state is Thinking.POSSIBLE:
            text = self._start = self._start + text
            if text.lstrip().startswith(OPEN):
                self._state, self._after_tag, text = Thinking.UNDER_WAY, True, text.partition(OPEN)[2]
            elif OPEN.startswith(text.lstrip()) and not last:
                return "", ""
            else:
                self._state = Thinking.OVER
        if self._state is Thinking.UNDER_WAY:
            reasoning, rest = self._scanner.feed(self._trim(text), last)
            if rest is None:
                return reasoning, ""
            self._state, self._after_tag, text = Thinking.OVER, True, rest.partition(CLOSE)[2]
        return reasoning, self._trim(text)

    def _trim(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return text
