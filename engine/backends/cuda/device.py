"""Every call that the engine makes into torch's CUDA side. All work is queued on the current stream, in order."""

import gc
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
import torch
from numpy.typing import NDArray
from torch import Tensor, cuda

from ...defaults import CONTEXT_GPU_BYTES, UNSEEN_GPU_BYTES, LinkBytes

DEVICE = "cuda"


class CapturedGraph(NamedTuple):
    replay: Callable[[], None]
    result: Tensor  # every replay leaves its result here


class _Bytes:
    """Memory that is not torch's, in the form that torch can view. The view holds it, and so its owner."""

    def __init__(self, address: int, num_bytes: int, owner: object) -> None:
        self.__cuda_array_interface__ = {
            "version": 2,
            "data": (address, False),
            "shape": (num_bytes,),
            "typestr": "|u1",
        }
        self._owner = owner


def cache_folder() -> Path:
    """For what one start has worked out about the card, and the next can use."""
    return platformdirs.user_cache_path("kvbaton")


def describe() -> str:
    """All that decides how fast a Triton kernel is."""
    import triton

    return f"{cuda.get_device_name()}, {num_multiprocessors()} multiprocessors, Triton {triton.__version__}"


def index() -> int:
    return cuda.current_device()


def binder() -> Callable[[], None]:
    """A function that makes this thread's GPU that of the thread which calls it."""
    return partial(cuda.set_device, index())


def total_bytes() -> int:
    return cuda.mem_get_info()[1]


def is_ampere_or_newer() -> bool:
    return cuda.get_device_capability()[0] >= 8


def multiplies_fp8() -> bool:
    return cuda.get_device_capability() >= (8, 9)


def num_multiprocessors() -> int:
    return int(cuda.get_device_properties(cuda.current_device()).multi_processor_count)


def upload(array: NDArray[Any], into: Tensor | None = None) -> Tensor:
    """Queue a copy to the device, without waiting for the steps ahead of it.

    The pinned buffer comes from torch's cache, which hands it out again only after the copy has run. One buffer of
    our own would be overwritten by the next step's inputs while this copy still waited for its turn.
    """
    pinned = torch.from_numpy(array).pin_memory()
    if into is None:
        into = torch.empty_like(pinned, device=DEVICE)
    return into.copy_(pinned, non_blocking=True)


def pinned_like(tensor: Tensor) -> Tensor:
    """Host memory from the cache that `upload` uses."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=DEVICE == "cuda")


def bytes_at(address: int, num_bytes: int, owner: object) -> Tensor:
    """A view, as uint8, that keeps `owner` alive."""
    return torch.as_tensor(_Bytes(address, num_bytes, owner), device=DEVICE)


def time_ms(launch: Callable[[], object]) -> float:
    """The median of some runs, each of which finds the GPU's cache cold, as a layer's kernel does."""
    import triton.testing

    return float(triton.testing.do_bench(launch, warmup=1, rep=5, return_mode="median"))


def mark() -> Callable[[], None]:
    """A function that waits for the work queued so far, and for nothing queued later."""
    wait: Callable[[], None] = cuda.current_stream().record_event().synchronize
    return wait


def capture(functions: Iterable[Callable[[], Tensor]]) -> list[CapturedGraph]:
    """Record each function as a graph.

    The graphs share their memory, so the largest should come first, and any replay may overwrite every result.
    """
    gc.collect()  # freeing an old graph in the middle of a capture would ruin it
    stream = cuda.Stream()  # type: ignore[no-untyped-call]
    memory = cuda.graph_pool_handle()
    captured = []
    for function in functions:
        stream.wait_stream(cuda.current_stream())
        with cuda.stream(stream):
            function()  # kernels cannot be compiled or loaded during a capture
        graph = cuda.CUDAGraph()
        # In the default mode, a CUDA call on any other thread would fail, and end the capture too.
        with cuda.graph(graph, pool=memory, stream=stream, capture_error_mode="thread_local"):
            result = function()
        captured.append(CapturedGraph(graph.replay, result))
    return captured


def taken_beside_torch(work: Callable[[], None]) -> int:
    """How many bytes the driver takes for `work`, unknown to torch. Another program's would be counted too."""

    def available_bytes() -> int:
        cuda.synchronize()
        return cuda.mem_get_info()[0] + cuda.memory_reserved()

    before = available_bytes()
    work()
    return max(before - available_bytes(), 0)


def spare_bytes(largest_step: Callable[[], None], share: float, outside_bytes: int) -> int:
    """What is left for KV of this process's `share` of the GPU, beside what it holds and what the step needs.

    `outside_bytes` of that share are already taken, but not by torch.

    Only this process's own memory is counted against its share, so workers that load at the same moment get equal
    pools in any order. Free memory is the limit only when some other program is on the GPU.
    """
    cuda.empty_cache()
    cuda.reset_peak_memory_stats()
    largest_step()
    cuda.synchronize()
    peak = cuda.max_memory_reserved()
    cuda.empty_cache()
    free, total = cuda.mem_get_info()
    usable = min(int(total * share) - outside_bytes, free + cuda.memory_reserved())
    return usable - peak - UNSEEN_GPU_BYTES


def limit_memory(share: float, outside_bytes: int, links: LinkBytes) -> None:
    """Keep this process to `share` of the GPU, or to what it holds if that is more, with its links counted in.

    Left alone, torch gives back its cache only when the GPU is full, which is too late for NCCL or a neighbour.
    """
    free, total = cuda.mem_get_info()
    held = cuda.memory_reserved()
    usable = min(int(total * share) - outside_bytes - CONTEXT_GPU_BYTES, free + held) - links.communicators
    limit = max(usable, held + links.staging)
    cuda.set_per_process_memory_fraction(min(limit / total, 1.0))
