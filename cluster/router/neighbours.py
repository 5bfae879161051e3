"""What it means to the router that the workers on a node share its cores.

Such a worker times its steps in core time, as if it had all of the cores. It can count only on its own part of them,
so that is what routes are priced for. Whatever it borrows beyond that is a gain.
"""

from collections import Counter
from collections.abc import Collection, Iterator

from ...engine.scheduling.cost import StepCost
from .worker_state import WorkerState


def are_neighbours(one: WorkerState, other: WorkerState) -> bool:
    return one.info.shares_cores and other.info.shares_cores and one.endpoint.node == other.endpoint.node


def costs_when_crowded(workers: Collection[WorkerState]) -> Iterator[StepCost]:
    """Each worker's step cost while all of its neighbours are busy."""
    num_on_node = Counter(worker.endpoint.node for worker in workers)
    for worker in workers:
        yield worker.cost.scaled(crowding(worker.info.num_shared_cores, num_on_node[worker.endpoint.node]))


def crowding(num_shared_cores: int, num_workers: int) -> float:
    """The cores are divided as in native/cores.h: a worker gets whole ones, unless the workers outnumber them."""
    if not num_shared_cores:
        return 1.0
    if num_workers > num_shared_cores:
        return num_workers
    return num_shared_cores / (num_shared_cores // num_workers)
