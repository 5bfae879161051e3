"""An adapter's file of weights: the names in it, the table entries that they stand for, and the digest of its content.

The head and every rank read the file through here. The digest is taken from the very copies that are returned, so
factors can never pass under the digest of what the file held before.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...errors import StartError
from ..factors import Factors
from ..families.unsupported import UnsupportedError
from ..tensors import Module, TensorSpec, TensorTable

WEIGHTS = "adapter_model.safetensors"

_PREFIX = "base_model.model."
_FACTOR = re.compile(rf"{re.escape(_PREFIX)}(?P<module>.+)\.lora_[AB]\.weight")
_SUPPORTED = "lora_A and lora_B on the projections of attention and of MLPs that are not routed experts"
_KINDS = {  # by a part of the tensor's name
    "lora_magnitude_vector": "DoRA",
    "embed_tokens": "the embedding",
    "lm_head": "the head",
    ".experts": "experts",
    "kv_b_proj": "the expansion of a latent",
    ".bias": "a bias",
}


class Projections:
    """The entries of a model's table that an adapter may change, by the names that PEFT gives their modules."""

    def __init__(self, table: TensorTable) -> None:
        self._table = table
        self._by_name: defaultdict[str, dict[Module, TensorSpec]] = defaultdict(dict)
        for layer, tensors in enumerate(table.layers):
            for key, tensor in tensors.items():
                self._by_name[tensor.name][Module(layer, key.removesuffix(".weight"))] = tensor

    def behind(self, module: str) -> dict[Module, TensorSpec]:
        """There are several for a fused module, and none for one that is unknown or cannot be adapted."""
        entries = self._by_name.get(self._table.own_name(f"{module}.weight"), {})
        return entries if all(tensor.adaptable for tensor in entries.values()) else {}

    def plays_no_part(self, name: str) -> bool:
        """As a vision tower, whose modules have the text model's names and so are often targeted with them."""
        return any(re.match(pattern, name) for pattern in self._table.ignored)


def read_factors(path: Path, projections: Projections) -> dict[str, Factors]:
    """Whole and unscaled, by the module's name in the file. Raises UnsupportedError or StartError."""
    try:
        with safe_open(path, framework="pt") as file:
            names = file.keys()
            modules = {_module_of(name, projections) for name in names if not _is_idle(name, projections)}
            factors = {}
            for module in sorted(modules):
                a, b = (f"{_PREFIX}{module}.lora_{factor}.weight" for factor in "AB")
                factors[module] = Factors(_copy_of(a, file.get_tensor(a)), _copy_of(b, file.get_tensor(b)))
            return factors
    except (SafetensorError, OSError) as error:
        raise StartError(f"{path} cannot be read: {error}") from error


def digest_of(factors: Mapping[str, Factors], scales: Mapping[str, float]) -> str:
    """Disk caches and stored jobs hold this, so its encoding never changes."""
    digest = hashlib.sha256()
    for module, (a, b) in sorted(factors.items()):
        digest.update(json.dumps([module, scales.get(module), a.shape, b.shape]).encode())
        digest.update(a.numpy().data)
        digest.update(b.numpy().data)
    return digest.hexdigest()


def _is_idle(name: str, projections: Projections) -> bool:
    return projections.plays_no_part(name.removeprefix(_PREFIX))


def _module_of(name: str, projections: Projections) -> str:
    match = _FACTOR.fullmatch(name)
    if match and projections.behind(match["module"]):
        return match["module"]
    kind = next((kind for part, kind in _KINDS.items() if part in name), "no factor of a projection of this model")
    raise UnsupportedError(f"the tensor {name} ({kind})", _SUPPORTED)


def _copy_of(name: str, stored: Tensor) -> Tensor:
    if not stored.is_floating_point() or stored.itemsize < 2:
        raise UnsupportedError(f"{name} in {stored.dtype}", "bfloat16, float16 and float32 factors")
    return stored.to(torch.float32, copy=True)
