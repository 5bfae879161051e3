"""Tells a frozen or stuck worker from a slow one, by its progress.

Time is counted in the router's ticks, not read from a clock: if the router itself stalls, or the laptop sleeps,
nobody is blamed for it.
"""

from typing import Literal

from ...engine.config import Timeouts
from ..messages import Heartbeat

TICK_S = 0.25
# When a worker is shown as unwell, unless half of the time after which it is given up comes first.
_SILENT_S = 1.5
_STUCK_S = 10.0


class HealthMonitor:
    def __init__(self, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self._last: Heartbeat | None = None
        # The time since the worker was last heard, and since each kind of its work was seen to be idle or to progress.
        self._silent_s = 0.0
        self._step_s = 0.0
        self._transfer_s = 0.0

    def observe(self, heartbeat: Heartbeat) -> None:
        last, self._last = self._last, heartbeat
        self._silent_s = 0.0
        if last is None or not heartbeat.stepping or heartbeat.num_steps != last.num_steps:
            self._step_s = 0.0
        if last is None or not heartbeat.transferring or heartbeat.num_transfers != last.num_transfers:
            self._transfer_s = 0.0

    @property
    def condition(self) -> Literal["ok", "silent", "stuck"]:
        if self._silent_s > min(_SILENT_S, self._timeouts.silence_s / 2) + TICK_S:
            return "silent"
        return "stuck" if self._step_s > min(_STUCK_S, self._timeouts.step_s / 2) + TICK_S else "ok"

    def tick(self) -> str | None:
        """Why the worker should be given up, if it should."""
        self._silent_s += TICK_S
        self._step_s += TICK_S
        self._transfer_s += TICK_S
        if self._silent_s > self._timeouts.silence_s + TICK_S:
            return f"it was silent for {self._timeouts.silence_s:g} s"
        if self._step_s - self._silent_s > self._timeouts.step_s:
            return f"a step took over {self._timeouts.step_s:g} s"
        if self._transfer_s - self._silent_s > 3 * self._timeouts.transfer_s:  # the links give up after twice that
            return "a transfer outlived its deadline and could not be aborted"
        return None
