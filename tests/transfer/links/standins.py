"""Stand-ins for torch's CUDA calls, which move real bytes between CPU tensors. NCCL's is in `nccl_standin.py`.

A stream is a thread that runs its work late, so a missing wait shows as wrong bytes. Misuse is noted in `violations`.
"""

import collections
import contextlib
import inspect
import mmap
import os
import queue
import threading
import time
from functools import cache
from types import SimpleNamespace

import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor
from torch.overrides import TorchFunctionMode

from kvbaton.transfer.io import cuda
from kvbaton.transfer.links import libnccl

from .nccl_standin import Nccl

EXPORTED = {}


class Event(threading.Event):
    query = threading.Event.is_set


class Stream:
    def __init__(self, machine):
        self.cuda_stream = id(self)
        self.gpu = machine.current_gpu
        self._machine = machine
        self._work = queue.SimpleQueue()
        self.put = self._work.put
        machine.streams[self.cuda_stream] = self
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self):
        for work in iter(self._work.get, None):
            time.sleep(0.0005)
            try:
                with torch.inference_mode():
                    work()
            except Exception as error:
                self._machine.violations.append(repr(error))

    def record_event(self):
        event = Event()
        self.put(event.set)
        return event

    def wait_event(self, event):
        self.put(event.wait)

    def synchronize(self):
        self.record_event().wait()


class OnStream(TorchFunctionMode):
    def __init__(self, stream):
        self.stream = stream

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.Tensor.copy_:
            return function(*args, **(kwargs or {}))
        self.stream.put(lambda: function(*args))
        return args[0]


def rebuild(*arguments):
    named = inspect.signature(rebuild_cuda_tensor).bind(*arguments).arguments
    assert named["storage_device"] != "the exporter's index"
    return EXPORTED[named["storage_handle"]]


def reduce_tensor(tensor):
    handle = os.urandom(64)
    EXPORTED[handle] = tensor
    given = {"storage_device": "the exporter's index", "storage_handle": handle}
    return rebuild, tuple(given.get(name) for name in inspect.signature(rebuild_cuda_tensor).parameters)


class Machine:
    """Stands in for the `torch` module as io/cuda.py sees it.

    `gpu` is the device that new workers get, unless their thread has its own in `thread.gpu`.
    """

    uint8, device, inference_mode, frombuffer = torch.uint8, torch.device, torch.inference_mode, torch.frombuffer

    def __init__(self, monkeypatch):
        self.gpu = 0
        self.violations, self.allocations, self.streams = [], [], {}
        self.thread = threading.local()
        self.steps = collections.defaultdict(lambda: Stream(self))
        self.pinned = {}  # bytes, by address
        self.cuda = SimpleNamespace(
            current_device=lambda: 0,
            set_device=lambda device: setattr(self.thread, "has_device", True),
            get_device_properties=lambda device: SimpleNamespace(uuid=f"GPU-{self.current_gpu}"),
            current_stream=lambda device=None: getattr(self.thread, "stream", None) or self.steps[self.current_gpu],
            synchronize=lambda: self.steps[self.current_gpu].synchronize(),
            Stream=lambda device: Stream(self),
            stream=self.stream,
            cudart=lambda: SimpleNamespace(cudaHostRegister=self.pin, cudaHostUnregister=self.pinned.pop),
            check_error=lambda code: self.require(code == 0, "memory is pinned once, in whole pages"),
        )
        self.nccl = Nccl(self)
        monkeypatch.setattr(cuda, "torch", self)
        monkeypatch.setattr(cuda, "reduce_tensor", reduce_tensor)
        monkeypatch.setattr(libnccl, "CDLL", self.nccl.open)
        monkeypatch.setattr(libnccl, "load", cache(libnccl.load.__wrapped__))
        monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if not k.startswith("NCCL_")})

    @property
    def current_gpu(self):
        return getattr(self.thread, "gpu", self.gpu)

    def require(self, condition, rule):
        if not condition:
            self.violations.append(rule)
            raise RuntimeError(rule)

    def empty(self, *size, dtype, device):
        self.allocations.append(torch.full(size, 0x3C, dtype=dtype))
        return self.allocations[-1]

    def zeros(self, *size, dtype, device):
        tensor = self.empty(*size, dtype=dtype, device=device)
        self.cuda.current_stream().put(tensor.zero_)
        return tensor

    def pin(self, address, num_bytes, flags):
        if address in self.pinned or address % mmap.PAGESIZE:
            return 1
        self.pinned[address] = num_bytes
        return 0

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.thread.stream = getattr(self.thread, "stream", None), stream
        try:
            with OnStream(stream):
                yield
        finally:
            self.thread.stream = before

    def shut_down(self):
        self.nccl.running.set()
        self.nccl.stalls_at = None
        for stream in list(self.streams.values()):
            stream.put(None)
        EXPORTED.clear()
