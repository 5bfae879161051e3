"""One choice of a response: each token becomes a delta, and the unstreamed choice is its deltas joined.

    token -> characters -> reasoning | answer -> stop strings -> content | tool calls

A delta depends only on the tokens so far, never on how they arrived. So replaying the tokens that a client already has
restores every held-back character, and its stream resumes with nothing repeated or lost.
"""

from collections import defaultdict
from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from ..engine.errors import RequestError
from ..engine.request import Finish, Logprobs
from ..text.channels import ChannelParser
from ..text.reasoning import CHANNELS, ReasoningParser, Thinking
from ..text.scanner import Scanner
from ..text.tools import CallPiece, ToolParser
from ..text.vocabulary import Detokenizer, Vocabulary
from .generation import Generation


class FinishReason(StrEnum):
    STOP = "stop"  # at a stop id or a stop string
    LENGTH = "length"
    TOOL_CALLS = "tool_calls"


class ScoredToken(Struct):
    token_id: int
    logprobs: Logprobs | None  # None for a prompt's first token, which nothing predicts
    offset: int  # where the token's text starts in the choice's


class Delta(Struct):
    """What one token, or several joined, add to a choice."""

    text: str = ""
    reasoning: str = ""
    calls: Sequence[CallPiece] = ()
    token_ids: Sequence[int] = ()
    scores: Sequence[ScoredToken] = ()
    finish: FinishReason | None = None
    stop_string: str | None = None  # that ended the choice
    prompt_scores: Sequence[ScoredToken] = ()  # with the first token, if the options have `num_prompt_logprobs`


def join_deltas(deltas: Sequence[Delta]) -> Delta:
    pieces_by_call: defaultdict[int, list[CallPiece]] = defaultdict(list)
    for delta in deltas:
        for piece in delta.calls:
            pieces_by_call[piece.index].append(piece)
    calls = [
        CallPiece(index, pieces[0].name, "".join(piece.arguments for piece in pieces))
        for index, pieces in pieces_by_call.items()
    ]
    return Delta(
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        calls=calls,
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        scores=[score for delta in deltas for score in delta.scores],
        finish=deltas[-1].finish,
        stop_string=deltas[-1].stop_string,
        prompt_scores=deltas[0].prompt_scores,
    )


class Choice:
    """Turns the tokens of one of a generation's requests into deltas."""

    def __init__(self, generation: Generation, index: int, vocabulary: Vocabulary) -> None:
        self.index = index
        self.num_tokens = 0
        self.finish: FinishReason | None = None
        self._generation = generation
        self._request = generation.requests[index]
        self._vocabulary = vocabulary
        self._num_chars = 0
        self._detokenizer = Detokenizer(vocabulary, generation.hidden_ids, self._request.prompt)
        self._stop_string: str | None = None
        # Stop strings end the answer, not the reasoning. One with the closing think tag can only mean to end that.
        form = generation.reasoning_format
        self._reasoning_stops = Scanner([stop for stop in generation.stop if form.close in stop])
        self._answer_stops = Scanner([stop for stop in generation.stop if form.close not in stop])
        has_channels = form is CHANNELS and generation.thinking is not Thinking.OVER
        self._reasoning_parser = ChannelParser() if has_channels else ReasoningParser(form, generation.thinking)
        self._tool_parser: ToolParser | None = None
        if calls := generation.calls:
            self._tool_parser = ToolParser(
                calls.format,
                calls.tools,
                parallel=calls.parallel,
                required=calls.required,
                start=generation.answer_start,
            )
        self._is_plain = False  # whether text now needs no parser and no scanner

    def catch_up(self) -> None:
        """Catch up with the tokens that the client already has."""
        for token_id in self._request.output:
            self.feed(token_id)
            if self.finish or token_id in self._request.sampling.stop_ids:
                raise RequestError("`resume_token_ids` is an answer that has already ended")

    def prompt(self, prompt_logprobs: Sequence[Logprobs]) -> Delta:
        """What the response repeats of the prompt: its text, its logprobs or both."""
        delta = self._echo(prompt_logprobs) if self._generation.echo else Delta()
        if self._generation.num_prompt_logprobs is not None:
            scored = zip(
                self._request.prompt, _trim(prompt_logprobs, self._generation.num_prompt_logprobs), strict=True
            )
            delta.prompt_scores = [ScoredToken(token_id, logprobs, offset=0) for token_id, logprobs in scored]
        return delta

    def begin_after(self, prompt: Delta) -> None:
        self._num_chars = len(prompt.text)

    def _echo(self, prompt_logprobs: Sequence[Logprobs]) -> Delta:
        """The prompt, as it was written if it came as text."""
        prompt = self._request.prompt
        detokenizer = Detokenizer(self._vocabulary, hidden_ids=())
        pieces = [detokenizer.feed(token_id) for token_id in prompt]
        text = self._generation.prompt_texts[self.index // self._generation.num_choices]
        if text is None:
            text = "".join(pieces)

        scores = []
        num_logprobs = self._request.sampling.num_logprobs
        if num_logprobs is not None:
            offset = len(text) - sum(map(len, pieces))  # negative by what the tokenizer put in front
            for token_id, piece, logprobs in zip(prompt, pieces, _trim(prompt_logprobs, num_logprobs), strict=True):
                scores.append(ScoredToken(token_id, logprobs, max(0, offset)))
                offset += len(piece)
        return Delta(text, scores=scores)

    def feed(self, token_id: int, logprobs: Logprobs | None = None, request_finish: Finish | None = None) -> Delta:
        """Take the next token. The choice may finish before its request does, at a stop string or a tool call."""
        if self._is_plain and logprobs is None and request_finish is None:  # as most tokens are
            text = self._detokenizer.feed(token_id)
            self.num_tokens += 1
            self._num_chars += len(text)
            return Delta(text, token_ids=(token_id,))
        if self._generation.score_only:
            self.finish = FinishReason.LENGTH
            return Delta(finish=self.finish)
        self.num_tokens += 1
        scores = () if logprobs is None else (ScoredToken(token_id, logprobs, self._num_chars),)

        ends = request_finish is not None
        is_hidden_stop = request_finish is Finish.STOP and not self._generation.include_stop_text
        text = "" if is_hidden_stop else self._detokenizer.feed(token_id)
        if ends:
            text += self._detokenizer.flush()
        self._num_chars += len(text)

        text, ends = self._until_stop(self._reasoning_stops, text, ends)
        reasoning, text = self._reasoning_parser.feed(text, ends)
        text, ends = self._until_stop(self._answer_stops, text, ends)

        finish = None
        if ends:
            stopped = request_finish is Finish.STOP or self._stop_string is not None
            finish = FinishReason.STOP if stopped else FinishReason.LENGTH

        calls: Sequence[CallPiece] = ()
        if parser := self._tool_parser:
            text, calls = parser.feed(text, ends)
            stopped_after_calls = finish is FinishReason.STOP and parser.num_calls > 0 and not parser.in_call
            if parser.done or stopped_after_calls:
                finish = FinishReason.TOOL_CALLS

        self.finish = finish
        self._is_plain = not self._generation.stop and self._tool_parser is None and self._reasoning_parser.is_over
        return Delta(text, reasoning, calls, (token_id,), scores, finish, self._stop_string)

    def _until_stop(self, stops: Scanner, text: str, ends: bool) -> tuple[str, bool]:
        """Return the text that is known to precede every stop string, and whether the choice ends with it."""
        if not self._generation.stop or self.num_tokens <= self._request.sampling.min_tokens:
            return text, ends
        text, from_stop = stops.feed(text, ends)
        if from_stop is None:
            return text, ends
        self._stop_string = next(stop for stop in self._generation.stop if from_stop.startswith(stop))
        if self._generation.include_stop_text:
            text += self._stop_string
        return text, True


def _trim(prompt_logprobs: Sequence[Logprobs], num_alternatives: int) -> list[Logprobs | None]:
    """An entry for each of a prompt's tokens. The request may have scored more alternatives, for another field."""
    return [None, *(replace(logprobs, top=logprobs.top[:num_alternatives]) for logprobs in prompt_logprobs)]
