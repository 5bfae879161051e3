"""What it means to pick a token from a row of logits. host.py does it on the CPU, and card.py on a GPU.

The row is edited first: the repetition penalty, then the other penalties, and the rules. A pick then applies
temperature, top-k, top-p and min-p in that order, and walks the remaining probabilities in token order up to one
uniform number made from (seed, position). Tokens tied with the last that a filter keeps are kept too.
"""

import hashlib
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..request import Sampling
from ..step import SampleRequest, SequenceId
from .rules import RowRules

FAILED = -1  # in place of a token id, for a row whose largest logit is not finite
_MAX_FACTOR = 1e12  # temperatures and repetition penalties are held to this, so that fp32 cannot overflow
_MIN_TEMPERATURE = 1e-5  # anything lower is greedy
_EMPTY_HASH = hashlib.blake2b(digest_size=8)  # copying it takes half as long as making one
_pack_seed_and_position = struct.Struct("<QQ").pack

Requests = Sequence[tuple[SequenceId, SampleRequest]]  # one for each row of logits


class Picker(Protocol):
    def pick(self, logits: Tensor, requests: Requests, rules: Mapping[int, RowRules]) -> Tensor:
        """[n] int64, from [n, vocab] in fp32, which may be overwritten. `rules` is for the rows that have any."""


def temperature_of(sampling: Sampling) -> float:
    """0 if the pick is greedy."""
    if sampling.temperature < _MIN_TEMPERATURE or sampling.top_k == 1:
        return 0.0
    return min(sampling.temperature, _MAX_FACTOR)


def top_k_of(sampling: Sampling, vocab_size: int) -> int:
    if sampling.top_k is not None and 0 < sampling.top_k < vocab_size:
        return sampling.top_k
    return vocab_size


def repetition_penalty_of(sampling: Sampling) -> float:
    return min(max(sampling.repetition_penalty, 1 / _MAX_FACTOR), _MAX_FACTOR)


def uniforms(requests: Iterable[SampleRequest]) -> NDArray[np.float64]:
    """For each, a number in [0, 1) that depends on the seed and the position alone, on any machine and library."""
    digests = []
    for request in requests:
        hasher = _EMPTY_HASH.copy()
        hasher.update(_pack_seed_and_position(request.sampling.seed, request.position))
        digests.append(hasher.digest())
    numbers: NDArray[np.float64] = (np.frombuffer(b"".join(digests), "<u8") >> 11) / 2**53
    return numbers
