"""Traffic as plain data: when each request arrives, how long it is, and which prefixes it shares. No clock, no I/O."""

import random
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import Any, Self

import numpy as np

_TOKEN_IDS = range(1000, 30_000)  # ordinary tokens in the vocabulary of every common model
# Random tokens are seeded by a segment's id or by an arrival's index. These keep the two kinds of seed apart.
_SHARED = 0
_UNSHARED = 1


@dataclass(frozen=True)
class Arrival:
    """One request of a workload."""

    at_s: float
    num_prompt_tokens: int
    num_output_tokens: int
    segments: tuple[int, ...] = ()  # the prompt's opening parts; equal ids stand for equal tokens
    body: Mapping[str, Any] | None = None  # of a real request, whose lengths are unknown and given as 0


@dataclass(frozen=True)
class Workload:
    arrivals: tuple[Arrival, ...]  # in order of time, from 0
    segment_tokens: float = 0  # fractional once scaled, so that rounding does not add up along a prompt
    concurrency: int | None = None  # the most requests that may be open at once
    notes: tuple[str, ...] = ()  # what the user should know about how it was read

    @property
    def rate(self) -> float | None:
        """Mean requests per second, or None if all are due at once."""
        span_s = self.arrivals[-1].at_s
        return (len(self.arrivals) - 1) / span_s if span_s else None

    @property
    def is_real(self) -> bool:
        return self.arrivals[0].body is not None

    def first(self, count: int | None) -> Self:
        return replace(self, arrivals=self.arrivals[:count])

    def scaled(self, factor: float) -> Self:
        """The workload with every length multiplied, so that the same share of each prompt is shared."""
        arrivals = tuple(
            replace(
                arrival,
                num_prompt_tokens=max(1, round(arrival.num_prompt_tokens * factor)),
                num_output_tokens=max(1, round(arrival.num_output_tokens * factor)),
            )
            for arrival in self.arrivals
        )
        return replace(self, arrivals=arrivals, segment_tokens=self.segment_tokens * factor)

    def at_rate(self, rate: float) -> Self:
        """The workload with time stretched to this mean rate. Requests all due at once become Poisson arrivals."""
        times = [arrival.at_s for arrival in self.arrivals]
        if self.rate is None:
            generator = random.Random(0)  # one pattern for every rate and server, so that runs compare
            times = list(accumulate((generator.expovariate(1) for _ in times[1:]), initial=0.0))
        stretch = (len(times) - 1) / rate / (times[-1] or 1)
        arrivals = tuple(
            replace(arrival, at_s=at_s * stretch) for arrival, at_s in zip(self.arrivals, times, strict=True)
        )
        return replace(self, arrivals=arrivals, concurrency=None)

    def repeated(self, times: int) -> Self:
        """A paced workload, and then copies of it. They share no prefix, so that each has the same share of hits."""
        assert self.rate is not None
        period_s = len(self.arrivals) / self.rate
        num_ids = 1 + max(chain.from_iterable(arrival.segments for arrival in self.arrivals), default=0)
        arrivals = tuple(
            replace(
                arrival,
                at_s=arrival.at_s + copy * period_s,
                segments=tuple(segment + copy * num_ids for segment in arrival.segments),
            )
            for copy in range(times)
            for arrival in self.arrivals
        )
        return replace(self, arrivals=arrivals)

    def prompt(self, index: int, seed: int) -> list[int]:
        """Token ids for one arrival. Prompts of different seeds share nothing, so no run warms the next one's cache."""
        arrival = self.arrivals[index]
        tokens: list[int] = []
        for number, segment in enumerate(arrival.segments, start=1):
            segment_end = round(number * self.segment_tokens)
            tokens += _random_tokens((seed, _SHARED, segment), segment_end - len(tokens))
        tokens += _random_tokens((seed, _UNSHARED, index), max(0, arrival.num_prompt_tokens - len(tokens)))
        return tokens[: arrival.num_prompt_tokens]

    def outline(self, index: int) -> tuple[int, ...]:
        """A prompt that shares just what `prompt` shares. It is far cheaper to make, but no model could read it."""
        arrival = self.arrivals[index]
        tokens: list[int] = []
        # A segment repeats an even token and the rest of a prompt an odd one, so the two never match.
        for number, segment in enumerate(arrival.segments, start=1):
            segment_end = round(number * self.segment_tokens)
            tokens += [segment % 2**31 * 2] * (segment_end - len(tokens))
        tokens += [2 * index + 1] * (arrival.num_prompt_tokens - len(tokens))
        return tuple(tokens[: arrival.num_prompt_tokens])


def _random_tokens(seed: tuple[int, ...], count: int) -> list[int]:
    return list(np.random.default_rng(seed).integers(_TOKEN_IDS.start, _TOKEN_IDS.stop, size=count).tolist())


SYNTHETIC = {
    "solo": Workload((Arrival(0, 128, 128),) * 4, concurrency=1),
    "batch": Workload((Arrival(0, 256, 128),) * 32),
    "prefix": Workload((Arrival(0, 2048 + 64, 32, segments=(0,)),) * 32, segment_tokens=2048),
    "long": Workload((Arrival(0, 4096, 32),) * 2, concurrency=1),
    "mixed": Workload((Arrival(0, 128, 128),) * 30 + (Arrival(0, 2048, 32),) * 10),
}


def synthetic(name: str, count: int | None = None) -> Workload | None:
    """One of `SYNTHETIC`, or a burst of one shape such as "512:64", with `count` requests. None for any other name."""
    shape = re.fullmatch(r"(?P<prompt>[1-9]\d{0,7}):(?P<output>[1-9]\d{0,7})", name)
    if shape:
        workload = Workload((Arrival(0, int(shape["prompt"]), int(shape["output"])),) * 32)
    elif name in SYNTHETIC:
        workload = SYNTHETIC[name]
    else:
        return None
    own_count = len(workload.arrivals)
    count = count or own_count
    arrivals = [workload.arrivals[index * own_count // count] for index in range(count)]  # keeps the mix at any count
    random.Random(0).shuffle(arrivals)
    workload = replace(workload, arrivals=tuple(arrivals))
    return workload.at_rate(1) if name == "mixed" else workload
