"""Every call that the links and tiers make into torch's CUDA side: memory, IPC handles, streams and events."""

import contextlib
import mmap
import pickle
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from .copying import split_into_runs
from .waiting import LinkError

_DEVICE_ARGUMENT = 6  # of torch's rebuild_cuda_tensor


def resolve(device: torch.device) -> torch.device:
    """The device with its index, which another thread needs: each has its own current device."""
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def current_uuid() -> str:
    """The current device's UUID. An index cannot name it, since every Ray actor sees its own device as 0."""
    return str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)


def current_stream() -> int:
    return int(torch.cuda.current_stream().cuda_stream)


def allocate(num_bytes: int, alignment: int) -> Tensor:
    padded = torch.zeros(num_bytes + alignment, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()  # other streams and processes do not wait for the zeroing
    start = -padded.data_ptr() % alignment
    return padded[start : start + num_bytes]


def export(pool: Tensor) -> bytes:
    """A handle to `pool`, or the reason that there is none: a worker alone on its GPU runs well without one."""
    try:
        return pickle.dumps(reduce_tensor(pool))  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        return pickle.dumps(str(error))


def attach(mapping: bytes, device: torch.device) -> Tensor:
    """Map the pool that a peer has exported. The peer's index for the device is replaced by this process's."""
    exported = pickle.loads(mapping)  # an endpoint comes through Ray, which already trusts its pickles
    if isinstance(exported, str):
        raise LinkError(f"the peer cannot share its pool: {exported}")
    rebuild, arguments = exported
    pool: Tensor = rebuild(*arguments[:_DEVICE_ARGUMENT], device.index, *arguments[_DEVICE_ARGUMENT + 1 :])
    return pool


class SideStream:
    """A stream other than the steps', which any thread may use."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def active(self) -> Iterator[int]:
        """Make the device and the stream current on this thread, and give the stream's handle."""
        torch.cuda.set_device(self._device)
        with torch.cuda.stream(self._stream):
            yield self._stream.cuda_stream

    def wait_for(self, event: torch.cuda.Event) -> None:
        self._stream.wait_event(event)

    def follow(self, other: "SideStream") -> None:
        """Hold later work back until all that the other stream has been given so far has run."""
        self.wait_for(other._stream.record_event())

    def progress(self) -> Callable[[], bool]:
        """A function that tells whether everything queued so far has run."""
        done: Callable[[], bool] = self._stream.record_event().query
        return done

    def finish(self) -> None:
        self._stream.synchronize()


class CudaCopier:
    """A `Copier` with a stream of its own. The stream that is current when it is made is taken to be the steps'."""

    def __init__(self, device: torch.device) -> None:
        self.stream = SideStream(device)
        self._device = device
        self._steps = torch.cuda.current_stream(device)

    def empty(self, num_blocks: int, block_bytes: int) -> Tensor:
        with self.stream.active():  # memory cached for the steps' stream may still be in use by a queued kernel
            return torch.empty(num_blocks, block_bytes, dtype=torch.uint8, device=self._device)

    def on_host(self, num_blocks: int, block_bytes: int) -> Tensor:
        """Pinned, by registering it: torch's own pinned memory is rounded up to a power of two."""
        pages = mmap.mmap(-1, num_blocks * block_bytes, flags=mmap.MAP_PRIVATE)
        pool = torch.frombuffer(pages, dtype=torch.uint8).view(num_blocks, block_bytes)
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        torch.cuda.check_error(runtime.cudaHostRegister(pool.data_ptr(), pool.nbytes, 0))
        weakref.finalize(pool, runtime.cudaHostUnregister, pool.data_ptr()).atexit = False
        return pool

    def fence(self) -> Callable[[], None]:
        launched = self._steps.record_event()
        return lambda: self.stream.wait_for(launched)

    def copy(self, target: Tensor, target_blocks: Sequence[int], source: Tensor, source_blocks: Sequence[int]) -> None:
        # A pool made in inference mode can only be written in it, and the mode belongs to a thread.
        with self.stream.active(), torch.inference_mode():
            for run in split_into_runs(target, target_blocks, source, source_blocks):
                source_run = source[run.source_start : run.source_start + run.num_blocks]
                target[run.target_start : run.target_start + run.num_blocks].copy_(source_run, non_blocking=True)

    def finish(self) -> None:
        self.stream.finish()
