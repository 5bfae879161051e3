"""What the config's `auto` sizes come to. It loads no torch, so that the planner can work out the same."""

import math
from typing import NamedTuple

from .config import Config
from .kv.layout import KvLayout

BLOCK_SIZE = 32
MAX_BATCH = {"cpu": 64, "cuda": 256}
CHUNK_TOKENS = {"cpu": 256, "cuda": 2048}
UNSEEN_GPU_BYTES = 1 << 30  # what no trial shows: the CUDA context, its libraries' buffers, and gaps in torch's cache
CONTEXT_GPU_BYTES = 512 << 20  # the part of that which is not torch's to allocate
PIECE_BYTES = {"cpu": 16 << 20, "cuda": 64 << 20}  # that a communicator moves at once, or one block if that is larger
NUM_STAGING_BUFFERS = 2  # of a piece each
PAIR_CHANNELS = 16  # the most that NCCL may use between two workers: each has its buffers, and takes a multiprocessor
_PAIR_GPU_BYTES = 128 << 20  # NCCL's buffers for that many channels
_CPU_MEMORY_SHARE = 0.125  # of the machine's memory, for the pools of all its workers


class LinkBytes(NamedTuple):
    """The GPU memory that a rank's links take once its pool is there."""

    staging: int  # from torch
    communicators: int  # beside torch


def max_batch(config: Config, device: str) -> int:
    return config.max_batch or MAX_BATCH[device]


def chunk_tokens(config: Config, device: str) -> int:
    return config.chunk_tokens or CHUNK_TOKENS[device]


def gpu_link_bytes(block_bytes: int, config: Config, shares_gpu: bool = False) -> LinkBytes:
    """With a communicator for every peer that there may be. Workers that share a GPU map each other's pools instead."""
    num_peers = _most_peer_ranks(config)
    if shares_gpu or not num_peers:
        return LinkBytes(0, 0)
    return LinkBytes(NUM_STAGING_BUFFERS * max(PIECE_BYTES["cuda"], block_bytes), num_peers * _PAIR_GPU_BYTES)


def _most_peer_ranks(config: Config) -> int:
    """That one rank exchanges blocks with: one in each worker like its own, and all that overlap it in any other."""
    num_peers = -1  # its own worker is none
    for name in config.pool_names:
        peer = config.of_pool(name)
        num_stages = 1 if peer.pipeline_parallel == config.pipeline_parallel else peer.pipeline_parallel
        num_in_stage = math.ceil(peer.tensor_parallel / config.tensor_parallel)
        num_peers += config.count_range(name).most * num_stages * num_in_stage
    return num_peers


def cpu_pool_bytes(layout: KvLayout, config: Config, machine_bytes: float) -> int:
    """`kv.memory: auto` on a CPU. `machine_bytes` is this rank's share of the machine's memory."""
    longest_sequence_bytes = layout.blocks_for(layout.shard.model.max_positions) * layout.block_bytes
    full_batch_bytes = max_batch(config, "cpu") * longest_sequence_bytes
    snapshot_bytes = layout.num_state_blocks * layout.block_bytes
    return min(int(machine_bytes * _CPU_MEMORY_SHARE), full_batch_bytes + snapshot_bytes)
