"""What each further worker on a host adds to a cluster's memory, as a share of the model's weights.

Memory is the proportional set size of all the cluster's processes, in which a shared page counts once. It is taken
after every worker has served a request.
"""

import argparse
import tempfile

import psutil

from kvbaton import Cluster
from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.engine.model.weights import fetch_weights
from kvbaton.planner.bench.load import Target
from kvbaton.planner.workloads.workload import Arrival, Workload

NUM_WORKERS = 4


def cluster_bytes(model: str, **settings: object) -> int:
    with (
        tempfile.TemporaryDirectory() as state_dir,
        Cluster.start(model=model, server={"port": 0}, state_dir=state_dir, **settings) as cluster,
    ):
        Target.find(cluster.url).run(Workload((Arrival(0, 64, 8),) * 2 * NUM_WORKERS))
        return sum(process.memory_full_info().pss for process in psutil.Process().children(recursive=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    model = parser.parse_args().model
    checkpoint, _ = open_checkpoint(model)
    weights_bytes = sum((fetch_weights(checkpoint) / name).stat().st_size for name in checkpoint.weight_files)

    one_bytes = cluster_bytes(model, workers=1)
    print(f"weights: {weights_bytes / 1e9:.2f} GB; a cluster of one worker: {one_bytes / 1e9:.2f} GB")
    for cores in ("shared", "divided"):
        all_bytes = cluster_bytes(model, ratio=f"1:{NUM_WORKERS - 1}", cores=cores)
        each_bytes = (all_bytes - one_bytes) / (NUM_WORKERS - 1)
        print(f"1:{NUM_WORKERS - 1}, cores: {cores}: {all_bytes / 1e9:.2f} GB", end="; ")
        print(f"each further worker adds {each_bytes / 1e9:.2f} GB, or {each_bytes / weights_bytes:.0%} of the weights")


if __name__ == "__main__":
    main()
