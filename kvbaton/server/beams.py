"""Beam search's choices, as plain data: which continuations go on, which have ended, and when to stop.

It chooses what transformers' `generate` does with `num_beams` and `early_stopping=False`. The caller runs `requests()`
and passes what they report to `advance`, until there are no more. Then `answers()` has the result.
"""

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ..engine.request import Finish, Logprobs, Request, Sampling, Update


class _Beam(NamedTuple):
    token_ids: tuple[int, ...] = ()
    logprob: float = 0.0  # of all its tokens
    logprobs: tuple[Logprobs, ...] = ()  # of each, if the user asked


class Beams:
    def __init__(self, request: Request, width: int, length_penalty: float) -> None:
        """Of the request's sampling, only `stop_ids`, `min_tokens` and `num_logprobs` count."""
        self._request, self._width, self._length_penalty = request, width, length_penalty
        self._live = [_Beam()]  # best first, and all of one length
        self._ended: list[_Beam] = []  # best first
        self._prompt_logprobs: tuple[Logprobs, ...] = ()

    def requests(self) -> list[Request]:
        """One more token for each live beam. Only its alternatives are of use."""
        request, asked = self._request, self._request.sampling
        # However the stop ids rank, one beam alone can then supply every beam that goes on.
        sampling = Sampling(num_logprobs=max(self._width + len(asked.stop_ids), asked.num_logprobs or 0))
        return [
            replace(
                request,
                output=beam.token_ids,
                max_tokens=len(beam.token_ids) + 1,
                sampling=sampling,
                score_prompt=request.score_prompt and not beam.token_ids,
                forks=True,
            )
            for beam in self._live
        ]

    def advance(self, updates: Sequence[Update]) -> None:
        """Take in the token of each of `requests()`, in their order."""
        sampling, length = self._request.sampling, len(self._live[0].token_ids) + 1
        self._prompt_logprobs += tuple(self._as_asked(each.chosen, each) for each in updates[0].prompt_logprobs)
        offers = [self._extensions(beam, update) for beam, update in zip(self._live, updates, strict=True)]
        self._live = []
        for rank, beam in enumerate(heapq.merge(*offers, key=lambda beam: -beam.logprob)):
            if beam.token_ids[-1] not in sampling.stop_ids and length < self._request.max_tokens:
                self._live.append(beam)
            elif rank < self._width:  # an ending counts only if it would have been kept as a beam
                self._ended.append(beam)
            if len(self._live) == self._width:
                break
        self._ended = heapq.nlargest(self._width, self._ended, key=self._score)
        full = len(self._ended) == self._width
        if full and self._live and self._score(self._live[0]) <= self._score(self._ended[-1]):
            self._live = []

    def answers(self) -> list[list[Update]]:
        """Each beam, best first, as the updates of a request that had drawn it."""
        answers = []
        for beam in self._ended:
            logprobs = beam.logprobs or (None,) * len(beam.token_ids)
            updates = [Update(*each) for each in zip(beam.token_ids, logprobs, strict=True)]
            stopped = beam.token_ids[-1] in self._request.sampling.stop_ids
            updates[0] = replace(updates[0], prompt_logprobs=self._prompt_logprobs)
            updates[-1] = replace(updates[-1], finish=Finish.STOP if stopped else Finish.LENGTH)
            answers.append(updates)
        return answers

    def _extensions(self, beam: _Beam, update: Update) -> Iterator[_Beam]:
        """The beam with each token that may come next, likeliest first."""
        assert update.logprobs
        sampling = self._request.sampling
        for token_id, logprob in update.logprobs.top:
            if token_id not in sampling.stop_ids or len(beam.token_ids) >= sampling.min_tokens:
                kept = () if sampling.num_logprobs is None else (self._as_asked(logprob, update.logprobs),)
                yield _Beam((*beam.token_ids, token_id), beam.logprob + logprob, beam.logprobs + kept)

    def _as_asked(self, chosen: float, reported: Logprobs) -> Logprobs:
        return Logprobs(chosen, reported.top[: self._request.sampling.num_logprobs])

    def _score(self, beam: _Beam) -> float:
        return float(beam.logprob / len(beam.token_ids) ** self._length_penalty)
