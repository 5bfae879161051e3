"""The kernels compile for real GPUs, from the very arguments that the backend launches them with.

Each variant is compiled once for each card, at a real model's widths. Triton's cache on disk spares a second run.
"""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from kvbaton.engine.backends.base import Norm, QkNorms, Recurrence, Weight
from kvbaton.engine.backends.batch import Batch
from kvbaton.engine.backends.codec import Codec
from kvbaton.engine.backends.coded import Coded
from kvbaton.engine.backends.cuda import delta_net, grouped, kernels, paged, quantized, sketches
from kvbaton.engine.backends.cuda.attention import choose
from kvbaton.engine.backends.cuda.backend import CudaBackend
from kvbaton.engine.backends.cuda.inputs import stage
from kvbaton.engine.backends.cuda.overflow import LongRow
from kvbaton.engine.backends.sparse import Sketches
from kvbaton.engine.kv.layout import KvLayout
from kvbaton.engine.model.formats import Format
from kvbaton.engine.model.spec import SILU, AttentionSpec, DeltaNetSpec, GateSpec, LatentSpec, RopeSpec
from kvbaton.engine.step import Row

from .harness import shard_of
from .standins import Machine, jitted

SHARED_BYTES = {80: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}  # 80's must also fit 86
LLAMA_8B = AttentionSpec(32, 8, 128, RopeSpec((1.0,) * 64))
WIDEST = AttentionSpec(7, 1, 256, RopeSpec((1.0,) * 128), qk_norm=True, sink_logits=True)
LATENT = AttentionSpec(128, 1, 576, RopeSpec((1.0,) * 32), latent=LatentSpec(512, 1536, 128, 128, True))
HIDDEN_SIZE, MLP_WIDTH = 4096, 14336
BATCHES = [
    [(0, 1)],
    [(5000, 1)] * 3,
    [(15, 1)] * 16,
    [(0, 2)],
    [(511, 1), (0, 160)],
    [(7, 1)] * 5 + [(9000, 17), (0, 1)],
]


@pytest.fixture(params=SHARED_BYTES)
def capability(request):
    return request.param


def compile_instead_of_running(monkeypatch, capability):
    """Returns a dict that collects each kernel's variants, by name."""
    machine = Machine(monkeypatch)
    machine.capability, machine.num_multiprocessors = divmod(capability, 10), 108
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    compiled = {}
    for _, name, kernel in jitted(delta_net, grouped, kernels, paged, quantized, sketches):

        def build(*args, warmup, name=name, run=kernel.run, **kwargs):
            compiled.setdefault(name, set()).add(run(*args, warmup=True, **kwargs))

        monkeypatch.setitem(vars(kernel), "run", build)
    return compiled


def compile_all(monkeypatch, capability, spec, dtype, kv_dtype="auto", block_size=32, invariant=False):
    """Every variant of every kernel that steps of many shapes call for, by name."""
    compiled = compile_instead_of_running(monkeypatch, capability)
    shard = shard_of(spec, replace(spec, window=4097), hidden_size=HIDDEN_SIZE, max_positions=16384)
    layout = KvLayout(shard, dtype, block_size, kv_dtype)
    codec = Codec(layout, torch.ones(2, spec.num_kv_heads, 3, spec.head_dim)) if layout.quantized else None
    backend = CudaBackend(layout, choose("triton", layout, block_size, invariant)[0], None)
    backend.attach(torch.empty(1, layout.block_bytes, dtype=torch.uint8), codec)

    def empty(*shape):
        return torch.empty(shape, dtype=getattr(torch, dtype))

    def forward(step):
        count = len(step.inputs.token_ids)
        head_norm = Norm(empty(spec.head_dim), 1e-5)
        norms = QkNorms(head_norm, head_norm) if spec.qk_norm else None
        backend.norm(empty(count, HIDDEN_SIZE), Norm(empty(HIDDEN_SIZE), 1e-5))
        kernels.gate(empty(count, 2 * MLP_WIDTH), SILU)
        for index, layer in enumerate(shard.layer_specs):
            qkv = empty(count, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim)
            queries = backend.rotate_and_append(step, index, layer.attention, qkv, norms)
            backend.attend(
                step, index, layer.attention, queries, torch.empty(spec.num_heads) if spec.sink_logits else None
            )

    for spans in BATCHES:
        backend.run(forward, Batch.of([Row(0, start, (0,) * n, (0,) * 10_000) for start, n in spans], block_size))
    return compiled


def assert_fit(kernels, capability, on_tensor_cores=True):
    assert kernels
    for kernel in kernels:
        assert kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_BYTES[capability], kernel.name
        assert "mma" in kernel.asm["ptx"] or not on_tensor_cores


def bfloat16(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def coded(format, input_order=None):
    """A projection of Llama-3-8B's, with groups wide enough for the widest tile of inputs."""
    codes = torch.empty(1024, HIDDEN_SIZE * format.bits // 8, dtype=torch.uint8)
    groups = torch.empty(1024, HIDDEN_SIZE // 128, dtype=torch.int32)
    return Weight(Coded(format, codes, groups, 128, HIDDEN_SIZE, input_order))


@pytest.mark.parametrize(("spec", "dtype"), [(LLAMA_8B, "bfloat16"), (WIDEST, "float16")], ids=["Llama", "widest"])
def test_kernels_fit_and_no_length_compiles_them_again(monkeypatch, capability, spec, dtype):
    compiled = compile_all(monkeypatch, capability, spec, dtype)
    counts = {name: len(variants) for name, variants in compiled.items()}
    assert counts == {"_rms_norm": 1, "_gate": 1, "_rotate_and_append": 1, "_attend": 2, "_merge": 1}
    assert_fit(set.union(*compiled.values()), capability, on_tensor_cores=False)
    for kernel in compiled["_attend"]:  # on tensor cores, with keys fetched ahead in pieces of 16 bytes
        assert "mma" in kernel.asm["ptx"] and "cp.async.cg" in kernel.asm["ptx"]


@pytest.mark.parametrize("kv_dtype", ["fp8", "int8", "int4", "int2"])
def test_quantized_kv_fits(monkeypatch, capability, kv_dtype):
    spec = replace(LLAMA_8B, sink_tokens=4) if kv_dtype == "int4" else LLAMA_8B
    compiled = compile_all(monkeypatch, capability, spec, "bfloat16", kv_dtype)
    assert (len(compiled["_append"]), len(compiled["_attend"])) == (1, 2)
    assert_fit(compiled["_append"] | compiled["_attend"], capability)


def test_invariant_attention_is_one_kernel_that_fits(monkeypatch, capability):
    (kernel,) = compile_all(monkeypatch, capability, LLAMA_8B, "bfloat16", invariant=True)["_attend"]
    assert_fit([kernel], capability)


@pytest.mark.parametrize(
    ("spec", "dtype"),
    [(LATENT, torch.bfloat16), (replace(LLAMA_8B, head_dim=512), torch.bfloat16), (WIDEST, torch.float32)],
    ids=["a latent", "Gemma 4's heads", "float32"],
)
def test_attention_with_one_size_of_tile_fits(monkeypatch, capability, spec, dtype):
    compiled = compile_instead_of_running(monkeypatch, capability)
    kv = torch.empty(1, 32, spec.num_kv_heads, spec.head_dim, dtype=dtype)
    rows = stage(Batch.of([Row(0, 0, (0,) * 64, (0, 0))], 32)).groups[0].chunks
    paged.attend(kv.new_empty(64, spec.num_heads, spec.head_dim), kv, kv, rows, spec)
    assert_fit(compiled["_attend"], capability, on_tensor_cores=dtype != torch.float32)


def test_the_kernels_of_latents_shared_kv_and_delta_nets_fit(monkeypatch, capability):
    compiled = compile_instead_of_running(monkeypatch, capability)
    inputs = stage(Batch.of([Row(0, 0, (0, 0), (0, 0))], 32, num_state_blocks=1))
    places = inputs.groups[0].blocks, inputs.positions
    rotation, norm, wide_rotation = torch.empty(2, 64), Norm(bfloat16(512), 1e-6), torch.empty(2, 512)
    kernels.append_latent(bfloat16(2, 576), norm, rotation, bfloat16(1, 32, 1, 576), *places)
    kernels.rotate(bfloat16(2, 128, 576), None, rotation)
    kernels.rotate(bfloat16(2, 8, 512), norm, wide_rotation)
    kv = bfloat16(1, 32, 2, 512)
    kernels.rotate_and_append(bfloat16(2, 12 * 512), QkNorms(norm, norm), wide_rotation, kv, kv, *places, True)

    heads = torch.empty(32)
    spec = DeltaNetSpec(num_key_heads=16, num_value_heads=32, key_dim=128, value_dim=128, conv_width=4)
    recurrence = Recurrence(spec, torch.empty(4, 8192), heads, heads, Norm(torch.empty(128), 1e-6))
    delta_net.recur(bfloat16(2, 12288), bfloat16(2, 64), recurrence, torch.empty(1, 32, 128 * 137), 0, inputs)
    assert compiled.keys() == {"_append_latent", "_rotate_heads", "_rotate_and_append", "_recur"}
    assert_fit(set.union(*compiled.values()), capability, on_tensor_cores=False)


def test_experts_kernels_fit_and_no_batch_compiles_them_again(monkeypatch, capability):
    compiled = compile_instead_of_running(monkeypatch, capability)
    matrix = Weight(bfloat16(32, 1024, 2880), bfloat16(32, 1024))
    for num_tokens in (1, 3, 16, 129, 2048):
        groups = grouped.group(torch.zeros(num_tokens, 4, dtype=torch.long), 32)
        gate_up = grouped.linear(bfloat16(num_tokens, 2880), matrix, groups)
        kernels.gate(gate_up, GateSpec(slope=1.702, limit=7.0, up_offset=1.0))
    assert (len(compiled["_multiply"]), len(compiled["_gate"])) == (2, 1)
    assert_fit(compiled["_multiply"], capability)


@pytest.mark.parametrize(
    ("matrix", "invariant"),
    [
        *(pytest.param(partial(coded, format), False, id=format.value) for format in Format),
        pytest.param(lambda: coded(Format.INT4, torch.empty(HIDDEN_SIZE, dtype=torch.int32)), False, id="shuffled"),
        pytest.param(lambda: Weight(bfloat16(1024, HIDDEN_SIZE)), True, id="invariant"),
    ],
)
def test_products_fit_and_no_batch_compiles_them_again(monkeypatch, capability, matrix, invariant):
    compiled, weight = compile_instead_of_running(monkeypatch, capability), matrix()
    for num_tokens in (1, 5, 16, 17, 2048):
        grouped.linear(bfloat16(num_tokens, HIDDEN_SIZE), weight, None, invariant)
    assert len(compiled["_multiply"]) == 2
    assert_fit(compiled["_multiply"], capability)
    if isinstance(weight.data, Coded) and weight.data.format is Format.FP8:  # many rows meet the card's FP8 products
        ptx = "".join(kernel.asm["ptx"] for kernel in compiled["_multiply"])
        assert ("e4m3.e4m3" in ptx or "kind::f8f6f4" in ptx) == (capability >= 89)


def test_adapters_products_fit(monkeypatch, capability):
    """Their rank is less than any tile."""
    compiled = compile_instead_of_running(monkeypatch, capability)
    for num_tokens in (1, 2048):
        groups = grouped.group(torch.zeros(num_tokens, dtype=torch.long), 3)
        narrow = grouped.linear(bfloat16(num_tokens, HIDDEN_SIZE), Weight(bfloat16(3, 8, HIDDEN_SIZE)), groups)
        grouped.linear(narrow, Weight(bfloat16(3, HIDDEN_SIZE, 8)), groups)
    assert_fit(compiled["_multiply"], capability)


@pytest.mark.parametrize("spec", [LLAMA_8B, LATENT], ids=["Llama", "a latent"])
def test_pieces_of_an_overflow_fit(monkeypatch, capability, spec):
    compiled = compile_instead_of_running(monkeypatch, capability)
    kv = bfloat16(1, 32, spec.num_kv_heads, spec.head_dim)
    rows = LongRow.of(Batch.of([Row(0, 4000, (0,) * 64, (0,) * 128)], 32), 0).alone
    for start in (0, 1024, 2048):
        piece = paged.Piece(start, start + 1024, paged.Softmax.of_no_keys(64 * spec.num_heads, spec.value_dim))
        paged.attend(bfloat16(64, spec.num_heads, spec.head_dim), kv, kv, rows, spec, piece=piece)
    assert len(compiled["_attend"]) == 1
    assert_fit(compiled["_attend"], capability)


def test_the_scores_of_sketches_fit(monkeypatch, capability):
    compiled = compile_instead_of_running(monkeypatch, capability)
    of_keys = Sketches(bfloat16(1, 8, 2, 128), torch.empty(1, 8, 32, 32, dtype=torch.uint8))
    sketches.score(torch.empty(1, 8, 4, 128), of_keys, torch.empty(1, 128, dtype=torch.int64))
    assert_fit(compiled["_score"], capability, on_tensor_cores=False)
