"""Writes FOLDER/CASE/quantized and FOLDER/CASE/widened for every case."""

import json
import re
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.families import saved_checkpoint

from . import by_auto_round, by_compressed_tensors, by_transformers
from .cases import CASES, SIZES

# Each takes matrices by name. It returns the tensors to store, the matrices dequantized, and `quantization_config`.
WRITERS = {
    "awq": by_auto_round.write_awq,
    "gptq": by_auto_round.write_gptq,
    "compressed": by_compressed_tensors.write,
    "fp8": by_transformers.write_fp8,
    "mxfp4": by_transformers.write_mxfp4,
}


def write_case(folder, case):
    widened = saved_checkpoint(folder / "widened", case.family, **SIZES | case.overrides)
    quantized = shutil.copytree(widened, folder / "quantized")
    weights = {name: tensor.clone() for name, tensor in load_file(widened / "model.safetensors").items()}
    if case.stacks_experts:
        _stack_experts(weights, case.overrides["num_experts"])
    chosen = [name for name, tensor in weights.items() if _is_matrix(name, tensor) and not re.search(case.kept, name)]
    matrices = {name: weights.pop(name) for name in chosen}
    stored, dequantized, settings = WRITERS[case.writer](matrices, **case.options)
    _save(weights | stored, quantized)
    _save(weights | dequantized, widened)
    config = quantized / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))


def _is_matrix(name, tensor):
    return tensor.ndim > 1 and not name.endswith(("bias", "conv1d.weight"))


def _stack_experts(weights, num_experts):
    def take(module, projection):
        return torch.stack([weights.pop(f"{module}.{expert}.{projection}.weight") for expert in range(num_experts)])

    for module in {name.partition(".experts.")[0] + ".experts" for name in weights if ".experts." in name}:
        weights[f"{module}.gate_up_proj"] = torch.cat([take(module, "gate_proj"), take(module, "up_proj")], dim=1)
        weights[f"{module}.down_proj"] = take(module, "down_proj")


def _save(weights, folder):
    weights = {name: tensor.contiguous() for name, tensor in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for name, case in CASES.items():
        torch.manual_seed(0)
        write_case(Path(sys.argv[1]) / name, case)
