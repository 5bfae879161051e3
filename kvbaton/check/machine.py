"""What a report of a bug needs to say about the machine, and every check that it can run."""

import platform
from collections.abc import Iterator
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

import torch

from ..engine import host
from ..engine.errors import StartError
from ..engine.runtime.load import vector_paths
from .handoff import handoff_checks
from .kernels import kernel_checks
from .models import Device, write_llama
from .rates import measure_rates
from .result import Check

_PACKAGES = ("kvbaton", "torch", "transformers", "ray", "triton", "flash-attn", "flash-attn-4")


def find_device(wanted: Device | None) -> Device:
    if wanted == "cuda" and not torch.cuda.is_available():
        raise StartError(f"--device is cuda, but torch {torch.__version__} sees no GPU")
    return wanted or ("cuda" if torch.cuda.is_available() else "cpu")


def describe(device: Device) -> dict[str, str]:
    installed = {each.name.lower().replace("_", "-"): each.version for each in distributions()}
    facts = {"system": platform.platform(), "python": platform.python_version()}
    facts |= {name: installed[name] for name in _PACKAGES if name in installed}
    facts["cpu"] = f"{host.num_cores()} cores, with {', '.join(vector_paths()) or 'no native kernels'}"
    if device == "cuda":
        facts["cuda"] = str(torch.version.cuda)
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            facts[f"gpu {index}"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    return facts


def all_checks(folder: Path, device: Device) -> Iterator[Check]:
    """Their models are written into `folder`."""
    checkpoint = write_llama(folder / "small", hidden_size=512, num_layers=2)
    yield from kernel_checks(checkpoint, device)
    yield from handoff_checks(checkpoint, device)
    yield Check("rates", partial(measure_rates, folder / "large", device))
