"""Where one attempt at a request runs: a leg on a worker for each part of the work, in order."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from .worker_state import Role, WorkerState


class Leg(NamedTuple):
    worker: WorkerState
    role: Role  # the part of the work, PREFILL or DECODE, whatever the worker's own role


@dataclass(frozen=True)
class Route:
    legs: tuple[Leg, ...]
    num_cached_tokens: int  # that the prefill worker has or can fetch, by the prefix index
    prefix_source: WorkerState | None  # another worker, from which the prefill worker is to fetch them
    helpers: tuple[WorkerState, ...] = ()  # the stages before the prefill worker, if the prompt is pipelined

    @classmethod
    def through(
        cls,
        prefill_worker: WorkerState,
        decode_worker: WorkerState,
        num_cached_tokens: int = 0,
        prefix_source: WorkerState | None = None,
    ) -> Self:
        legs = (Leg(prefill_worker, Role.PREFILL), Leg(decode_worker, Role.DECODE))
        return cls(legs, num_cached_tokens, prefix_source)

    @property
    def prefill_worker(self) -> WorkerState:
        return self.legs[0].worker

    @property
    def decode_worker(self) -> WorkerState:
        return self.legs[-1].worker

    @property
    def hands_off(self) -> bool:
        return self.prefill_worker is not self.decode_worker
