"""What a request adds to the logits of single tokens, and which tokens it rules out. The host works out both."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..errors import RequestError
from ..request import Sampling
from ..step import SampleRequest, SequenceId
from .grammar import Bits, Grammars

_NUM_REMEMBERED = 64

_T = TypeVar("_T")


class Biases(NamedTuple):
    """What is added to some tokens' logits. Holding a token back by -inf leaves a NaN there to be seen."""

    token_ids: NDArray[np.int64]
    values: NDArray[np.float32]

    @classmethod
    def of(cls, pairs: Sequence[tuple[int, float]]) -> "Biases":
        both = np.array(list(pairs), [("token_id", np.int64), ("value", np.float32)])
        return cls(both["token_id"].copy(), both["value"].copy())

    def joined(self, other: "Biases") -> "Biases":
        return Biases(np.concatenate([self.token_ids, other.token_ids]), np.concatenate([self.values, other.values]))


class RowRules(NamedTuple):
    biases: Biases
    allowed: Bits | None  # None allows every token


class _ByIdentity(Generic[_T]):
    """A function's latest results. Its arguments are long tuples, which choices share and which are slow to hash."""

    def __init__(self, make: Callable[[Any], _T]) -> None:
        self._make = make
        self._made: dict[int, tuple[object, _T]] = {}  # with the argument, whose identity no other can then have

    def __call__(self, argument: object) -> _T:
        entry = self._made.pop(id(argument), None) or (argument, self._make(argument))
        self._made[id(argument)] = entry
        if len(self._made) > _NUM_REMEMBERED:
            del self._made[next(iter(self._made))]
        return entry[1]


def has_rules(request: SampleRequest) -> bool:
    sampling = request.sampling
    if request.position < sampling.min_tokens or sampling.grammar is not None:
        return True
    return bool(sampling.logit_bias or sampling.allowed_ids or sampling.bad_words)


def rules_read_output(sampling: Sampling) -> bool:
    return sampling.grammar is not None or bool(sampling.bad_words)


class Rules:
    """All it keeps between steps is a cache."""

    def __init__(self, tokenizer_json: str, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._vocab_size = vocab_size
        self.grammars = Grammars(tokenizer_json, vocab_size, eos_ids)
        self._every_token = np.packbits(np.ones(vocab_size, np.bool_), bitorder="little")
        self._biases_of = _ByIdentity(self._checked_biases)
        self._allowed_bits = _ByIdentity(self._bits)

    def of_row(self, sequence_id: SequenceId, request: SampleRequest, output: tuple[int, ...]) -> RowRules:
        """`output` is needed only if `rules_read_output`. Raises RequestError."""
        sampling = request.sampling
        biases = self._biases_of(sampling.logit_bias)
        held_back = []  # the stop tokens, for as long as it is too early to stop
        if request.position < sampling.min_tokens:
            held_back = [token_id for token_id in sampling.stop_ids if 0 <= token_id < self._vocab_size]
        allowed = None
        if sampling.allowed_ids or rules_read_output(sampling):
            allowed = self._allowed(sequence_id, sampling, output)
            if held_back and not (allowed & ~self._bits(held_back)).any():
                held_back = []  # nothing but a stop is allowed, which wins over min_tokens
        if held_back:
            biases = biases.joined(Biases.of([(token_id, -math.inf) for token_id in held_back]))
        return RowRules(biases, allowed)

    def retire(self, sequence_ids: Iterable[SequenceId]) -> None:
        for sequence_id in sequence_ids:
            self.grammars.retire(sequence_id)

    def _checked_biases(self, logit_bias: Sequence[tuple[int, float]]) -> Biases:
        biases = Biases.of(logit_bias)
        unknown = biases.token_ids[(biases.token_ids < 0) | (biases.token_ids >= self._vocab_size)]
        if len(unknown):
            raise RequestError(f"logit_bias names token {unknown[0]}, but there are {self._vocab_size} tokens")
        return biases

    def _allowed(self, sequence_id: SequenceId, sampling: Sampling, output: tuple[int, ...]) -> Bits:
        allowed = (self._allowed_bits(sampling.allowed_ids) if sampling.allowed_ids else self._every_token).copy()
        if sampling.bad_words:
            allowed &= ~self._bits([word[-1] for word in sampling.bad_words if _ends_with(output, word[:-1])])
        if sampling.grammar is not None:
            allowed &= self.grammars.allowed_bits(sequence_id, sampling.grammar, sampling.grammar_start + output)
        if not allowed.any():
            raise RequestError("`allowed_token_ids`, `bad_words` and the answer's format leave no token to choose")
        return allowed

    def _bits(self, token_ids: Sequence[int]) -> Bits:
        """Set for the given tokens. A draft model's vocabulary may end before some of them."""
        indices = np.array(token_ids, np.int64)
        mask = np.zeros(self._vocab_size, np.bool_)
        mask[indices[indices < self._vocab_size]] = True
        return np.packbits(mask, bitorder="little")


def _ends_with(output: tuple[int, ...], token_ids: tuple[int, ...]) -> bool:
    return not token_ids or output[-len(token_ids) :] == token_ids
