"""The few calls of NCCL's C interface (`nccl.h`) that the links need. Each releases the GIL.

They go through ctypes to the library that a CUDA build of torch has already loaded. cupy's binding will not do: only a
non-blocking communicator can be aborted while it connects, and cupy cannot ask for one.
"""

from ctypes import CDLL, POINTER, Structure, byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_void_p, sizeof
from functools import cache

import torch
from torch import Tensor

from ...engine.errors import StartError

_SUCCESS = 0
_IN_PROGRESS = 7
_SUM = 0
_UINT8 = 1
_DATATYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
_UNDEFINED = -(2**31)
_CONFIG_MAGIC = 0xCAFEBEEF
_CONFIG_VERSION = 21700


class NcclError(RuntimeError):
    """A call has failed, at once or in the background. The communicator can then only be aborted."""


class _UniqueId(Structure):
    _fields_ = (("internal", c_ubyte * 128),)


class _Config(Structure):
    """`ncclConfig_t` as of 2.17. A later NCCL goes by the size and version, and has defaults for its newer fields."""

    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        ("blocking", c_int),
        ("cgaClusterSize", c_int),
        ("minCTAs", c_int),
        ("maxCTAs", c_int),
        ("netName", c_char_p),
    )


_SIGNATURES = {  # the result, then the arguments
    "ncclGetErrorString": (c_char_p, c_int),
    "ncclGetLastError": (c_char_p, c_void_p),
    "ncclGetUniqueId": (c_int, POINTER(_UniqueId)),
    "ncclCommInitRankConfig": (c_int, POINTER(c_void_p), c_int, _UniqueId, c_int, POINTER(_Config)),
    "ncclCommGetAsyncError": (c_int, c_void_p, POINTER(c_int)),
    "ncclCommAbort": (c_int, c_void_p),
    "ncclGroupStart": (c_int,),
    "ncclGroupEnd": (c_int,),
    "ncclSend": (c_int, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
    "ncclRecv": (c_int, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
    "ncclAllReduce": (c_int, c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
    "ncclAllGather": (c_int, c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p),
}


@cache
def load() -> CDLL:
    """Raises StartError if there is no NCCL."""
    try:
        library = CDLL("libnccl.so.2")
    except OSError as error:
        raise StartError(
            f"moving data between GPUs needs NCCL: install a CUDA build of torch, which brings it ({error})"
        ) from error
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype = result
        function.argtypes = arguments
    return library


def _check(status: int) -> None:
    if status in (_SUCCESS, _IN_PROGRESS):
        return
    kind = load().ncclGetErrorString(status).decode()
    warning = load().ncclGetLastError(None).decode(errors="replace").strip()
    raise NcclError(f"{kind}; NCCL's last warning: {warning}" if warning else kind)


def new_unique_id() -> bytes:
    """Names one communicator. This process then listens for its ranks."""
    unique_id = _UniqueId()
    _check(load().ncclGetUniqueId(byref(unique_id)))
    return bytes(unique_id)


class Comm:
    """An `ncclComm_t` on the thread's current device, for one thread at a time. Only `abort` frees it.

    If it does not block, construction and each later call only begin their work: poll `is_ready` before the next.
    """

    def __init__(self, unique_id: bytes, rank: int, size: int, blocking: bool, max_channels: int = _UNDEFINED) -> None:
        self._library = load()
        self._handle = c_void_p()
        config = _Config(
            size=sizeof(_Config),
            magic=_CONFIG_MAGIC,
            version=_CONFIG_VERSION,
            blocking=blocking,
            cgaClusterSize=_UNDEFINED,
            minCTAs=_UNDEFINED,
            maxCTAs=max_channels,
        )
        name = _UniqueId.from_buffer_copy(unique_id)
        try:
            _check(self._library.ncclCommInitRankConfig(byref(self._handle), size, name, rank, byref(config)))
        except NcclError:
            self.abort()
            raise

    def is_ready(self) -> bool:
        """Whether all that was begun is connected and queued on its stream. Raises if any of it has failed."""
        status = c_int()
        _check(self._library.ncclCommGetAsyncError(self._handle, byref(status)))
        _check(status.value)
        return status.value == _SUCCESS

    def abort(self) -> None:
        """End the kernels and any connecting, without the peers' help."""
        handle, self._handle = self._handle, c_void_p()
        self._library.ncclCommAbort(handle)  # NCCL accepts a null one, and nothing could be done about an error

    def transmit(self, peer: int, stream: int, send: Tensor | None, receive: Tensor | None) -> None:
        """If both are given, they progress together."""
        _check(self._library.ncclGroupStart())
        try:
            if send is not None:
                _check(self._library.ncclSend(send.data_ptr(), send.nbytes, _UINT8, peer, self._handle, stream))
            if receive is not None:
                _check(self._library.ncclRecv(receive.data_ptr(), receive.nbytes, _UINT8, peer, self._handle, stream))
        finally:
            _check(self._library.ncclGroupEnd())

    def all_reduce(self, tensor: Tensor, stream: int) -> None:
        pointer, datatype = tensor.data_ptr(), _DATATYPES[tensor.dtype]
        _check(self._library.ncclAllReduce(pointer, pointer, tensor.numel(), datatype, _SUM, self._handle, stream))

    def all_gather(self, gathered: Tensor, tensor: Tensor, stream: int) -> None:
        source, target = tensor.data_ptr(), gathered.data_ptr()
        _check(self._library.ncclAllGather(source, target, tensor.nbytes, _UINT8, self._handle, stream))
