"""Finds the centers and gains of quantized keys, from one unquantized run over a fixed text at load.

On the native CPU kernels every worker gets the same bits: the run is exact, and what follows it is float64 arithmetic
that IEEE 754 defines, summed in order. On other backends workers may differ within rounding, as their KV does anyway.
The statistics are therefore continuous in the activations, and the fingerprint names what they are made from.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer

from ..backends.base import Norm
from ..backends.batch import Batch
from ..backends.codec import Codec
from ..kv.layout import KvLayout
from ..step import BlockId, Row, SequenceId
from .decoder import Decoder, Projections
from .spec import Checkpoint

_MAX_TOKENS = 320
_FLOOR = 0.02  # of a head's median power: a channel that is quiet in this text may not be in another
_TEXT = """\
The ferry left at 6:45, half an hour late, with 212 passengers and a lorry full of oranges. "Will we still make the \
train?" Mara asked. Her brother, who had never missed anything in his life, only shrugged.

## Why bread rises

Yeast turns sugar into carbon dioxide, and gluten traps the gas. Warm dough (about 27 °C) doubles in an hour; cold \
dough takes all night, but it tastes better.

def median(values: list[float]) -> float:
    ordered = sorted(values)
    return ordered[len(ordered) // 2]

Question: If 3x + 7 = 22, what is x?
Answer: Subtract 7 from both sides and divide by 3, so x = 5.

{"city": "Lisbon", "days": [3, 14], "open": true}

Le marché ouvre demain matin. Wir kommen später. 今天天气很好。

The court held that the tenant was not liable for repairs, since the landlord had known of the leak before the lease \
was signed. Prices fell sharply in the following year, and the government was forced to borrow abroad.
"""

Floats = NDArray[np.float64]


def calibration_tokens(checkpoint: Checkpoint) -> tuple[int, ...]:
    token_ids = Tokenizer.from_str(checkpoint.tokenizer_json).encode(_TEXT).ids
    known = tuple(token_id for token_id in token_ids if token_id < checkpoint.spec.vocab_size)
    return known[: min(_MAX_TOKENS, checkpoint.spec.max_positions)]


def calibrate(decoder: Decoder[Any, Any, Any], layout: KvLayout, token_ids: tuple[int, ...], device: str) -> Codec:
    """A group's ranks must all call at once. The backend is left with a scratch pool."""
    unquantized = replace(layout, kv_dtype="auto")
    blocks = tuple(map(BlockId, range(unquantized.blocks_for(len(token_ids)))))
    pool = torch.zeros(len(blocks), unquantized.block_bytes, dtype=torch.uint8, device=device)
    decoder.backend.attach(pool, None)
    row = Row(SequenceId(-1), 0, token_ids, blocks)
    batch = Batch.of([row], layout.block_size, layout.num_groups, unquantized.num_state_blocks)
    statistics = []
    for projections in decoder.observe(batch):
        queries, keys = _queries_and_keys(projections, len(token_ids))
        statistics.append(_statistics(queries, keys))
    return Codec(layout, torch.tensor(np.stack(statistics), dtype=torch.float32, device=device))


def _queries_and_keys(projections: Projections, num_tokens: int) -> tuple[Floats, Floats]:
    """Each is [tokens, heads, head_dim], as rotary would be given it."""
    spec = projections.spec
    heads = projections.qkv[:num_tokens].double().numpy().reshape(num_tokens, -1, spec.head_dim)
    queries, keys, _ = np.split(heads, [spec.num_heads, spec.num_heads + spec.num_kv_heads], axis=1)
    if projections.qk_norms is None:
        return queries, keys
    return _normalized(queries, projections.qk_norms.query), _normalized(keys, projections.qk_norms.key)


def _normalized(heads: Floats, norm: Norm) -> Floats:
    rms = np.sqrt(_mean(heads * heads, axis=2)[..., None] + norm.eps)
    normalized: Floats = heads / rms * norm.weight.cpu().double().numpy()
    return normalized


def _statistics(queries: Floats, keys: Floats) -> Floats:
    """One layer's part of `Codec.statistics`.

    A score's error grows with the length of the scaled key times that of the inversely scaled query. These gains make
    that product least, by giving both the same power in each channel.
    """
    _, num_kv_heads, head_dim = keys.shape
    center = _mean(keys[1:], axis=0)
    key_power = _mean((keys[1:] - center) ** 2, axis=0)
    power_by_query_head = _mean(queries[1:] ** 2, axis=0)
    query_power = _mean(power_by_query_head.reshape(num_kv_heads, -1, head_dim), axis=1)
    gains = np.sqrt(np.sqrt(_paired(query_power) / _paired(key_power)))
    return np.stack([keys[0], center, gains], axis=1)


def _paired(power: Floats) -> Floats:
    """Each channel's power plus its partner's: rotary mixes the two, so they must share a gain."""
    both: Floats = power + np.roll(power, power.shape[1] // 2, axis=1)
    return both + (_FLOOR * np.median(both, axis=1, keepdims=True) + 1e-12)


def _mean(x: Floats, axis: int) -> Floats:
    """A mean that is summed in order, whatever vector instructions numpy finds."""
    mean: Floats = x.cumsum(axis).take(-1, axis) / x.shape[axis]
    return mean
