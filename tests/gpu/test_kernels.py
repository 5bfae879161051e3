"""Each kernel, and each kind of attention, against its definition in plain torch."""

import math
import mmap
import random

import pytest
import torch
import triton.language as tl
from torch.nn import functional

from kvbaton.engine.backends.base import Norm, QkNorms
from kvbaton.engine.backends.batch import Batch
from kvbaton.engine.backends.cuda import device, kernels, paged
from kvbaton.engine.backends.cuda.inputs import stage
from kvbaton.engine.model.spec import SILU, AttentionSpec, RopeSpec
from kvbaton.engine.step import Row

from .harness import assert_close, chosen
from .standins import dense_attention


def dtypes(gpu):
    return ["float32", "float16"] if gpu else ["float32", "float16", "bfloat16"]  # the interpreter's bfloat16 is wrong


def randn(*shape, dtype):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(device.DEVICE, getattr(torch, dtype))


def close(actual, expected, dtype):
    assert_close(actual, expected, dtype, factor=0.2)


@pytest.mark.parametrize("width", [51, 4096])
def test_norm_and_gate(gpu, width):
    for dtype in dtypes(gpu):
        x, weight = 300 * randn(3, width, dtype=dtype), randn(width, dtype=dtype)  # its squares overflow float16
        close(kernels.rms_norm(x, weight, 1e-5), functional.rms_norm(x.float(), (width,), weight.float(), 1e-5), dtype)
        both = 4 * randn(3, 2 * width, dtype=dtype)
        close(kernels.gate(both, SILU), functional.silu(both[:, :width].float()) * both[:, width:], dtype)


@pytest.mark.parametrize(("heads", "kv_heads", "dim", "normed"), [(9, 3, 10, False), (32, 8, 128, True)])
def test_rotate_and_append_writes_its_slots_and_no_others(gpu, heads, kv_heads, dim, normed):
    for dtype in dtypes(gpu):
        qkv, angles = randn(3, heads + 2 * kv_heads, dim, dtype=dtype), randn(3, 1, dim // 2, dtype="float32")
        norms = QkNorms(*(Norm(weight, 1e-6) for weight in randn(2, dim, dtype=dtype))) if normed else None
        pool = qkv.new_zeros(4, 2, 2, 5, kv_heads, dim)
        blocks, positions = torch.tensor([[3, -1, 1], [7, 0, 4]], dtype=torch.int32, device=device.DEVICE)
        rotation = torch.cat([angles.cos(), angles.sin()], dim=2)[:, 0]
        queries = kernels.rotate_and_append(
            qkv.flatten(1), norms, rotation, pool[:, 1, 0], pool[:, 1, 1], blocks, positions
        )
        *rotated, values = qkv.float().split([heads, kv_heads, kv_heads], dim=1)
        for index, part in enumerate(rotated):
            normal = functional.rms_norm(part, (dim,), norms[index].weight.float(), 1e-6) if normed else part
            turned = torch.complex(*normal.chunk(2, dim=2)) * torch.complex(angles.cos(), angles.sin())
            rotated[index] = torch.cat([turned.real, turned.imag], dim=2)
        close(queries, rotated[0], dtype)
        close(pool[[3, 1], 1, :, [2, 4]], torch.stack([rotated[1], values], dim=1)[[0, 2]], dtype)
        pool[[3, 1], 1, :, [2, 4]] = 0
        assert not pool.any()


def check_attention(kind, spans, dtype, block_size, heads, kv_heads, dim, window=None, pool=None):
    """`spans` has each row's (start, count). Only the slots that a query may see are finite."""
    sizes = [-(-(start + count) // block_size) for start, count in spans]
    if pool is None:
        pool = randn(1, dtype=dtype).new_empty(sum(sizes) + 1, 2, 2, block_size, kv_heads, dim)
    free = random.Random(0).sample(range(len(pool) - sum(sizes), len(pool)), sum(sizes))
    pool[[0, *free]] = torch.nan
    rows = []
    for (start, count), size in zip(spans, sizes, strict=True):
        rows.append(Row(0, start, (0,) * count, tuple(free.pop() for _ in range(size))))
        first = max(0, start + 1 - window) if window and kind.name == "triton" else 0  # the others read whole tiles
        seen = torch.arange(first, size * block_size if kind.reads_past_end else start + count)
        where = torch.tensor(rows[-1].blocks)[seen // block_size], 1, slice(None), seen % block_size
        pool[where] = randn(len(seen), 2, kv_heads, dim, dtype=dtype)
    inputs = stage(Batch.of(rows, block_size))
    queries = 2 * randn(len(inputs.token_ids), heads, dim, dtype=dtype)
    for attend, group in ((kind.singles, inputs.groups[0].singles), (kind.chunks, inputs.groups[0].chunks)):
        arguments = (queries[group.tokens], pool[:, 1, 0], pool[:, 1, 1])
        expected = dense_attention(*arguments, group.starts, group.lengths, group.tables, window)
        spec = AttentionSpec(heads, kv_heads, dim, RopeSpec(()), window)
        close((attend or paged.attend)(*arguments, group, spec), expected, dtype)


@pytest.mark.parametrize(
    ("block_size", "heads", "kv_heads", "dim", "window"),
    [(1, 2, 2, 16, None), (7, 3, 1, 10, 5), (16, 20, 1, 48, 70), (32, 4, 2, 128, None), (256, 2, 1, 256, 1)],
)
def test_triton_attention_in_every_shape(gpu, block_size, heads, kv_heads, dim, window):
    for dtype in dtypes(gpu):
        kind, _ = chosen("triton", dtype, dim, block_size)
        spans = [(0, 1), (63, 1), (64, 1), (0, 19), (31, 1), (100, 9)]
        check_attention(kind, spans, dtype, block_size, heads, kv_heads, dim, window)


@pytest.mark.parametrize("window", [None, 300])
def test_long_contexts_beside_short_ones(gpu, attention, window, monkeypatch):
    """Triton's keys are split here, and most splits of the short rows are empty."""
    monkeypatch.setattr(device, "num_multiprocessors", lambda: 132)
    for dtype in dtypes(gpu)[1:]:
        kind, _ = chosen(attention, dtype, 64, None)
        spans = [(2, 1), (700 if gpu else 20_000, 1), (0, 3), (500, 5 if gpu else 1500)]
        check_attention(kind, spans, dtype, kind.block_size or 32, 4, 1, 64, window)


def test_split_keys_are_merged(machine, monkeypatch):
    machine.num_multiprocessors, merges, run = 132, [], paged._merge.run
    monkeypatch.setattr(paged._merge, "run", lambda *args, **kwargs: (merges.append(args[2]), run(*args, **kwargs)))
    check_attention(chosen("triton", "float32", 16, 16)[0], [(600, 1), (250, 3)], "float32", 16, 2, 1, 16)
    assert merges == [5, 5]


def test_offsets_past_two_to_the_31(gpu, attention):
    kind, _ = chosen(attention, "float16", 64, None)
    shape = (2, 2, kind.block_size or 32, 1, 64)
    num_bytes = (1 << 32) + (1 << 20)
    if gpu:  # a page takes memory only once it is touched
        memory = torch.frombuffer(mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
    else:
        memory = torch.empty(num_bytes, dtype=torch.uint8, device="cuda")
    pool = memory.view(torch.float16).view(-1, *shape)
    check_attention(kind, [(40, 1), (3, 4)], "float16", shape[2], 2, 1, 64, pool=pool)
    qkv, rotation = randn(1, 4 * 64, dtype="float16"), randn(1, 64, dtype="float32")
    last, position = torch.tensor([[len(pool) - 1], [0]], dtype=torch.int32, device=device.DEVICE)
    kernels.rotate_and_append(qkv, None, rotation, pool[:, 0, 0], pool[:, 0, 1], last, position)
    assert torch.equal(pool[-1, 0, 1, 0, 0], qkv[0, -64:])


def test_one_long_context_among_many_rows_is_split(machine, monkeypatch):
    machine.num_multiprocessors, grids = 132, []
    monkeypatch.setattr(paged._attend, "run", lambda *args, grid, **kwargs: grids.append(grid))
    monkeypatch.setattr(paged._merge, "run", lambda *args, **kwargs: None)
    rows = [Row(0, start, (0,), (0,) * 1024) for start in [32_767] + [100] * 63]
    singles = stage(Batch.of(rows, 32)).groups[0].singles
    kv = torch.empty(1, 32, 8, 128)
    paged.attend(torch.empty(64, 32, 128), kv, kv, singles, AttentionSpec(32, 8, 128, RopeSpec(())))
    assert grids == [(8, 8, 64)]


def test_short_rows_leave_a_long_ones_splits_empty(machine, monkeypatch):
    monkeypatch.setattr(paged, "_MAX_SPLIT_KEYS", 64)
    spans = [(300, 1), (0, 1), (63, 1), (64, 1), (0, 2)]
    check_attention(chosen("triton", "float32", 16, 16)[0], spans, "float32", 16, 2, 1, 16)


def test_only_tiles_at_an_edge_are_masked(machine, monkeypatch):
    masked = []

    def counting(condition, x, y, **options):
        masked.append(isinstance(y, float) and y == -math.inf)
        return where(condition, x, y, **options)

    machine.num_multiprocessors = 1
    kind = chosen("triton", "float32", 16, 16)[0]
    check_attention(kind, [(0, 1), (0, 2)], "float32", 16, 2, 2, 16)  # the interpreter replaces `where` at first use
    where = tl.where
    with monkeypatch.context() as patch:
        patch.setattr(tl, "where", counting)
        check_attention(kind, [(0, 1), (160, 16)], "float32", 16, 2, 2, 16)
    assert sum(masked) == 4  # for each head of each row, and the chunk walks 11 tiles
