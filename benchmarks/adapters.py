"""The `batch` workload with its requests dealt among random adapters, against the same on a cluster that has none.

Each adapter changes every projection. Each figure is the median of alternating rounds.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import save_file

from kvbaton import Cluster
from kvbaton.engine.config import Slo
from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.engine.model.tensors import TensorTable
from kvbaton.planner.bench.load import Target
from kvbaton.planner.bench.timings import summarize
from kvbaton.planner.report import align, figure
from kvbaton.planner.workloads.workload import SYNTHETIC

BASE = "no adapters"


@dataclass(frozen=True)
class DealingTarget(Target):
    """Gives each request the next of `names` as its model."""

    names: Iterator[str] = field(kw_only=True)

    def _http_request(self, fields: dict[str, object]) -> bytes:
        return Target._http_request(self, fields | {"model": next(self.names)})


def write_adapter(folder: Path, table: TensorTable, rank: int, seed: int) -> Path:
    generator = torch.Generator().manual_seed(seed)
    factors = {}
    for tensors in table.layers:
        for tensor in tensors.values():
            if tensor.adaptable:
                module = "base_model.model." + tensor.name.removesuffix(".weight")
                num_outputs, num_inputs = tensor.stored_shape
                factors[f"{module}.lora_A.weight"] = 0.02 * torch.randn(rank, num_inputs, generator=generator)
                factors[f"{module}.lora_B.weight"] = 0.02 * torch.randn(num_outputs, rank, generator=generator)
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--adapters", type=int, default=4)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    workload = SYNTHETIC["batch"]
    table = open_checkpoint(options.model)[0].spec.tensors

    runs = defaultdict(list)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        adapters = {}
        for seed in range(options.adapters):
            adapters[f"adapter-{seed}"] = write_adapter(folder / str(seed), table, options.rank, seed)

        def start(**settings: object) -> Target:
            cluster = Cluster.start(model=options.model, state_dir=folder / "state", **settings)
            return Target.find(stack.enter_context(cluster).url)

        base, adapted = start(), start(adapters=adapters)
        dealing = DealingTarget(**vars(adapted), names=cycle(adapters))
        targets = {BASE: base, f"{options.adapters} adapters of rank {options.rank}": dealing}
        for _ in range(options.rounds):
            for name, target in targets.items():
                runs[name].append(summarize(workload, target.run(workload), Slo()))

    speeds = {name: [summary.output_tokens_per_s for summary in summaries] for name, summaries in runs.items()}
    rows = [["requests with", "tokens/s", "range", "ratio", "failed"]]
    for name, summaries in runs.items():
        rows.append(
            [
                name,
                figure(median(speeds[name])),
                f"{figure(min(speeds[name]))}-{figure(max(speeds[name]))}",
                f"{median(speeds[name]) / median(speeds[BASE]):.2f}x",
                str(sum(summary.failed for summary in summaries)),
            ]
        )
    print(align(rows))


if __name__ == "__main__":
    main()
