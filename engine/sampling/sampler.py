"""Turns logits into tokens and logprobs.

The sampler works out each row's rules, and a picker does the rest. Logprobs come from the unedited logits. A row that
cannot be sampled fails alone.

On a GPU the host waits for a step only in `SampledTokens`. A grammar or a bad word has it wait there for the step
before, whose token decides what is allowed next. By then this step's logits are queued, so the GPU does not run dry:

    GPU    | step 1            | pick | step 2                 | pick |
    host       queue step 2, wait ....| rules, queue the pick
"""

import math
import time
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from ..backends.cuda import device
from ..errors import RequestError
from ..request import Logprobs
from ..step import RowResult, SampleRequest, SequenceId
from .host import Floats, HostPicker, largest
from .picking import FAILED, Picker, Requests
from .rules import RowRules, Rules, has_rules, rules_read_output

MIN_LOGPROB = -9999.0  # what OpenAI reports for an impossible token, as JSON has no infinity
_NOTHING_TO_PICK = "the logits are not finite, or every token is ruled out"


class _Ranking(NamedTuple):
    chosen: Tensor  # [n] logprobs
    top_ids: Tensor  # [n, k], most likely first
    top: Tensor  # [n, k] logprobs

    def logprobs(self, counts: Iterable[int]) -> list[Logprobs]:
        """`counts` says how many of its most likely tokens each row reports."""
        rows = zip(self.chosen.tolist(), self.top_ids.tolist(), self.top.tolist(), counts, strict=True)
        return [Logprobs(chosen, tuple(zip(ids[:k], top[:k], strict=True))) for chosen, ids, top, k in rows]


class _Ruled(NamedTuple):
    """By row, for the rows that have rules."""

    rules: dict[int, RowRules]
    errors: dict[int, str]  # of those that fail
    elapsed_ms: dict[int, float]


class _Outcome(NamedTuple):
    """Of one step."""

    picks: Tensor
    errors: dict[int, str]  # by row
    ranking: _Ranking | None
    num_logprobs: dict[int, int]  # by row, for the rows of `ranking`
    own_ms: dict[int, float]  # by row, for those with rules or logprobs


class SampledTokens:
    """The tokens of one step, which the device may still be computing."""

    def __init__(self, requests: Requests, outcome: _Outcome, on_card: bool) -> None:
        self.token_ids = outcome.picks.clamp(min=0)  # [n] int64 on the device; safe to embed even where a row failed
        self._requests = requests
        self._outcome = outcome
        # The copies are queued now, so that reading them waits for this step and not for one launched after it.
        self._copied_picks = outcome.picks.to("cpu", non_blocking=True)
        self._ranking = None
        if outcome.ranking is not None:
            self._ranking = _Ranking(*(part.to("cpu", non_blocking=True) for part in outcome.ranking))
        self._wait = device.mark() if on_card else None

    def results(self) -> list[RowResult]:
        """Wait for all that was queued up to this step's end, and return one result for each sample request."""
        results = list(map(RowResult, self._picks))
        if self._ranking is not None:
            num_logprobs = self._outcome.num_logprobs
            for row, logprobs in zip(num_logprobs, self._ranking.logprobs(num_logprobs.values()), strict=True):
                results[row] = replace(results[row], logprobs=logprobs)
        if FAILED in self._picks:
            results = [RowResult(error=_NOTHING_TO_PICK) if each.token_id == FAILED else each for each in results]
        for row, own_ms in self._outcome.own_ms.items():
            results[row] = replace(results[row], own_ms=own_ms)
        for row, error in self._outcome.errors.items():
            results[row] = RowResult(error=error, broke_own_rules=True)
        return results

    @cached_property
    def by_sequence(self) -> dict[SequenceId, int]:
        """The same as `token_ids`, once the step has ended."""
        return {each: max(token_id, 0) for (each, _), token_id in zip(self._requests, self._picks, strict=True)}

    @cached_property
    def _picks(self) -> list[int]:
        if self._wait is not None:
            self._wait()
        return self._copied_picks.tolist()


class Sampler:
    """Samples tokens for one runner. Whatever it keeps between steps is a cache."""

    def __init__(
        self, tokenizer_json: str, vocab_size: int, eos_ids: frozenset[int], rows_on_card: int | None = None
    ) -> None:
        """With `rows_on_card` it samples on the GPU, up to that many at once. Without, it brings logits to the host."""
        self._rules = Rules(tokenizer_json, vocab_size, eos_ids)
        self.grammars = self._rules.grammars
        self._on_card = rows_on_card is not None
        self._picker: Picker = HostPicker()
        if rows_on_card is not None:
            from .card import CardPicker  # it needs Triton

            self._picker = CardPicker(vocab_size, rows_on_card)
        self._last: SampledTokens | None = None

    def sample(self, logits: Tensor, requests: Requests) -> SampledTokens:
        """Sample one token from each row of `logits`, [n, vocab] in fp32, which may be overwritten."""
        if not self._on_card:
            logits = logits.cpu()
        num_logprobs = {}  # by row, for the rows that want logprobs
        for row, (_, request) in enumerate(requests):
            if request.sampling.num_logprobs is not None:
                num_logprobs[row] = request.sampling.num_logprobs
        ranked_rows = _indices(list(num_logprobs), self._on_card) if num_logprobs else None
        unedited = None if ranked_rows is None else logits[ranked_rows]  # a copy

        rules, errors, own_ms = self._work_out_rules(requests)
        picks = self._picker.pick(logits, requests, rules)

        ranking = None
        if unedited is not None:
            began_s = time.perf_counter()
            ranking = _rank(unedited, picks[ranked_rows].clamp(min=0), max(num_logprobs.values()), self._on_card)
            row_ms = (time.perf_counter() - began_s) * 1000 / len(num_logprobs)
            own_ms |= {row: own_ms.get(row, 0.0) + row_ms for row in num_logprobs}
        self._last = SampledTokens(requests, _Outcome(picks, errors, ranking, num_logprobs, own_ms), self._on_card)
        return self._last

    def retire(self, sequence_ids: Iterable[SequenceId]) -> None:
        self._rules.retire(sequence_ids)

    def _work_out_rules(self, requests: Requests) -> _Ruled:
        ruled = _Ruled({}, {}, {})
        for row, (sequence_id, request) in enumerate(requests):
            if not has_rules(request):
                continue
            output = self._output(sequence_id, request) if rules_read_output(request.sampling) else ()
            began_s = time.thread_time()
            try:
                ruled.rules[row] = self._rules.of_row(sequence_id, request, output)
            except RequestError as error:
                ruled.errors[row] = str(error)
            ruled.elapsed_ms[row] = (time.thread_time() - began_s) * 1000
        return ruled

    def _output(self, sequence_id: SequenceId, request: SampleRequest) -> tuple[int, ...]:
        if not request.awaits_token:
            return tuple(request.known_output)
        assert self._last is not None
        return (*request.known_output, self._last.by_sequence[sequence_id])


def score(logits: Tensor, token_ids: Sequence[int], num_logprobs: int) -> list[Logprobs]:
    """The logprob of `token_ids[i]` under row i of `logits`, with rank and alternatives. Waits for the device."""
    chosen = _indices(token_ids, logits.is_cuda)
    all_logprobs = _rank(logits, chosen, num_logprobs, logits.is_cuda).logprobs([num_logprobs] * len(token_ids))
    ranks = 1 + (logits > logits.gather(1, chosen[:, None])).count_nonzero(dim=1)
    return [replace(logprobs, rank=rank) for logprobs, rank in zip(all_logprobs, ranks.tolist(), strict=True)]


def _indices(values: Sequence[int], on_card: bool) -> Tensor:
    array = np.array(values, np.int64)
    return device.upload(array) if on_card else torch.from_numpy(array)


def _rank(logits: Tensor, token_ids: Tensor, k: int, on_card: bool) -> _Ranking:
    """The logprobs of each row's given token, and of its k most likely."""
    k = min(k, logits.shape[1])
    if on_card:
        top_ids = logits.topk(k, dim=1).indices
        log_totals = logits.logsumexp(dim=1, keepdim=True)
    else:
        top_ids, log_totals = _rank_on_host(logits.numpy(), k)
    logprobs = logits.gather(1, torch.cat([token_ids[:, None], top_ids], dim=1)) - log_totals
    logprobs = logprobs.nan_to_num(MIN_LOGPROB).clamp(MIN_LOGPROB, 0).float()
    return _Ranking(logprobs[:, 0], top_ids, logprobs[:, 1:])


@np.errstate(all="ignore")
def _rank_on_host(rows: Floats, k: int) -> tuple[Tensor, Tensor]:
    """Each row's k most likely tokens, [n, k] with the lower id first among equals, and its log-sum-exp, [n, 1]."""
    top_ids = np.tile(np.arange(k), (len(rows), 1))
    log_totals = np.empty((len(rows), 1))
    for row, logits in enumerate(rows):
        peak = logits.max()
        log_totals[row] = peak + np.log(np.exp(logits - peak).sum(dtype=np.float64))
        if k and math.isfinite(peak):
            best = largest(logits, k)
            top_ids[row] = best[np.argsort(-logits[best], kind="stable")[:k]]
    return torch.from_numpy(top_ids), torch.from_numpy(log_totals)
