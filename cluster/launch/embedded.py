"""Starts or joins Ray. This is the only place that does.

Left to itself, a Ray head asks the cloud metadata addresses who it is and listens on the LAN, even with usage
statistics off. The embedded one does neither. What stops it is read when Ray is imported, so `quiet_environment` must
be the environment that the process starts with.
"""

import logging
import os
import secrets
import site
import sys
from pathlib import Path

from ...engine.errors import StartError

_OBJECT_STORE_BYTES = 100 << 20  # only start-up data goes through it
_PRESTARTED_PROCESSES = 4  # Ray starts one for each CPU that it is told of: a front end, the head and two workers


def quiet_environment(folder: Path) -> dict[str, str]:
    """The variables for a process that will start an embedded Ray in the private, empty `folder`."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")  # without it in HOME, Ray asks which cloud it is on
    return {
        "HOME": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),  # `pip install --user` is found through HOME
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_worker_niceness": "0",  # at Ray's own 15, any busy program on the machine would starve the workers
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "KVBATON_RAY_FOLDER": str(folder),
    }


def start_ray(address: str | None) -> None:
    """Join the Ray at `address`, or with None start an embedded one."""
    import ray

    if address is not None:
        try:
            ray.init(address, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise StartError(f"could not join the Ray at {address}: {error}") from None
        return
    folder = os.environ["KVBATON_RAY_FOLDER"]  # so this cannot run without the quiet environment
    ray.init(
        "local",
        num_cpus=_PRESTARTED_PROCESSES,
        num_gpus=0 if sys.platform == "darwin" else None,  # None has Ray count them
        include_dashboard=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        logging_level=logging.ERROR,
        _temp_dir=folder,
        _plasma_directory=folder,
    )
