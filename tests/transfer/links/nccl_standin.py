"""A stand-in for libnccl.so.2. Its functions are C function pointers, so every call passes through ctypes for real.

As in NCCL, a send or receive holds its stream until it is matched or aborted, and a peer's death raises no error. A
non-blocking communicator meets its peers and launches on a thread of its own, and takes no call until that is over.
`test_libnccl.py` holds the prototypes and numbers here to the real header.
"""

import collections
import ctypes
import os
import threading
import time
from ctypes import CFUNCTYPE, c_int, c_size_t, c_uint, c_void_p
from types import SimpleNamespace

import torch

SUCCESS, INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS = 0, 5, 6, 7
UINT8, FLOAT16, FLOAT32, BFLOAT16, SUM = 1, 6, 7, 9, 0
MAGIC, UNDEFINED = 0xCAFEBEEF, -(2**31)
DTYPES = {UINT8: torch.uint8, FLOAT16: torch.float16, FLOAT32: torch.float32, BFLOAT16: torch.bfloat16}
TEXTS = {INVALID_USAGE: b"invalid usage", REMOTE_ERROR: b"remote process exited or there was a network error"}
_BUFFERS = {status: ctypes.create_string_buffer(text) for status, text in (TEXTS | {SUCCESS: b""}).items()}


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class Config(ctypes.Structure):
    _fields_ = (
        *(("size", c_size_t), ("magic", c_uint), ("version", c_uint)),
        *((name, c_int) for name in ("blocking", "cgaClusterSize", "minCTAs", "maxCTAs")),
        ("netName", c_void_p),
    )


PROTOTYPES = {
    "ncclGetErrorString": (c_void_p, c_int),
    "ncclGetLastError": (c_void_p, c_void_p),
    "ncclGetUniqueId": (c_int, c_void_p),
    "ncclCommInitRankConfig": (c_int, c_void_p, c_int, UniqueId, c_int, c_void_p),
    "ncclCommGetAsyncError": (c_int, c_void_p, c_void_p),
    "ncclCommAbort": (c_int, c_void_p),
    "ncclGroupStart": (c_int,),
    "ncclGroupEnd": (c_int,),
    "ncclSend": (c_int, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
    "ncclRecv": (c_int, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
    "ncclAllReduce": (c_int, c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
    "ncclAllGather": (c_int, c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p),
}


def view(pointer, count, datatype):
    dtype = DTYPES[datatype]
    return torch.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(pointer), dtype=dtype)


def run_kernel(operations):
    """Each operation is a generator that yields while it waits, so those of one group progress together."""
    while operations := [operation for operation in operations if next(operation, False)]:
        time.sleep(0.0005)


class Nccl:
    def __init__(self, machine):
        self.machine, self.require = machine, machine.require
        self.installed = True
        self.settings = None  # the environment, as it was at the first call that reads it
        self.communicators, self.meetings = [], {}
        self.log = collections.defaultdict(list)  # by GPU: each kernel's "launch" and "end"
        self.running = threading.Event()  # cleared, kernels make no progress
        self.running.set()
        self.stalls_at = None  # the stage of connecting that never ends: "meeting" or "first send"
        self._callbacks = {name: CFUNCTYPE(*types)(self._guarded(name)) for name, types in PROTOTYPES.items()}

    def open(self, name):
        """As from `CDLL`, the functions come with no types."""
        if not (self.installed and name == "libnccl.so.2"):
            raise OSError(f"{name}: cannot open shared object file")
        addresses = {name: ctypes.cast(callback, c_void_p).value for name, callback in self._callbacks.items()}
        return SimpleNamespace(**{name: CFUNCTYPE(c_int)(address) for name, address in addresses.items()})

    def _guarded(self, name):
        def call(*arguments):
            try:
                return getattr(self, name)(*arguments) or SUCCESS
            except Exception as error:
                self.machine.violations.append(f"{name}: {error!r}")
                return INVALID_USAGE

        return call

    def _communicator(self, handle):
        communicator = next(each for each in self.communicators if id(each) == handle)
        self.require(not communicator.aborted, "an aborted communicator is not used")
        return communicator

    def _launch(self, communicator, operation, stream):
        self.require(stream in self.machine.streams, "the stream is alive")
        self.require(communicator.stage is None, "a communicator takes no call while the last is in progress")
        call = (communicator, self.machine.streams[stream], operation)
        if hasattr(self.machine.thread, "group"):
            return self.machine.thread.group.append(call)
        return communicator.launch(call[1], [operation])

    # nccl.h

    def ncclGetErrorString(self, status):
        return ctypes.addressof(_BUFFERS[status])

    def ncclGetLastError(self, handle):
        return ctypes.addressof(_BUFFERS[SUCCESS])

    def ncclGetUniqueId(self, target):
        self.settings = self.settings or dict(os.environ)
        unique_id = bytes(8) + os.urandom(120)  # it is no C string
        self.meetings[unique_id] = SimpleNamespace(ranks={}, mail=collections.defaultdict(collections.deque))
        ctypes.memmove(target, unique_id, len(unique_id))

    def ncclCommInitRankConfig(self, target, size, unique_id, rank, address):
        config = Config.from_address(address)
        self.require((config.size, config.magic) == (ctypes.sizeof(Config), MAGIC), "a config is initialized")
        self.require(config.version >= 21700 and config.blocking in (0, 1), "a config's fields count")
        self.require(config.maxCTAs > 0 or config.maxCTAs == UNDEFINED, "there is a channel")
        self.require(getattr(self.machine.thread, "has_device", False), "a thread sets its device first")
        communicator = Communicator(self, self.meetings[bytes(unique_id)], size, rank, config)
        c_void_p.from_address(target).value = id(communicator)
        return communicator.meet()

    def ncclCommGetAsyncError(self, handle, target):
        communicator = self._communicator(handle)
        c_int.from_address(target).value = communicator.error or (IN_PROGRESS if communicator.stage else SUCCESS)

    def ncclCommAbort(self, handle):
        if handle is not None:
            self._communicator(handle).abort()

    def ncclGroupStart(self):
        self.machine.thread.group = []

    def ncclGroupEnd(self):
        calls = self.machine.thread.__dict__.pop("group")
        ((communicator, stream),) = {call[:2] for call in calls}
        return communicator.launch(stream, [operation for _, _, operation in calls])

    def ncclSend(self, pointer, count, datatype, peer, handle, stream):
        communicator = self._communicator(handle)
        return self._launch(communicator, communicator.send(self._buffer(pointer, count, datatype), peer), stream)

    def ncclRecv(self, pointer, count, datatype, peer, handle, stream):
        communicator = self._communicator(handle)
        return self._launch(communicator, communicator.receive(self._buffer(pointer, count, datatype), peer), stream)

    def ncclAllReduce(self, source, target, count, datatype, op, handle, stream):
        self.require(op == SUM, "only sums are expected")
        communicator = self._communicator(handle)
        tensors = view(source, count, datatype), view(target, count, datatype)
        return self._launch(communicator, communicator.collective("allReduce", *tensors, sum), stream)

    def ncclAllGather(self, source, target, count, datatype, handle, stream):
        communicator = self._communicator(handle)
        tensors = view(source, count, datatype), view(target, count * communicator.size, datatype)
        return self._launch(communicator, communicator.collective("allGather", *tensors, torch.cat), stream)

    def _buffer(self, pointer, count, datatype):
        num_bytes = count * DTYPES[datatype].itemsize
        inside = any(0 <= pointer - a.data_ptr() <= a.nbytes - num_bytes for a in self.machine.allocations)
        self.require(inside, "a buffer is device memory")
        return view(pointer, count, datatype)


class Communicator:
    def __init__(self, nccl, meeting, size, rank, config):
        nccl.require(0 <= rank < size and rank not in meeting.ranks, "an id serves one communicator")
        self.nccl, self.meeting, self.size, self.rank = nccl, meeting, size, rank
        self.blocking, self.max_ctas = config.blocking, config.maxCTAs
        self.aborted, self.error, self.connected, self.num_collectives = False, None, set(), 0
        self.stage = None  # of the work that is in progress on the host
        self._thread, self._has_launched = None, False
        meeting.ranks[rank] = self
        nccl.communicators.append(self)

    def meet(self):
        return self._on_host("meeting", lambda: None)

    def launch(self, stream, operations):
        stage, self._has_launched = "launch" if self._has_launched else "first send", True
        log = self.nccl.log[stream.gpu]
        log.append("launch")
        return self._on_host(stage, lambda: stream.put(lambda: (run_kernel(operations), log.append("end"))))

    def _on_host(self, stage, finish):
        def work():
            while not self.aborted and (self.nccl.stalls_at == stage or len(self.meeting.ranks) < self.size):
                time.sleep(0.001)
            finish()
            self.stage = None

        self.stage = stage
        if self.blocking:
            return work()
        self._thread = threading.Timer(0.002, work)
        self._thread.start()
        return IN_PROGRESS

    def abort(self):
        self.nccl.require(not (self.blocking and self.stage), "no thread is inside a communicator that is aborted")
        self.aborted = True
        if self._thread:
            self._thread.join()

    # Kernels.

    def send(self, source, peer):
        self.nccl.require(0 <= peer < self.size, "a peer is a rank")
        letter = SimpleNamespace(data=source, taken=False)
        self.meeting.mail[self.rank, peer].append(letter)
        yield from self._until(lambda: letter.taken)

    def receive(self, target, peer):
        self.nccl.require(0 <= peer < self.size, "a peer is a rank")
        mail = self.meeting.mail[peer, self.rank]
        target.fill_(0xEE)  # until the receive is complete, the buffer may hold anything
        if (yield from self._until(lambda: mail and not self.meeting.ranks[peer].aborted)):
            letter = mail.popleft()
            matches = (letter.data.shape, letter.data.dtype) == (target.shape, target.dtype)
            self.nccl.require(matches, "a send and its receive have one count and type")
            target.copy_(letter.data)
            letter.taken = True

    def collective(self, kind, source, target, combine):
        self.connected.add(kind)
        self.num_collectives += 1
        parts = self.meeting.mail.setdefault(self.num_collectives, {})

        def operation():
            parts[self.rank] = (kind, source.clone())
            if (yield from self._until(lambda: len(parts) == self.size)):
                calls = {(name, part.shape, part.dtype) for name, part in parts.values()}
                self.nccl.require(len(calls) == 1, "all ranks make the same collective")
                target.copy_(combine([parts[rank][1] for rank in range(self.size)]))

        return operation()

    def _until(self, ready):
        while not (self.aborted or self.error):
            if self.nccl.running.is_set() and ready():
                return True
            yield True
        return False
