"""Structured output through llguidance: whether a grammar is valid, and which tokens it allows next.

A sequence's matcher is only a cache. Its state is a function of the grammar and the output so far, and is rebuilt from
those whenever it is missing or out of step, so it survives handoff, preemption and replay. It begins as a copy of
the grammar's one compilation, if that has been prepared.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ..errors import RequestError
from ..step import SequenceId

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_TOO_COMPLEX = "the grammar failed, as it needs more work for one token than llguidance's limits allow"

Bits = NDArray[np.uint8]  # one for each token, from the lowest bit of the first byte on


def unpacked(bits: Bits, vocab_size: int) -> NDArray[np.bool_]:
    return np.unpackbits(bits, count=vocab_size, bitorder="little").view(np.bool_)


@dataclass
class _Progress:
    grammar: str
    matcher: "LLMatcher"
    output: tuple[int, ...] = ()  # what the matcher has seen

    def leads_to(self, grammar: str, output: tuple[int, ...]) -> bool:
        return self.grammar == grammar and output[: len(self.output)] == self.output


class Grammars:
    """Grammars over one model's vocabulary. Making one is free: llguidance is loaded on first use."""

    def __init__(self, tokenizer_json: str, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer_json = tokenizer_json
        self._vocab_size = vocab_size
        self._eos_ids = sorted(eos_ids)
        self._progress: dict[SequenceId, _Progress] = {}
        self._prepared: dict[str, LLMatcher] = {}

    def load(self) -> None:
        """Build the vocabulary now. That holds the interpreter's lock for a second or so, and would stop streams."""
        with suppress(ValueError):  # the first grammar is refused with the reason
            self._tokenizer  # noqa: B018

    def check(self, grammar: str) -> None:
        """Raise RequestError unless `grammar` compiles and can begin. This can take a second, on any thread."""
        matcher = self._compile(grammar)
        _raise_if_failed(matcher, "the grammar is invalid")
        matcher.compute_bitmask()
        _raise_if_failed(matcher, _TOO_COMPLEX)

    def prepare(self, grammar: str) -> None:
        """Compile it for the sequences to come, until `forget`. Any thread may call it."""
        with suppress(RequestError):  # each of them fails with the reason
            matcher = self._compile(grammar)
            matcher.compute_bitmask()  # the first is the slowest, and a copy need not repeat it
            self._prepared[grammar] = matcher

    def forget(self, grammar: str) -> None:
        self._prepared.pop(grammar, None)

    def read_start(self, grammar: str, text: str) -> tuple[int, ...] | None:
        """`text` as tokens that `allowed` can take before the output. None if the grammar cannot begin with it."""
        token_ids = self._tokenizer.tokenize_str(text)
        num_accepted = self._compile(grammar).try_consume_tokens(token_ids)
        return tuple(token_ids) if num_accepted == len(token_ids) else None

    def allowed(self, sequence_id: SequenceId, grammar: str, output: tuple[int, ...]) -> NDArray[np.bool_]:
        """Which tokens may follow `output`, as [vocab]: only EOS once the grammar is finished. Raises RequestError."""
        return unpacked(self.allowed_bits(sequence_id, grammar, output), self._vocab_size)

    def allowed_bits(self, sequence_id: SequenceId, grammar: str, output: tuple[int, ...]) -> Bits:
        """The same, in as few bytes as hold the vocabulary. The bits after its end mean nothing."""
        progress = self._progress.get(sequence_id)
        if progress is None or not progress.leads_to(grammar, output):
            prepared = self._prepared.get(grammar)
            progress = _Progress(grammar, self._compile(grammar) if prepared is None else prepared.deep_copy())
            self._progress[sequence_id] = progress
        matcher = progress.matcher
        for token_id in output[len(progress.output) :]:
            if not matcher.is_stopped():  # a request that ignores EOS goes on past the grammar's end
                matcher.consume_token(token_id)
        progress.output = output
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        _raise_if_failed(matcher, _TOO_COMPLEX)
        return bits[: -(-self._vocab_size // 8)]

    def retire(self, sequence_id: SequenceId) -> None:
        self._progress.pop(sequence_id, None)

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher

        try:
            return LLMatcher(self._tokenizer, grammar, log_level=0, limits=self._limits)
        except ValueError as error:  # an unsupported tokenizer, or a grammar that is not Unicode
            raise RequestError(f"cannot use this grammar with this model's tokenizer: {error}") from error

    @cached_property
    def _limits(self) -> "LLParserLimits":
        from llguidance import LLParserLimits

        # A verbose error quotes the output so far, which must stay out of logs.
        return LLParserLimits(verbose_errors=False)

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_str(self._tokenizer_json)
        # llguidance tokenizes the text that a grammar forces, and either setting would corrupt that.
        tokenizer.no_padding()
        tokenizer.no_truncation()
        size = max(self._vocab_size, tokenizer.get_vocab_size())
        return LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=self._eos_ids or None)


def _raise_if_failed(matcher: "LLMatcher", what: str) -> None:
    if matcher.is_error():
        raise RequestError(f"{what}: {matcher.get_error().removesuffix('<non-verbose/>').strip()}")
