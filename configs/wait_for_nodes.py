"""Run on the head: returns once every node has joined Ray.

    python wait_for_nodes.py CONFIG [NUM_NODES]     with no number, those of the file that `ray up` was given

`kvbaton serve` starts as soon as its workers fit. Straight after `ray start` only the head is there, so it would put
them all on the head, or find no GPU and settle for the CPU. Under `ray up` the other nodes are started by the head's
autoscaler, a process of its own, so they do not wait for `ray up` to finish.
"""

import logging
import sys
import time
from pathlib import Path

import ray
import yaml

from kvbaton import KvbatonError
from kvbaton.config_file import read_config

_REPEAT_S = 15


def num_nodes_of_ray_up() -> int:
    cluster = yaml.safe_load(Path("~/ray_bootstrap_config.yaml").expanduser().read_text())
    return 1 + sum(kind.get("min_workers", 0) for kind in cluster["available_node_types"].values())


def wait_for_nodes(num_wanted: int, start_s: float, logs: str) -> None:
    """`logs` says where to look if they do not come."""
    ray.init("auto", logging_level=logging.ERROR, log_to_driver=False)
    deadline_s = time.monotonic() + start_s
    printed_state = None
    printed_s = 0.0
    while True:
        joined = sorted(node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"])
        if len(joined) >= num_wanted:
            break
        state = f"{len(joined)} of {num_wanted} nodes have joined ({', '.join(joined)})"
        left_s = deadline_s - time.monotonic()
        if left_s <= 0:
            raise KvbatonError(f"only {state} after timeouts.start_s ({start_s:g} s); {logs}")
        if state != printed_state or time.monotonic() > printed_s + _REPEAT_S:
            hint = f"; {logs}" if printed_state is None else ""
            print(f"waiting up to {left_s:.0f} s: {state}{hint}", flush=True)
            printed_state = state
            printed_s = time.monotonic()
        time.sleep(0.25)
    print(f"{len(joined)} of {num_wanted} nodes have joined", flush=True)


def main(config_path: str, num_nodes: str | None = None) -> None:
    start_s = read_config(config_path).timeouts.start_s
    if num_nodes is None:
        logs = "/tmp/ray/session_latest/logs/monitor.* on the head shows how the others are doing"
        wait_for_nodes(num_nodes_of_ray_up(), start_s, logs)
    else:
        wait_for_nodes(int(num_nodes), start_s, "the others' own output shows how they are doing")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KvbatonError as error:
        sys.exit(f"kvbaton: {error}")
