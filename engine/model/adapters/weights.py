"""Reads one rank's share of an adapter, provided that its file still holds what the head opened."""

import torch

from ...errors import StartError
from ..factors import AdapterWeights, Factors
from ..families.unsupported import UnsupportedError
from ..files import ModelFiles
from ..tensors import TensorSpec, TensorTable
from .adapter import Adapter
from .stored import WEIGHTS, Projections, digest_of, read_factors


def read_adapter(adapter: Adapter, table: TensorTable, rank: int = 0, num_ranks: int = 1) -> AdapterWeights:
    """Downloads the file to this node if need be. Raises StartError."""
    path = ModelFiles(adapter.source, adapter.revision, adapter.folder).require(WEIGHTS)
    changed = StartError(f"{path} has changed since the cluster opened it")
    projections = Projections(table)
    try:
        factors = read_factors(path, projections)
    except UnsupportedError:
        raise changed from None
    if digest_of(factors, adapter.scales) != adapter.digest:
        raise changed

    weights = {}
    for name, whole in factors.items():
        for module, tensor in projections.behind(name).items():
            weights[module] = _share_of(whole, adapter.scales[name], tensor, rank, num_ranks)
    return weights


def _share_of(whole: Factors, scale: float, tensor: TensorSpec, rank: int, num_ranks: int) -> Factors:
    """The projections in a fused module all have its `a`, and each has its own rows of `b`."""
    a, b = whole
    if tensor.rows is not None:
        first, length, period = tensor.rows
        b = torch.unflatten(b, 0, (-1, period))[:, first : first + length].flatten(0, 1)
    outputs, inputs = tensor.slices(rank, num_ranks)
    return Factors(a[:, inputs].contiguous(), b[outputs] * scale)
