"""How long a context each place can hold, and how long a token then takes to read it."""

from dataclasses import dataclass
from typing import NamedTuple

from ...engine.config import Config
from ...engine.kv.keys import num_blocks_for
from ...engine.kv.layout import KvLayout
from ...engine.kv.overflow import can_overflow, longest_context, plan_overflow
from ...engine.kv.sparse import sketch_bytes
from ...engine.step import RunnerInfo

EXAMPLE_SPARSE_TOKENS = 1024


class ReadRates(NamedTuple):
    """In bytes a second, from each place."""

    pool: float
    host: float
    disk: float


@dataclass(frozen=True)
class Context:
    """The longest that lies in the pool, or in the pool and one tier."""

    place: str
    tokens: int
    tier_bytes: int  # that its overflow takes
    read_ms: float
    sparse_read_ms: float | None  # if `kv.sparse_tokens` can be used


def longest_contexts(layout: KvLayout, config: Config, info: RunnerInfo, rates: ReadRates) -> list[Context]:
    """A tier that the config gives no size is taken to be as large as the model's limit needs."""
    limit = config.max_model_len or layout.shard.model.max_positions
    in_pool = min(limit, info.max_length or limit)
    contexts = [_context("pool", layout, config, rates, in_pool, num_in_tier=0)]
    if in_pool == limit or not can_overflow(info):
        return contexts
    for tier, num_bytes in (("host", config.kv.host_memory), ("disk", config.kv.disk_size)):
        room = num_bytes // layout.block_bytes or num_blocks_for(limit, layout.block_size)
        num_tokens = min(limit, longest_context(info, room))
        if plan := plan_overflow(info, num_tokens, {"host": room}):
            contexts.append(_context(tier, layout, config, rates, num_tokens, plan.num_blocks))
    return contexts


def _context(
    place: str, layout: KvLayout, config: Config, rates: ReadRates, num_tokens: int, num_in_tier: int
) -> Context:
    tier_share = num_in_tier / num_blocks_for(num_tokens, layout.block_size)
    byte_s = tier_share / getattr(rates, place) + (1 - tier_share) / rates.pool
    sparse_tokens = min(num_tokens, config.kv.sparse_tokens or EXAMPLE_SPARSE_TOKENS)
    exact_s = sparse_s = 0.0
    for layer in layout.shard.attentions:
        token_bytes = layout.layer_bytes(layer)
        if layer.window is not None:
            window_s = min(layer.window, num_tokens) * token_bytes / rates.pool
            exact_s += window_s
            sparse_s += window_s
            continue
        sketches = layer.num_kv_heads * (num_tokens // layout.block_size)
        exact_s += num_tokens * token_bytes * byte_s
        sparse_s += sparse_tokens * token_bytes * byte_s
        sparse_s += sketches * sketch_bytes(layer.head_dim, layout.block_size) / rates.pool
    can_be_sparse = not layout.quantized and layout.shard.model.window is None and sparse_tokens < num_tokens
    sparse_ms = round(sparse_s * 1000, 3) if can_be_sparse else None
    return Context(place, num_tokens, num_in_tier * layout.block_bytes, round(exact_s * 1000, 3), sparse_ms)
