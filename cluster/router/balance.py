"""Follows the load: chooses the roles under `ratio: auto`, and the number of workers within `workers: {min, max}`.

A role costs nothing to change, so roles move within a second of a burst, and get ready for it while calm. A worker
takes minutes to start, so the cluster grows on a lasting shortage and shrinks after `timeouts.idle_s`.
"""

import math
from functools import partial

from ...engine.config import AUTO, COLOCATED, Config, num_prefill_workers
from .health import TICK_S
from .load import TARGET_UTILIZATION, RoleLoad

_IDLE_UTILIZATION = 0.1  # while no role is busier than this, the traffic says too little about its next burst
_CALM_UTILIZATION = 0.5  # and up to this, any split keeps up with it
_MIN_GAIN = 0.9  # a new split must bring the busier role down to this share of what it is
_PATIENCE_TTFTS = 4  # first-token limits for which a move back, or a shortage of workers, has to be called for


class Balancer:
    def __init__(self, config: Config) -> None:
        self.ratio: str | None = None  # in force: never AUTO
        self.num_workers = 0  # wanted
        self.last_change: str | None = None  # with its reason
        self.notes: list[str] = []  # every change, for the log
        self._last_move = 0  # in prefill workers
        self._chose_colocated = False  # as opposed to finding it written in the config
        # For how long each of these has been called for.
        self._move_s = 0.0
        self._grow_s = 0.0
        self._shrink_s = 0.0
        self._peak_need = 0  # in workers, during `_shrink_s`
        self.reconfigure(config)

    def reconfigure(self, config: Config) -> None:
        """Take what the config fixes. What it leaves open goes on from where it is."""
        self._config = config
        self.num_workers = max(self.num_workers, config.written_workers or 1)
        self.num_workers = min(self.num_workers, config.most_workers or 1)
        if config.ratio != AUTO:
            self.ratio = config.ratio
            self._last_move = 0
            self._chose_colocated = False
        elif self.ratio == COLOCATED and not self._chose_colocated:
            self.ratio = None

    def tick(self, load: RoleLoad, num_filled: float, num_serving: int) -> None:
        """Call every `TICK_S`, and then apply `ratio` and `num_workers`. `num_filled` is as in `LoadMeter`."""
        if self._config.ratio == AUTO and num_serving > 1:
            self._choose_split(load, num_filled, num_serving)
        if num_serving:
            self._choose_size(load, num_serving)

    @property
    def _patience_s(self) -> float:
        return _PATIENCE_TTFTS * self._config.slo.ttft_ms / 1000

    def _choose_split(self, load: RoleLoad, num_filled: float, num_serving: int) -> None:
        """Colocated is the split with no prefill worker."""
        current = num_prefill_workers(self.ratio, num_serving)
        # A prompt can wait for seconds and a stream cannot, so the streams that are open get their workers first.
        most = max(0, num_serving - math.ceil(num_filled / TARGET_UTILIZATION))
        # A stream cannot move either, so streams give up a worker only if the rest would be calm.
        num_spare = num_serving - math.ceil(max(num_filled, load.decode) / _CALM_UTILIZATION)
        best = _best_split(load, num_serving, min(most, max(current, num_spare)))
        if current > most:
            self._change_split(current, best, num_serving, f"the open streams fill {num_filled:.1f} workers")
            return

        delay_s = self._delay_s(load, current, best, num_serving)
        self._move_s = 0.0 if delay_s is None else self._move_s + TICK_S
        if delay_s is not None and self._move_s >= delay_s:
            reason = str(load) if current and best else f"{load}, or {load.colocated:.1f} colocated"
            self._change_split(current, best, num_serving, reason)

    def _delay_s(self, load: RoleLoad, current: int, best: int, num_serving: int) -> float | None:
        """For how long the move has to be called for, or None if it is not worth making."""
        utilization = load.utilization(current, num_serving)
        best_utilization = load.utilization(best, num_serving)
        if best == current:
            return None
        if not best:
            return 0.0
        if not current and utilization <= _CALM_UTILIZATION:  # it may only be a lull between two bursts
            return self._config.timeouts.idle_s if best_utilization <= _CALM_UTILIZATION else None
        if utilization <= _IDLE_UTILIZATION or best_utilization >= utilization * _MIN_GAIN:
            return None
        if (best - current) * self._last_move < 0:
            return self._patience_s
        if utilization <= _CALM_UTILIZATION:  # there is time to see the streams that today's prompts turn into
            return self._config.slo.ttft_ms / 1000
        return 0.0

    def _change_split(self, current: int, best: int, num_serving: int, reason: str) -> None:
        self.ratio = _ratio_of(best, num_serving)
        self._chose_colocated = not best
        self._last_move = best - current
        self._move_s = 0.0
        self._note(f"ratio {_ratio_of(current, num_serving)} -> {self.ratio}, as {reason}")

    def _choose_size(self, load: RoleLoad, num_serving: int) -> None:
        need = self._num_needed(load, num_serving)
        self._grow_s = self._grow_s + TICK_S if need > self.num_workers else 0.0
        if need < self.num_workers:
            self._shrink_s += TICK_S
            self._peak_need = max(self._peak_need, need)
        else:
            self._shrink_s = 0.0
            self._peak_need = 0

        idle_s = self._config.timeouts.idle_s
        if self._grow_s >= self._patience_s:
            self._resize(need, str(load))
        elif self._shrink_s >= idle_s:
            self._resize(self._peak_need, f"no more were needed for {idle_s:g} s")

    def _num_needed(self, load: RoleLoad, num_serving: int) -> int:
        config = self._config
        # A backlog overstates the need, and more so while new workers start. So it at most doubles those that serve.
        most = min(config.most_workers or 1, max(2 * num_serving, self.num_workers))
        for count in range(config.written_workers or 1, most):
            num_prefill = num_prefill_workers(config.ratio, count)
            if config.ratio == AUTO:
                num_prefill = _best_split(load, count, most=count - 1)
            if load.utilization(num_prefill, count) <= TARGET_UTILIZATION:
                return count
        return most

    def _resize(self, num_workers: int, reason: str) -> None:
        self._note(f"workers {self.num_workers} -> {num_workers}, as {reason}")
        self.num_workers = num_workers
        self._grow_s = 0.0
        self._shrink_s = 0.0
        self._peak_need = 0

    def _note(self, change: str) -> None:
        self.last_change = change
        self.notes.append(change)


def _best_split(load: RoleLoad, num_workers: int, most: int) -> int:
    """The number of prefill workers, up to `most`, that leaves the busier role least busy.

    Streams are steadier on workers of their own, so it is 0 only if that split would not be calm.
    """
    utilization = partial(load.utilization, num_workers=num_workers)
    best = min(range(1, min(most, num_workers - 1) + 1), key=utilization, default=0)
    # Decode workers take the prompts that a split leaves over, so colocated gains only where shared steps cost little.
    is_sharing_cheap = load.colocated * _MIN_GAIN <= load.prefill + load.decode
    if is_sharing_cheap and utilization(best) > _CALM_UTILIZATION:
        return min(best, 0, key=utilization)
    return best


def _ratio_of(num_prefill: int, num_workers: int) -> str:
    return f"{num_prefill}:{num_workers - num_prefill}" if num_prefill else COLOCATED
