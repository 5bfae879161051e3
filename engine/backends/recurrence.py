"""A DeltaNet's recurrence in plain torch, a token at a time, as `DeltaNetSpec` writes it."""

import torch
from torch import Tensor
from torch.nn import functional

from ..model.spec import DeltaNetSpec
from .base import Recurrence

UNIT_EPS = 1e-6  # under the root, as q and k are brought to unit length


def recur(recurrence: Recurrence, projections: Tensor, factors: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
    """One row's results, and its states after them. States are [value heads, numbers], as `states_view` has them."""
    spec = recurrence.spec
    *qkv, z = torch.split(projections.float(), list(spec.projection_sizes[:4]), dim=1)
    b, a = factors.float().chunk(2, dim=1)
    memory, earlier = torch.tensor_split(states, [spec.key_dim * spec.value_dim], dim=1)
    memory = memory.reshape(-1, spec.key_dim, spec.value_dim)

    new_inputs = _by_value_head(torch.cat(qkv, dim=1), spec)
    inputs = torch.cat([earlier.reshape(len(states), -1, new_inputs.shape[2]), new_inputs], dim=1)
    taps = _by_value_head(recurrence.conv, spec)
    convolved = functional.silu(torch.einsum("htcw,hwc->thc", inputs.unfold(1, spec.conv_width, 1), taps))
    q, k, v = torch.split(convolved, [spec.key_dim, spec.key_dim, spec.value_dim], dim=2)
    q, k = _unit(q) * spec.key_dim**-0.5, _unit(k)
    decays = torch.exp(-recurrence.log_rates.exp() * functional.softplus(a + recurrence.decay_biases))
    strengths = b.sigmoid()

    results = torch.empty_like(v)
    for token in range(len(projections)):
        memory = memory * decays[token, :, None, None]
        surprise = v[token] - torch.einsum("hk,hkv->hv", k[token], memory)
        memory = memory + torch.einsum("hk,hv->hkv", k[token], surprise * strengths[token, :, None])
        results[token] = torch.einsum("hk,hkv->hv", q[token], memory)

    normalized = functional.rms_norm(results, [spec.value_dim], recurrence.norm.weight, recurrence.norm.eps)
    gated = normalized.flatten(1) * functional.silu(z)
    return gated.to(projections.dtype), torch.cat([memory.flatten(1), inputs[:, len(projections) :].flatten(1)], dim=1)


def _by_value_head(channels: Tensor, spec: DeltaNetSpec) -> Tensor:
    """[n, all of q, k and v] as [value head, n, its own q, k and v]."""
    q, k, v = torch.split(channels, list(spec.projection_sizes[:3]), dim=1)
    group_size = spec.num_value_heads // spec.num_key_heads
    q, k = (part.reshape(len(channels), -1, spec.key_dim).repeat_interleave(group_size, dim=1) for part in (q, k))
    return torch.cat([q, k, v.reshape(len(channels), -1, spec.value_dim)], dim=2).transpose(0, 1)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + UNIT_EPS)
