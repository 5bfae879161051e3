"""Keeping a model's reasoning, which it writes between think tags before anything else, apart from its answer."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto

from .scanner import Scanner


@dataclass(frozen=True)
class ReasoningFormat:
    """An output reads `(open REASONING close)? answer_head ANSWER`."""

    open: str
    close: str
    tags: tuple[str, ...]  # the added tokens that those are made of, with the one that ends the reasoning first
    answer_head: str = ""


THINK = ReasoningFormat("<think>", "</think>", tags=("</think>", "<think>"))
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]", tags=("[/THINK]", "[THINK]"))
CHANNELS = ReasoningFormat(  # channels.py reads it
    open="<|channel|>analysis<|message|>",
    close="<|end|><|start|>assistant",
    tags=("<|end|>", "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"),
    answer_head="<|channel|>final<|message|>",
)


def detect_reasoning_format(template: str, added_tokens: Collection[str]) -> ReasoningFormat | None:
    for form in (CHANNELS, MISTRAL_THINK, THINK):
        if form.tags[0] in template and all(tag in added_tokens for tag in form.tags):
            return form
    return None


class Thinking(Enum):
    """Where an output stands in its reasoning."""

    POSSIBLE = auto()  # the model may still open a think tag
    UNDER_WAY = auto()
    OVER = auto()  # or there was never to be any


class ReasoningParser:
    """Splits text into reasoning and answer as it arrives. The tags and the line breaks around them are in neither."""

    def __init__(self, form: ReasoningFormat, state: Thinking) -> None:
        self._form = form
        self._state = state
        self._opening = ""  # the start of the text, held until it is, or cannot become, the opening tag
        self._scanner = Scanner(["\n" + form.close, form.close])
        self._after_tag = state is Thinking.UNDER_WAY

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """Return the new reasoning and the new answer."""
        if self._state is Thinking.POSSIBLE:
            self._opening += text
            text = self._opening
            if text.lstrip().startswith(self._form.open):
                text = self._pass_tag(self._form.open, text, Thinking.UNDER_WAY)
            elif self._form.open.startswith(text.lstrip()) and not last:
                return "", ""
            else:
                self._state = Thinking.OVER

        reasoning = ""
        if self._state is Thinking.UNDER_WAY:
            reasoning, from_tag = self._scanner.feed(self._trim(text), last)
            if from_tag is None:
                return reasoning, ""
            text = self._pass_tag(self._form.close, from_tag, Thinking.OVER)
        return reasoning, self._trim(text)

    def _pass_tag(self, tag: str, text: str, state: Thinking) -> str:
        """Enter `state`, and return the text that follows the tag."""
        self._state = state
        self._after_tag = True
        return text.partition(tag)[2]

    def _trim(self, text: str) -> str:
        """Drop the line breaks that follow a tag, which may arrive in several pieces."""
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return text
