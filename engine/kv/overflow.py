"""How a context that is longer than the pool is divided between the pool and a tier.

    a table   |------ in the pool ------|------------------ in the overflow ------------------|
                                        first_index

The overflow has what one context of `max_model_len` needs, and the rest of its tier stays a cache. Its blocks are held,
cached, evicted and fetched as the pool's are. A long context leaves half of the pool to others, if the tier allows.
"""

from collections.abc import Mapping
from typing import Literal

from ..errors import StartError
from ..step import OverflowPlan, RunnerInfo
from .keys import num_blocks_for

TierBlocks = Mapping[Literal["host", "disk"], int]  # how many each tier has room for, fastest first


def plan_overflow(info: RunnerInfo, max_model_len: int | None, tiers: TierBlocks) -> OverflowPlan | None:
    """In the fastest tier that has room, or None if the pool is enough. Raises StartError if no tier has."""
    if max_model_len is None or info.max_length is None or max_model_len <= info.max_length:
        return None
    problem = f"max_model_len is {max_model_len}, but kv.memory holds only {info.max_length} tokens"
    if not can_overflow(info):
        raise StartError(f"{problem}, and a window's blocks cannot lie in a tier")

    num_needed = num_blocks_for(max_model_len, info.block_size)
    for tier, num_in_tier in tiers.items():
        first_index = max(info.num_full_blocks // 2, num_needed - num_in_tier)
        if first_index <= info.num_full_blocks:
            return OverflowPlan(tier, first_index, num_needed - first_index)

    if not any(tiers.values()):
        raise StartError(f"{problem}: raise it, or set kv.host_memory or kv.disk_size to hold the rest")
    most = longest_context(info, max(tiers.values()))
    raise StartError(f"{problem}, and {most} with the larger of kv.host_memory and kv.disk_size: raise one of them")


def can_overflow(info: RunnerInfo) -> bool:
    return info.window is None and info.num_full_blocks >= 2


def longest_context(info: RunnerInfo, num_in_tier: int) -> int:
    """In tokens, with that many blocks of a tier."""
    return (info.num_full_blocks + num_in_tier) * info.block_size
