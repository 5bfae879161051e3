"""Picks tokens on the CPU. Numpy takes one row at a time, so a result cannot depend on the batch or on any threads."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..request import Sampling
from ..step import SampleRequest
from . import picking
from .grammar import unpacked
from .picking import FAILED, Requests
from .rules import Biases, RowRules

_STRIDE = 512  # the walk skips this many tokens at a time, since a running sum is far slower than a sum
_NO_RULES = RowRules(Biases.of([]), None)

Floats = NDArray[np.float32]


class HostPicker:
    """A `Picker` that keeps nothing between steps."""

    def pick(self, logits: Tensor, requests: Requests, rules: Mapping[int, RowRules]) -> Tensor:
        for row, (_, request) in enumerate(requests):
            if request.sampling.has_penalty or row in rules:
                _edit(logits[row], request, rules.get(row, _NO_RULES))
        rows = logits.numpy()
        picks = rows.argmax(axis=1)  # a NaN counts as the largest, so the one check below finds it
        for row, (_, request) in enumerate(requests):
            peak = rows[row, picks[row]]
            if not math.isfinite(peak):
                picks[row] = FAILED
            elif picking.temperature_of(request.sampling):
                picks[row] = _pick_from_row(rows[row], peak, request.sampling, picking.uniforms([request]).item())
        return torch.from_numpy(picks)


def _edit(logits: Tensor, request: SampleRequest, rules: RowRules) -> None:
    """In place. Every operation is exactly rounded."""
    assert not request.awaits_token
    sampling = request.sampling
    if sampling.repetition_penalty != 1:
        penalty = picking.repetition_penalty_of(sampling)
        seen = torch.from_numpy(np.array(request.history, np.int64))
        values = logits[seen]
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty)

    offsets = np.zeros(len(logits), np.float32)
    if sampling.presence_penalty or sampling.frequency_penalty:
        token_ids, counts = np.unique(np.array(request.known_output, np.int64), return_counts=True)
        offsets[token_ids] = -sampling.presence_penalty - sampling.frequency_penalty * counts
    np.add.at(offsets, *rules.biases)
    if rules.allowed is not None:
        offsets[~unpacked(rules.allowed, len(logits))] = -np.inf
    logits.add_(torch.from_numpy(offsets))


@np.errstate(over="ignore", under="ignore")  # either way the weight is rightly 0
def _pick_from_row(logits: Floats, peak: np.float32, sampling: Sampling, uniform: float) -> int:
    top_k = picking.top_k_of(sampling, len(logits))
    token_ids = None  # of the logits that are kept, unless all are
    if top_k < len(logits):
        token_ids = largest(logits, top_k)
        logits = logits[token_ids]
    weights = np.exp((logits - peak) / np.float32(picking.temperature_of(sampling)))  # the peak weighs 1
    floor = max(sampling.min_p, _nucleus_floor(weights, sampling.top_p))
    if floor > 0:
        weights *= weights >= floor
    index = _walk(weights, uniform)
    return index if token_ids is None else int(token_ids[index])


def largest(values: Floats, k: int) -> NDArray[np.intp]:
    """The indices, ascending, of the k largest values and of any that tie with them."""
    return np.flatnonzero(values >= np.partition(values, -k)[-k])


def _nucleus_floor(weights: Floats, top_p: float) -> float:
    """The least weight in the smallest set of heaviest tokens that holds `top_p` of the total."""
    if top_p >= 1:
        return 0.0
    total = float(weights.sum(dtype=np.float64))
    # All the tokens under this bound together weigh less than 1 - top_p of the total, so they need no sorting.
    heavy = np.sort(weights[weights >= (1 - top_p) * total / len(weights)])[::-1]
    last = int(np.searchsorted(np.cumsum(heavy, dtype=np.float64), top_p * total))
    return float(heavy[min(last, len(heavy) - 1)])


def _walk(weights: Floats, uniform: float) -> int:
    """The first index at which the running sum passes `uniform` of the total. Its weight is never 0."""
    ends = np.cumsum(np.add.reduceat(weights, np.arange(0, len(weights), _STRIDE), dtype=np.float64))
    target = uniform * ends[-1]
    stride = int(np.searchsorted(ends, target, side="right"))
    sums = np.cumsum(weights[stride * _STRIDE : (stride + 1) * _STRIDE], dtype=np.float64)
    # The two sums of this stride may round differently, which must not carry the target past its end.
    stride_start = ends[stride - 1] if stride else 0
    target = min(target - stride_start, np.nextafter(sums[-1], 0))
    return stride * _STRIDE + int(np.searchsorted(sums, target, side="right"))
