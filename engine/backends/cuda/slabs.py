"""GPU memory that belongs to no process: each *slab* of it is a file, which lasts while anyone holds or maps it.

These are the driver's calls for virtual memory. The IPC handles that torch gives out will not do for weights: such
memory may be read only while the process that allocated it lives, and no other process can pass it on.
"""

import importlib
import weakref
from io import FileIO
from typing import Any

from torch import Tensor

from . import device


class SlabError(Exception):
    """The driver or its binding is missing, or has refused a call."""


class SlabRange:
    """Addresses at which slabs are mapped one after another. They stay mapped while it or any view of it lives."""

    def __init__(self, slab_bytes: int, max_slabs: int) -> None:
        try:
            self._driver: Any = importlib.import_module("cuda.bindings.driver")  # a CUDA build of torch brings it
        except ImportError as error:
            raise SlabError(f"cuda-bindings cannot be imported: {error}") from error
        self._slab_bytes = slab_bytes
        self._file_type = self._driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        range_bytes = slab_bytes * max_slabs
        self._start = int(self._call("cuMemAddressReserve", range_bytes, 0, 0, 0))
        self._mapped: list[int] = []  # each slab's address
        weakref.finalize(self, _free, self._driver, self._start, range_bytes, self._mapped, slab_bytes).atexit = False

    @property
    def num_slabs(self) -> int:
        return len(self._mapped)

    def append_new(self) -> FileIO:
        """Map a new slab for writing, and return its file."""
        properties = self._driver.CUmemAllocationProp()
        properties.type = self._driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = self._file_type
        self._set_to_this_gpu(properties.location)
        handle = self._call("cuMemCreate", self._slab_bytes, properties, 0)
        try:
            self._map(handle, self._driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
            return FileIO(int(self._call("cuMemExportToShareableHandle", handle, self._file_type, 0)), "r+")
        finally:
            self._call("cuMemRelease", handle)

    def append(self, slab: FileIO) -> None:
        """Map another's slab for reading."""
        handle = self._call("cuMemImportFromShareableHandle", slab.fileno(), self._file_type)
        try:
            self._map(handle, self._driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ)
        finally:
            self._call("cuMemRelease", handle)

    def view(self, offset: int, num_bytes: int) -> Tensor:
        """As uint8. It may span slabs."""
        return device.bytes_at(self._start + offset, num_bytes, owner=self)

    def _map(self, handle: Any, flags: Any) -> None:
        address = self._start + self.num_slabs * self._slab_bytes
        self._call("cuMemMap", address, self._slab_bytes, 0, handle, 0)
        self._mapped.append(address)
        access = self._driver.CUmemAccessDesc()
        access.flags = flags
        self._set_to_this_gpu(access.location)
        self._call("cuMemSetAccess", address, self._slab_bytes, [access], 1)

    def _set_to_this_gpu(self, location: Any) -> None:
        location.type = self._driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        location.id = device.index()

    def _call(self, name: str, *arguments: object) -> Any:
        try:
            status, *results = getattr(self._driver, name)(*arguments)
        except RuntimeError as error:  # the driver lacks it
            raise SlabError(f"{name} failed: {error}") from error
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise SlabError(f"{name} failed with {status.name}")
        return results[0] if results else None


def _free(driver: Any, start: int, range_bytes: int, mapped: list[int], slab_bytes: int) -> None:
    for address in mapped:
        driver.cuMemUnmap(address, slab_bytes)
    driver.cuMemAddressFree(start, range_bytes)
