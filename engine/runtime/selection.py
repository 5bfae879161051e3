"""Picks a rank's backend, and with it the dtype and the block size. A fallback to a slow backend is never silent."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from .. import defaults
from ..backends.base import Backend
from ..backends.cuda import device
from ..backends.cuda.attention import choose
from ..backends.cuda.weight_memory import SharedWeights
from ..backends.reference import ReferenceBackend
from ..config import Config
from ..errors import StartError
from ..kv.layout import KvLayout
from ..model.shard import Shard
from ..placement import Placement
from .torch_threads import set_torch_threads

_MAX_NATIVE_HEAD_DIM = 576  # kMaxHeadDim of engine.h


@dataclass(frozen=True)
class Selection:
    backend: Backend[Any, Any, Any]
    layout: KvLayout  # with every `auto` resolved as this backend needs it
    torch_device: str
    notices: tuple[str, ...]  # what start-up should tell the user
    gpu_attention: str | None = None  # its name, if the backend is a CudaBackend
    num_shared_cores: int = 0  # as in `RunnerInfo`
    heads_first: bool = False  # in a layer's part of a block, as `slice_of` takes it
    shared_weights: SharedWeights | None = None  # if the backend keeps its matrices there

    @property
    def has_gpu_kernels(self) -> bool:
        return self.gpu_attention is not None


def vector_paths() -> list[str]:
    """The paths of the native CPU kernels that this machine can run, best first. Empty if they are not built."""
    try:
        from ..backends.cpu import _native
    except ImportError:
        return []
    return list(_native.paths())


def select_backend(
    model_name: str,
    shard: Shard,
    config: Config,
    placement: Placement,
    faults: Mapping[str, str],
    shared_weights: SharedWeights | None,
) -> Selection:
    """`faults` is as `choose` takes it. This also sets the number of torch's threads, for the whole process."""
    dtype = _resolve_dtype(shard.model.dtype, config, placement)
    layout = KvLayout(shard, dtype, config.kv.block_size or defaults.BLOCK_SIZE, config.kv.dtype)
    if placement.device == "cuda":
        selection = _select_for_gpu(layout, config, placement, faults, shared_weights)
    elif config.attention == "auto":
        selection = _select_for_cpu(model_name, layout, placement)
    else:
        raise StartError(f"attention is {config.attention}, which needs a GPU, but this cluster runs on CPUs")
    if config.batch_invariant and isinstance(selection.backend, ReferenceBackend):
        raise StartError(f"batch_invariant is true, but this worker would be {selection.notices[0]}")
    return selection


def _resolve_dtype(stored_dtype: str, config: Config, placement: Placement) -> str:
    if config.dtype != "auto":
        return config.dtype
    if placement.device == "cpu":
        return "bfloat16" if placement.vector_path else "float32"  # torch's bfloat16 is slow on most CPUs
    if stored_dtype == "float16" or not device.is_ampere_or_newer():
        return "float16"
    return "bfloat16"


def _select_for_gpu(
    layout: KvLayout,
    config: Config,
    placement: Placement,
    faults: Mapping[str, str],
    shared_weights: SharedWeights | None,
) -> Selection:
    attention, notices = choose(config.attention, layout, config.kv.block_size, config.batch_invariant, faults)
    if attention is None:
        (reason,) = notices
        return _fall_back(layout, device.DEVICE, placement, reason)
    from ..backends.cuda.backend import CudaBackend

    set_torch_threads(placement.num_threads)
    layout = replace(layout, block_size=config.kv.block_size or attention.block_size or defaults.BLOCK_SIZE)
    backend = CudaBackend(layout, attention, placement.group, shared_weights)
    return Selection(
        backend, layout, device.DEVICE, notices, gpu_attention=attention.name, shared_weights=shared_weights
    )


def _select_for_cpu(model_name: str, layout: KvLayout, placement: Placement) -> Selection:
    path = placement.vector_path
    if path is None:
        reason = "the native kernels are not built on every node (reinstall kvbaton with a C++ compiler at hand)"
        return _fall_back(layout, "cpu", placement, reason)
    if layout.dtype != "bfloat16":
        reason = f"the native kernels need dtype bfloat16, not {layout.dtype}"
        return _fall_back(layout, "cpu", placement, reason)
    if layout.head_dim > _MAX_NATIVE_HEAD_DIM:
        reason = f"the native kernels take a head_dim of at most {_MAX_NATIVE_HEAD_DIM}"
        return _fall_back(layout, "cpu", placement, reason)
    if path not in vector_paths():
        usable = ", ".join(vector_paths()) or "none"
        raise StartError(f"this machine cannot run the vector path {path}; it has {usable}")
    from ..backends.cpu.backend import CpuBackend

    set_torch_threads(1)  # torch's idle threads would spin on the cores that the kernels need
    notices: tuple[str, ...] = ()
    stored_dtype = layout.shard.model.dtype
    if stored_dtype != layout.dtype:
        notices = (f"the {stored_dtype} weights of {model_name} run in bfloat16",)
    num_shared_cores = placement.sharing.cores.count if placement.sharing else 0
    backend = CpuBackend(layout, path, placement)
    return Selection(backend, layout, "cpu", notices, num_shared_cores=num_shared_cores, heads_first=True)


def _fall_back(layout: KvLayout, torch_device: str, placement: Placement, reason: str) -> Selection:
    set_torch_threads(placement.num_threads)
    notice = f"running on the slow reference backend, whose tokens may vary with batching: {reason}"
    return Selection(ReferenceBackend(layout, torch_device, placement.group), layout, torch_device, (notice,))
