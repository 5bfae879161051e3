"""Follows the load: chooses the roles under `ratio: auto`, and has each pool's size follow its own work.

A role costs nothing to change, so roles move within a second of a burst, and get ready for it while calm.
"""

import math
from functools import partial

from ...engine.config import AUTO, COLOCATED, Config, PoolName, PoolSizes, num_prefill_workers
from .autoscale import Autoscaler
from .health import TICK_S
from .load import TARGET_UTILIZATION, RoleLoad

_IDLE_UTILIZATION = 0.1  # while no role is busier than this, the traffic says too little about its next burst
_CALM_UTILIZATION = 0.5  # and up to this, any split keeps up with it
_MIN_GAIN = 0.9  # a new split must bring the busier role down to this share of what it is
_PATIENCE_TTFTS = 4  # first-token limits for which a move back, or a shortage of workers, has to be called for


class Balancer:
    def __init__(self, config: Config, wanted: PoolSizes | None = None) -> None:
        """`wanted` is what the last router came to."""
        self.ratio: str | None = None  # in force: never AUTO
        self.last_change: str | None = None  # with its reason
        self.notes: list[str] = []  # every change, for the log
        self._last_move = 0  # in prefill workers
        self._chose_colocated = False  # as opposed to finding it written in the config
        self._move_s = 0.0  # for which a move has been called for
        wanted = wanted or {name: config.count_range(name).least for name in config.pool_names}
        self._scalers = {name: Autoscaler(num_workers) for name, num_workers in wanted.items()}
        self.reconfigure(config)

    @property
    def wanted(self) -> PoolSizes:
        return {name: scaler.num_workers for name, scaler in self._scalers.items()}

    @property
    def num_workers(self) -> int:
        return sum(self.wanted.values())

    def reconfigure(self, config: Config) -> None:
        """Take what the config fixes. What it leaves open goes on from where it is."""
        self._config = config
        for name, scaler in self._scalers.items():
            before = scaler.num_workers
            scaler.keep_within(config.count_range(name))
            if name is not None and scaler.num_workers != before:  # a new ratio would otherwise seem to be free
                self._note(f"{name} workers {before} -> {scaler.num_workers}, as the config asks")
        if config.ratio != AUTO:
            self.ratio = config.ratio
            self._last_move = 0
            self._chose_colocated = False
        elif self.ratio == COLOCATED and not self._chose_colocated:
            self.ratio = None

    def tick(self, load: RoleLoad, num_filled: float, serving: PoolSizes) -> None:
        """Call every `TICK_S`, and then apply `ratio` and `wanted`. `num_filled` is as in `LoadMeter`."""
        num_serving = sum(serving.values())
        if self._config.ratio == AUTO and num_serving > 1:
            self._choose_split(load, num_filled, num_serving)
        for name in serving:
            self._choose_size(name, load, serving[name])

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

    def _choose_size(self, name: PoolName | None, load: RoleLoad, num_serving: int) -> None:
        scaler = self._scalers[name]
        before = scaler.num_workers
        idle_s = self._config.timeouts.idle_s
        scaler.tick(partial(self._utilization, name, load), num_serving, self._patience_s, idle_s)
        if scaler.num_workers != before:
            reason = str(load) if scaler.num_workers > before else f"no more were needed for {idle_s:g} s"
            workers = f"{name} workers" if name else "workers"
            self._note(f"{workers} {before} -> {scaler.num_workers}, as {reason}")

    def _utilization(self, name: PoolName | None, load: RoleLoad, num_workers: int) -> float:
        if name is not None:
            return (load.prefill if name == "prefill" else load.decode) / num_workers
        num_prefill = num_prefill_workers(self._config.ratio, num_workers)
        if self._config.ratio == AUTO:
            num_prefill = _best_split(load, num_workers, most=num_workers - 1)
        return load.utilization(num_prefill, num_workers)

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
