"""The preprocessor's part that turns a generation's options into the `Sampling` that workers apply to every token."""

import re
import secrets
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeVar, cast

from ..engine.errors import RequestError
from ..engine.model.spec import Checkpoint
from ..engine.request import Sampling
from ..engine.sampling.grammar import Grammars
from ..text import formats
from ..text.grammar import AllowedCalls, build_grammar
from ..text.prompt import Opening
from ..text.vocabulary import Vocabulary
from .generation import GenerationOptions

# A worker goes through these for every token, while the rest of its batch waits.
MAX_ALLOWED_TOKEN_IDS = 16_384
MAX_BAD_WORDS = 512
MAX_BAD_WORD_CHARS = 128
_NUM_REMEMBERED = 16

_H = TypeVar("_H", bound=Hashable)


@dataclass
class _Verdict:
    """On one grammar. The first thread to need it compiles, and the others wait for that."""

    grammar: str
    lock: threading.Lock = field(default_factory=threading.Lock)
    is_reached: bool = False
    error: str | None = None


class SamplingBuilder:
    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
        self._checkpoint = checkpoint
        self._vocab_size = checkpoint.spec.vocab_size
        self._vocabulary = vocabulary
        self._grammars = Grammars(checkpoint.tokenizer_json, self._vocab_size, checkpoint.eos_ids)
        self._first_equal = lru_cache(_NUM_REMEMBERED)(lambda value: value)
        self._verdict_on = lru_cache(_NUM_REMEMBERED)(_Verdict)
        self._finding_verdict = threading.Lock()

    def warm_up(self) -> None:
        self._grammars.load()

    def build(self, options: GenerationOptions, calls: AllowedCalls | None, opening: Opening) -> Sampling:
        """The first choice's sampling. The others differ only in their seeds."""

        def or_default(given: float | None, name: str, last_resort: float) -> float:
            if given is not None:
                return given
            return self._checkpoint.sampling_defaults.get(name, last_resort)

        top_k = int(or_default(options.top_k, "top_k", 0))
        top_p = or_default(options.top_p, "top_p", 1.0)
        if top_p == 0:  # the smallest nucleus is the likeliest token
            top_k = 1
            top_p = 1.0

        check_token_ids("logit_bias", list(options.logit_bias), self._vocab_size)
        check_token_ids("stop_token_ids", options.stop_token_ids, self._vocab_size)
        stop_ids = frozenset(options.stop_token_ids)
        if not options.ignore_eos:
            stop_ids |= self._checkpoint.eos_ids

        grammar = self._grammar(options, calls, opening)
        sampling = Sampling(
            seed=secrets.randbits(64) if options.seed is None else options.seed % 2**64,
            temperature=or_default(options.temperature, "temperature", 1.0),
            top_k=top_k if 0 < top_k < self._vocab_size else None,
            top_p=top_p,
            min_p=or_default(options.min_p, "min_p", 0.0),
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            repetition_penalty=or_default(options.repetition_penalty, "repetition_penalty", 1.0),
            logit_bias=self._shared(tuple((token_id, bias) for token_id, bias in options.logit_bias.items())),
            allowed_ids=self._shared(self._allowed_ids(options.allowed_token_ids)),
            bad_words=self._shared(self._bad_words(options.bad_words)),
            stop_ids=stop_ids,
            min_tokens=options.min_tokens,
            grammar=grammar,
            grammar_start=self._grammar_start(grammar, opening.answer_start),
            num_logprobs=options.num_logprobs,
        )
        if options.beam_search:
            self._check_beam_search(options.num_choices, sampling)
        return sampling

    def _shared(self, value: _H) -> _H:
        """An earlier request's equal value, if there is one. The same object is sent to the cluster only once."""
        return cast(_H, self._first_equal(value)) if value else value

    def _allowed_ids(self, token_ids: Sequence[int] | None) -> tuple[int, ...]:
        if token_ids is None:
            return ()
        if not 1 <= len(token_ids) <= MAX_ALLOWED_TOKEN_IDS:
            raise RequestError(
                f"`allowed_token_ids` should have 1 to {MAX_ALLOWED_TOKEN_IDS} ids, not {len(token_ids)}"
            )
        check_token_ids("allowed_token_ids", token_ids, self._vocab_size)
        return tuple(token_ids)

    def _bad_words(self, words: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        """Each word's tokens at the start of a text, and after a space."""
        if len(words) > MAX_BAD_WORDS:
            raise RequestError(f"`bad_words` has {len(words)} words, over the limit of {MAX_BAD_WORDS}")
        if not all(1 <= len(word) <= MAX_BAD_WORD_CHARS for word in words):
            raise RequestError(f"each of `bad_words` should have 1 to {MAX_BAD_WORD_CHARS} characters")
        spellings = [space + (word.lstrip() or word) for word in words for space in ("", " ")]
        runs = {tuple(self._vocabulary.encode(text, len(text), add_special_tokens=False)) for text in spellings}
        return tuple(sorted(run for run in runs if run))

    def _grammar(self, options: GenerationOptions, calls: AllowedCalls | None, opening: Opening) -> str | None:
        grammar = build_grammar(_answer_format(options), calls, opening, self._vocabulary.added_ids)
        if grammar is None:
            return None
        if options.ignore_eos or options.min_tokens:  # a finished grammar allows nothing but EOS
            raise RequestError("`ignore_eos` and `min_tokens` cannot go with structured output or an enforced tool")
        with self._finding_verdict:
            verdict = self._verdict_on(grammar)
        with verdict.lock:
            if not verdict.is_reached:
                verdict.error = self._fault_of(grammar)
                verdict.is_reached = True
        if verdict.error is not None:
            raise RequestError(verdict.error)
        return verdict.grammar

    def _fault_of(self, grammar: str) -> str | None:
        try:
            self._grammars.check(grammar)
        except RequestError as error:  # llguidance ends by listing our grammar, which the user never wrote
            return re.split(r"\n *\d+ \| ", str(error))[0]
        return None

    def _grammar_start(self, grammar: str | None, answer_start: str) -> tuple[int, ...]:
        if grammar is None or not answer_start:
            return ()
        token_ids = self._grammars.read_start(grammar, answer_start)
        if token_ids is None:
            raise RequestError(
                "with `continue_final_message`, the message should be the start of the structured output or the tool "
                "call that is asked for, and any JSON in it should have at most one space after a comma or a colon"
            )
        return token_ids

    def _check_beam_search(self, width: int, sampling: Sampling) -> None:
        if sampling.grammar is not None:
            raise RequestError(
                "`use_beam_search` cannot go with a JSON `response_format`, `structured_outputs` or enforced `tools`"
            )
        if sampling.allowed_ids or sampling.bad_words:
            raise RequestError("`use_beam_search` cannot go with `allowed_token_ids` or `bad_words`")
        max_width = self._vocab_size - len(sampling.stop_ids)
        if width > max_width:
            raise RequestError(
                f"`n` asks for {width} beams, but only {max_width} of this model's tokens do not end one"
            )


def check_token_ids(field: str, token_ids: Sequence[int], vocab_size: int) -> None:
    if token_ids and (min(token_ids) < 0 or max(token_ids) >= vocab_size):
        raise RequestError(f"`{field}` has a token id outside this model's vocabulary, which is 0 to {vocab_size - 1}")


def _answer_format(options: GenerationOptions) -> str | None:
    given = []
    if options.json_schema is not None:
        given.append(formats.json_format(options.json_schema))
    if options.regex is not None:
        given.append(formats.regex_format(options.regex))
    if options.one_of is not None:
        given.append(formats.choice_format(options.one_of))
    if options.grammar is not None:
        given.append(formats.grammar_format(options.grammar))
    if len(given) > 1:
        raise RequestError("an answer can have only one format: a JSON schema, a regex, a choice or a grammar")
    return given[0] if given else None
