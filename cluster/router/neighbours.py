"""What it means to the router that the workers on a node share its cores.

Such a worker times its steps in core time, as if it had all of the cores. It can count only on its own part of them,
so that is what routes are priced for and steps are sized for. Whatever it borrows beyond that is a gain.
"""

from collections import Counter
from collections.abc import Collection

from .worker_state import WorkerState


def crowdings(workers: Collection[WorkerState], num_ranks: int) -> dict[WorkerState, float]:
    """For each worker, how many times longer than its core time a step takes while all of its neighbours are busy."""
    num_on_node = Counter(worker.endpoint.node for worker in workers)
    return {
        worker: crowding(worker.info.num_shared_cores, num_on_node[worker.endpoint.node] * num_ranks)
        for worker in workers
    }


def crowding(num_shared_cores: int, num_ranks: int) -> float:
    """The cores are divided as in native/cores.h: a rank gets whole ones, unless the ranks outnumber them."""
    if not num_shared_cores:
        return 1.0
    if num_ranks > num_shared_cores:
        return num_ranks
    return num_shared_cores / (num_shared_cores // num_ranks)
