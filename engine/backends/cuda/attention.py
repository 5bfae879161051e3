"""The kinds of attention that the `attention` key names: what each needs, how it is called, and which one is taken.

Each reads one layer's keys and values in place, as [blocks, slots, KV heads, dim] with the pool's stride between
blocks, and takes queries of [tokens, heads, dim] whose own KV is already stored.
"""

import importlib
import importlib.metadata
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType

from torch import Tensor

from ...errors import StartError
from ...kv.layout import DTYPE_BYTES, KvLayout
from ...model.spec import AttentionSpec
from . import device
from .inputs import Rows

Attend = Callable[[Tensor, Tensor, Tensor, Rows, AttentionSpec], Tensor]  # queries, keys and values come first

DISAGREES = "disagrees with"  # in each notice of something that computes wrongly on this GPU
_FLASH_2_BLOCK_SIZE = 256
# Its tile of keys on Hopper and Blackwell, which load a block of that size by TMA, and any other slot by slot. It is
# the same on every card, as the workers of a cluster must have one block size.
_FLASH_4_BLOCK_SIZE = 128
_MAX_TRITON_VALUE_BYTES = 1024  # of one head: wider tiles would not fit shared memory


@dataclass(frozen=True)
class AttentionKernels:
    name: str
    singles: Attend | None = None  # for rows of one token. None leaves them to Triton's
    chunks: Attend | None = None  # for all other rows
    block_size: int | None = None  # what `kv.block_size: auto` must come to
    reads_past_end: bool = False  # a NaN among the unused values of a chunk's last block would spread
    compiles_by_batch: bool = False  # `chunks` may compile a kernel for a new number of rows or tokens
    invariant: bool = False  # a token's bits depend on nothing else in the batch


class _UnusableError(Exception):
    """Says why a kind of attention cannot run here."""


class _MissingError(_UnusableError):
    def __init__(self, extra: str) -> None:
        super().__init__(f'it is not installed (`pip install ".[{extra}]"` brings it)')


def choose(
    wanted: str,
    layout: KvLayout,
    block_size: int | None,
    invariant: bool = False,
    faults: Mapping[str, str] | None = None,
) -> tuple[AttentionKernels | None, tuple[str, ...]]:
    """The wanted attention or the best that can run, and why any better one that is installed was passed over.

    None means that Triton cannot run, which every kind needs for the rest of the step. The reason then comes alone.
    `faults` says, by name, how any kinds have been found wrong on this GPU.
    """
    faults = faults or {}
    try:
        triton = _triton(layout, invariant)
        _require_no_fault(faults.get(triton.name))
    except _UnusableError as error:
        if wanted != "auto":
            raise StartError(f"attention is {wanted}, but the GPU kernels need Triton, and {error}") from error
        return None, (f"the GPU kernels need Triton, and {error}",)
    notices: list[str] = []
    for name, load in (("flash-attn-4", _flash_4), ("flash-attn", _flash_2)):
        if wanted not in ("auto", name):
            continue
        try:
            kernels = load(layout, block_size)
            _require(not invariant, "the order of its sums follows the batch, which batch_invariant rules out")
            _require_no_fault(faults.get(name))
            return kernels, tuple(notices)
        except _UnusableError as error:
            if wanted == name:
                raise StartError(f"attention is {name}, but {error}") from error
            if not isinstance(error, _MissingError):
                notices.append(f"not using {name}: {error}")
    return triton, tuple(notices)


def _triton(layout: KvLayout, invariant: bool) -> AttentionKernels:
    value_dim = max(layer.value_dim for layer in layout.layers)
    max_dim = _MAX_TRITON_VALUE_BYTES // DTYPE_BYTES[layout.dtype]
    if layout.quantized:
        max_dim = _MAX_TRITON_VALUE_BYTES // DTYPE_BYTES["float32"]
    _require(device.is_ampere_or_newer(), "it needs a GPU of compute capability 8.0 or more")
    _require(value_dim <= max_dim, f"its attention takes a head_dim of at most {max_dim}, not {value_dim}")
    runtime = _import("triton", extra="cuda").runtime
    try:
        runtime.driver.active.get_current_target()  # builds Triton's launcher
    except Exception as error:  # from the compiler, the linker or the driver
        raise _UnusableError(f"it cannot start (it needs a C compiler and Python's headers): {error}") from error
    return AttentionKernels("triton", invariant=invariant)


def _flash_2(layout: KvLayout, block_size: int | None) -> AttentionKernels:
    flash = _import("flash_attn", extra="flash-attn")
    _require_flash_can_read(layout, max_head_dim=256)
    _require(
        (block_size or 0) % _FLASH_2_BLOCK_SIZE == 0,
        f"it needs a kv.block_size of auto or a multiple of {_FLASH_2_BLOCK_SIZE}, not {block_size}",
    )

    def singles(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, spec: AttentionSpec) -> Tensor:
        out: Tensor = flash.flash_attn_with_kvcache(
            queries[:, None],
            keys,
            values,
            cache_seqlens=rows.lengths,
            block_table=rows.tables,
            softmax_scale=spec.score_scale,
            causal=True,
            window_size=(spec.window - 1, 0) if spec.window else (-1, -1),
        )
        return out[:, 0]

    def chunks(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, spec: AttentionSpec) -> Tensor:
        out: Tensor = flash.flash_attn_varlen_func(
            queries,
            keys,
            values,
            cu_seqlens_q=rows.starts,
            cu_seqlens_k=rows.length_sums,
            max_seqlen_q=rows.most_tokens,
            max_seqlen_k=rows.tables.shape[1] * keys.shape[1],
            block_table=rows.tables,
            softmax_scale=spec.score_scale,
            causal=True,
            window_size=(spec.window - 1, 0) if spec.window else (-1, -1),
        )
        return out

    return AttentionKernels("flash-attn", singles, chunks, block_size=_FLASH_2_BLOCK_SIZE)


def _flash_4(layout: KvLayout, block_size: int | None) -> AttentionKernels:
    # It reads these on import. Its own choice of folder is in /tmp, where another user could plant a kernel.
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", str(device.cache_folder() / "flash-attn-4"))
    flash = _import("flash_attn.cute", extra="flash-attn-4")
    _require_flash_can_read(layout, max_head_dim=128)
    frees_blocks = layout.shard.model.window is not None or layout.num_groups > 1
    _require(not frees_blocks, "it would read the blocks that are freed as they leave the window")

    def chunks(queries: Tensor, keys: Tensor, values: Tensor, rows: Rows, spec: AttentionSpec) -> Tensor:
        out: Tensor = flash.flash_attn_varlen_func(  # with no hints of length, for which it would compile anew
            queries,
            keys,
            values,
            cu_seqlens_q=rows.starts,
            seqused_k=rows.lengths,
            page_table=rows.tables,
            softmax_scale=spec.score_scale,
            causal=True,
            window_size=(spec.window - 1, 0) if spec.window else (None, None),
        )[0]
        return out

    # It splits keys only on Blackwell. Elsewhere a small batch would decode on a few of the GPU's multiprocessors.
    return AttentionKernels(
        "flash-attn-4", chunks=chunks, block_size=_FLASH_4_BLOCK_SIZE, reads_past_end=True, compiles_by_batch=True
    )


def _import(module: str, extra: str) -> ModuleType:
    try:
        if module.startswith("flash_attn"):  # both versions install this folder, so ask for the package by name
            importlib.metadata.version(extra)
        return importlib.import_module(module)
    except Exception as error:  # a build for another torch or CUDA fails in many ways
        if isinstance(error, ModuleNotFoundError) and error.name in (module, extra):
            raise _MissingError(extra) from None
        raise _UnusableError(f"it is installed and cannot be imported: {error}") from error


def _require_flash_can_read(layout: KvLayout, max_head_dim: int) -> None:
    head_dim = layout.head_dim
    _require(not layout.quantized, f"it cannot read blocks of kv.dtype {layout.kv_dtype}; only triton can")
    _require(
        not layout.shard.model.sink_tokens, "it cannot keep kv.sink_tokens visible beside a window; only triton can"
    )
    has_sink_logits = any(layer.sink_logits for layer in layout.layers)
    _require(not has_sink_logits, "it is not given this model's sink logits; only triton is")
    _require(layout.is_uniform, "it is not given latents, shared KV or unequal layers; only triton is")
    _require(layout.dtype != "float32", "it needs dtype bfloat16 or float16")
    _require(
        head_dim % 8 == 0 and head_dim <= max_head_dim,
        f"it needs a head_dim that is a multiple of 8 and at most {max_head_dim}, not {head_dim}",
    )


def _require_no_fault(fault: str | None) -> None:
    _require(fault is None, f"it {DISAGREES} the reference on this GPU, {fault}")


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise _UnusableError(reason)
