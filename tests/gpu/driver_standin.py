"""The driver's calls for virtual memory, as cuda-bindings has them, made of Linux's own.

An allocation is a file in memory. So it lasts while any process holds or maps it, as NVIDIA says of the real ones, and
a write where access is only for reading, or a read where there is none, ends the process.
"""

import ctypes
import mmap
import os
import sys
from enum import IntEnum
from types import SimpleNamespace

import torch

from kvbaton.engine.backends.cuda import device

PAGE_BYTES = 2 << 20
_MAP_FIXED = 0x10
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class Types:
    CUresult = IntEnum("CUresult", {"CUDA_SUCCESS": 0, "CUDA_ERROR_NOT_SUPPORTED": 801})
    CUmemAllocationHandleType = SimpleNamespace(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR=1)
    CUmemAllocationType = SimpleNamespace(CU_MEM_ALLOCATION_TYPE_PINNED=1)
    CUmemLocationType = SimpleNamespace(CU_MEM_LOCATION_TYPE_DEVICE=1)
    CUmemAccess_flags = SimpleNamespace(CU_MEM_ACCESS_FLAGS_PROT_READ=1, CU_MEM_ACCESS_FLAGS_PROT_READWRITE=3)
    CUmemAllocationProp = CUmemAccessDesc = staticmethod(lambda: SimpleNamespace(location=SimpleNamespace()))


def _bytes_at(address, num_bytes, owner):
    memory = (ctypes.c_ubyte * num_bytes).from_address(address)
    memory.owner = owner
    return torch.frombuffer(memory, dtype=torch.uint8)


class Driver(Types):
    def __init__(self, types=Types):
        self.ok = types.CUresult.CUDA_SUCCESS
        self.num_created, self.handles, self.mapped = 0, set(), {}  # the last has each address's access

    def install(self, monkeypatch, module=None):
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", module or self)
        monkeypatch.setattr(device, "bytes_at", _bytes_at)
        return self

    def cuMemAddressReserve(self, size, alignment, address, flags):
        return self.ok, _libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)

    def cuMemAddressFree(self, address, size):
        assert not any(address <= each < address + size for each in self.mapped)
        _libc.munmap(address, size)
        return (self.ok,)

    def cuMemCreate(self, size, properties, flags):
        assert size % PAGE_BYTES == 0 and properties.location.id == 0
        assert properties.type == properties.requestedHandleTypes == properties.location.type == 1
        handle = os.memfd_create("slab")
        os.ftruncate(handle, size)
        self.num_created += 1
        self.handles.add(handle)
        return self.ok, handle

    def cuMemExportToShareableHandle(self, handle, kind, flags):
        assert handle in self.handles and kind == 1
        return self.ok, os.dup(handle)

    def cuMemImportFromShareableHandle(self, descriptor, kind):
        handle = os.dup(descriptor)
        self.handles.add(handle)
        return self.ok, handle

    def cuMemRelease(self, handle):
        self.handles.remove(handle)
        os.close(handle)
        return (self.ok,)

    def cuMemMap(self, address, size, offset, handle, flags):
        assert address not in self.mapped and offset == 0 and size == os.fstat(handle).st_size
        assert _libc.mmap(address, size, 0, mmap.MAP_SHARED | _MAP_FIXED, handle, 0) == address
        self.mapped[address] = 0
        return (self.ok,)

    def cuMemSetAccess(self, address, size, descriptions, count):
        (access,) = descriptions
        assert address in self.mapped and count == access.location.type == 1 and access.location.id == 0
        self.mapped[address] = int(access.flags)  # which are the same numbers as Linux's
        assert _libc.mprotect(address, size, int(access.flags)) == 0
        return (self.ok,)

    def cuMemUnmap(self, address, size):
        del self.mapped[address]
        _libc.mmap(address, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED, -1, 0)
        return (self.ok,)
