"""What the config's `auto` sizes come to. It loads no torch, so that the planner can work out the same."""

from .kv.layout import KvLayout

BLOCK_SIZE = 32
MAX_BATCH = {"cpu": 64, "cuda": 256}
CHUNK_TOKENS = {"cpu": 256, "cuda": 2048}
UNSEEN_GPU_BYTES = 1 << 30  # what a profiling step cannot show: the CUDA context, the graphs and the links' buffers
_CPU_MEMORY_SHARE = 0.125  # of the machine's memory, for the pools of all its workers


def cpu_pool_bytes(layout: KvLayout, machine_bytes: float, max_batch: int) -> int:
    """`machine_bytes` is this rank's share of the machine's memory."""
    most = max_batch * layout.blocks_for(layout.spec.max_positions) * layout.block_bytes
    return min(int(machine_bytes * _CPU_MEMORY_SHARE), most)
