"""Keeping a model's reasoning, which it writes between think tags before anything else, apart from its answer."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum, auto

from .scanner import Scanner


@dataclass(frozen=True)
class ReasoningFormat:
    """An output reads `(open REASONING close)? answer_head ANSWER answer_end`."""

    open: str
    close: str
    tags: tuple[str, ...]  # the added tokens that those are made of, with the one that ends the reasoning first
    answer_head: str = ""
    answer_end: str = ""  # if there is one, the model may leave it and the head out

    @property
    def needs_answer_head(self) -> bool:
        return bool(self.answer_head) and not self.answer_end


THINK = ReasoningFormat("<think>", "</think>", tags=("</think>", "<think>"))
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]", tags=("[/THINK]", "[THINK]"))
GEMMA_THOUGHT = ReasoningFormat("<|channel>thought", "<channel|>", tags=("<channel|>", "<|channel>"))
THINK_AND_RESPOND = replace(THINK, answer_head="<response>", answer_end="</response>")
CHANNELS = ReasoningFormat(  # channels.py reads it
    open="<|channel|>analysis<|message|>",
    close="<|end|><|start|>assistant",
    tags=("<|end|>", "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"),
    answer_head="<|channel|>final<|message|>",
)
THINK_TAGS = (*THINK.tags, *MISTRAL_THINK.tags, *GEMMA_THOUGHT.tags)


def detect_reasoning_format(template: str, added_tokens: Collection[str]) -> ReasoningFormat | None:
    """The format that a model has tokens for, and so may use in any answer."""
    for form in (CHANNELS, GEMMA_THOUGHT, MISTRAL_THINK, THINK):
        if form.tags[0] in template and all(tag in added_tokens for tag in form.tags):
            return form
    return None


def detect_requested_format(template: str) -> ReasoningFormat | None:
    """The format that a template asks for in words, if `thinking` is set. Its tags need not be tokens."""
    return THINK_AND_RESPOND if "<think></think>" in template and "<response></response>" in template else None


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
        self._unwrapper = _Unwrapper(form.answer_head, form.answer_end) if form.answer_end else None

    @property
    def is_over(self) -> bool:
        """Whether all further text is the answer, just as it comes."""
        return self._state is Thinking.OVER and not self._after_tag and self._unwrapper is None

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
        answer = self._trim(text)
        return reasoning, answer if self._unwrapper is None else self._unwrapper.feed(answer, last)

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


class _Unwrapper:
    """Takes a tag off each end of an answer. Anywhere else, the same tags are the answer's own text."""

    def __init__(self, head: str, end: str) -> None:
        self._head: str | None = head  # None once the answer has begun
        self._end = end
        self._held = ""

    def feed(self, text: str, last: bool) -> str:
        text = self._held + text
        self._held = ""
        if self._head is not None:
            if text.lstrip().startswith(self._head):
                text = text.partition(self._head)[2]
            elif self._head.startswith(text.lstrip()) and not last:
                self._held = text
                return ""
            self._head = None

        if text.rstrip().endswith(self._end):
            num_sure_chars = text.rindex(self._end)
        elif last:
            return text
        else:
            starts = range(max(0, len(text) - len(self._end)), len(text) + 1)
            num_sure_chars = next(start for start in starts if self._end.startswith(text[start:]))
        self._held = text[num_sure_chars:]
        return text[:num_sure_chars]
