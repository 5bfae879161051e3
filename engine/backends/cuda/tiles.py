"""Chooses at start-up how a Triton kernel shares out its work on this card.

A kernel offers only tiles that leave its sums in their order, and one is taken only if it gives, on the card, the very
bits of the kernel's default. So workers that choose differently still compute alike, and no fingerprint need know.

Triton's own autotuner will not do. It compares no results, has no limit on its time, and fails on a damaged cache. It
also tunes at a shape's first launch, which may be a graph's, where every row is padding, or come while streams wait.
"""

import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from . import device
from .speedups import Speedups

_MIN_SPEEDUP = 1.03  # less may be noise
_UNUSABLE = 0.0


class Tile(NamedTuple):
    size: int  # along an axis that is not summed over
    num_warps: int
    num_stages: int


Launch = Callable[[Tile], Tensor]  # it writes only its result, so it can be repeated


@dataclass(frozen=True)
class _Candidate:
    shape: Hashable
    tile: Tile
    default: Tile
    launch: Launch
    place: int  # among the shape's tiles

    @property
    def name(self) -> str:
        return f"{self.shape} {self.tile}"

    def agrees(self) -> bool:
        try:
            found, expected = self.launch(self.tile), self.launch(self.default)
        except Exception:  # it needs more than the card has, or the compiler fails on it
            return False
        return torch.equal(found.view(torch.uint8), expected.view(torch.uint8))

    def measure_speedup(self) -> float:
        return device.time_ms(partial(self.launch, self.default)) / device.time_ms(partial(self.launch, self.tile))


class Tuner:
    def __init__(self) -> None:
        self.chosen: dict[Hashable, Tile] = {}  # by shape, wherever it is not the default
        self._met: dict[Hashable, list[_Candidate]] | None = None  # while the trial steps run

    def launch(self, shape: Hashable, tiles: Sequence[Tile], launch: Launch) -> Tensor:
        """`tiles` has the default, then the others from the likeliest on. `shape` must print alike at any start."""
        default, *others = tiles
        if self._met is not None:
            self._met[shape] = [_Candidate(shape, tile, default, launch, place) for place, tile in enumerate(others)]
        return launch(self.chosen.get(shape, default))

    def tune(self, steps: Callable[[], None], speedups: Speedups, limit_s: float, num_threads: int) -> None:
        """Choose for each shape that `steps` launches. A tile not begun within `limit_s` waits for a later start."""
        met: dict[Hashable, list[_Candidate]] = {}
        self._met = met
        steps()
        self._met = None
        unknown = [each for candidates in met.values() for each in candidates if each.name not in speedups.known]
        speedups.add(_measure(sorted(unknown, key=lambda each: each.place), limit_s, num_threads))
        for shape, candidates in met.items():
            faster = [each for each in candidates if speedups.known.get(each.name, _UNUSABLE) >= _MIN_SPEEDUP]
            best = max(faster, key=lambda each: speedups.known[each.name], default=None)
            if best is not None and best.agrees():  # the cache is trusted for speed alone
                self.chosen[shape] = best.tile


UNTUNED = Tuner()  # for a kernel that is launched on its own


def _measure(candidates: Sequence[_Candidate], limit_s: float, num_threads: int) -> dict[str, float]:
    """Nearly all of the time goes to compiling, so that is done on several threads, before any timing."""
    deadline_s = time.monotonic() + limit_s

    def try_out(candidate: _Candidate) -> bool | None:
        return candidate.agrees() if time.monotonic() < deadline_s else None

    with ThreadPoolExecutor(num_threads, initializer=device.binder()) as threads:
        verdicts = list(threads.map(try_out, candidates))
    return {
        candidate.name: candidate.measure_speedup() if agrees else _UNUSABLE
        for candidate, agrees in zip(candidates, verdicts, strict=True)
        if agrees is not None
    }
