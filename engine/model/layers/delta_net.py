"""Loads and runs a `DeltaNetSpec`. Under tensor parallelism each rank has its own heads."""

from dataclasses import dataclass
from typing import Generic

import torch

from ...backends.base import Backend, Matrix, Norm, Recurrence, Step, Value
from ..families.modules import DELTA_NET_PROJECTIONS
from ..spec import DeltaNetSpec
from .loader import Loader


@dataclass(frozen=True)
class DeltaNet(Generic[Matrix]):
    state_layer: int  # which of `Shard.delta_nets` it is
    projections: Matrix  # q, k, v and z
    factors: Matrix  # b and a
    recurrence: Recurrence
    out: Matrix

    def mix(self, ops: Backend[Matrix, Value, Step], step: Step, x: Value) -> Value:
        projections, factors = ops.linear(x, self.projections), ops.linear(x, self.factors)
        return ops.recur(step, self.state_layer, self.recurrence, projections, factors)


def load_delta_net(spec: DeltaNetSpec, state_layer: int, loader: Loader[Matrix, Value, Step]) -> DeltaNet[Matrix]:
    by_channel = torch.cat([loader.read(f"{key}.conv", torch.float32) for key in DELTA_NET_PROJECTIONS[:3]])
    recurrence = Recurrence(
        spec=spec,
        conv=loader.backend.vector(by_channel[:, 0].T.contiguous()),
        log_rates=loader.vector("delta_net.log_rates"),
        decay_biases=loader.vector("delta_net.decay_biases"),
        norm=Norm(loader.vector("delta_net.norm"), loader.shard.model.norm_eps),  # with no `norm_offset`
    )
    return DeltaNet(
        state_layer=state_layer,
        projections=loader.matrix(*DELTA_NET_PROJECTIONS[:4]),
        factors=loader.precise_matrix(*DELTA_NET_PROJECTIONS[4:]),
        recurrence=recurrence,
        out=loader.summed_matrix("delta_net.out"),
    )
