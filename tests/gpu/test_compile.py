"""The kernels compile for real GPUs, from the very arguments that the backend launches them with."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from kvbaton.engine.backends.base import Norm, QkNorms, Weight
from kvbaton.engine.backends.batch import Batch
from kvbaton.engine.backends.codec import Codec
from kvbaton.engine.backends.cuda import delta_net, grouped, kernels, paged, quantized
from kvbaton.engine.backends.cuda.attention import choose
from kvbaton.engine.backends.cuda.backend import CudaBackend
from kvbaton.engine.kv.layout import KvLayout
from kvbaton.engine.model.decoder import Decoder
from kvbaton.engine.model.formats import Format
from kvbaton.engine.model.shard import Shard
from kvbaton.engine.model.spec import SILU, AttentionSpec, GateSpec, RopeSpec
from kvbaton.engine.model.weights import WeightReader
from kvbaton.engine.step import Row
from tests.coded import ARRANGEMENTS, random_coded
from tests.engine.harness import opened
from tests.families import saved_checkpoint

from .harness import shard_of
from .standins import Machine, jitted

SHARED_BYTES = {80: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}  # 80's must also fit 86
LLAMA_8B = AttentionSpec(32, 8, 128, RopeSpec((1.0,) * 64))
WIDEST = AttentionSpec(7, 1, 256, RopeSpec((1.0,) * 128), qk_norm=True, sink_logits=True)
HIDDEN_SIZE, MLP_WIDTH = 4096, 14336
BATCHES = [
    [(0, 1)],
    [(5000, 1)] * 3,
    [(15, 1)] * 16,
    [(0, 2)],
    [(511, 1), (0, 160)],
    [(7, 1)] * 5 + [(9000, 17), (0, 1)],
]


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
    for _, name, kernel in jitted(delta_net, grouped, kernels, paged, quantized):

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


@pytest.mark.parametrize(
    ("capability", "spec", "dtype"), [*((each, LLAMA_8B, "bfloat16") for each in SHARED_BYTES), (80, WIDEST, "float16")]
)
def test_kernels_fit_and_no_length_compiles_them_again(monkeypatch, capability, spec, dtype):
    compiled = compile_all(monkeypatch, capability, spec, dtype)
    counts = {name: len(variants) for name, variants in compiled.items()}
    assert counts == {"_rms_norm": 1, "_gate": 1, "_rotate_and_append": 1, "_attend": 2, "_merge": 1}
    for kernel in set.union(*compiled.values()):
        assert kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_BYTES[capability]
    for kernel in compiled["_attend"]:  # on tensor cores, with keys fetched ahead in pieces of 16 bytes
        assert "mma" in kernel.asm["ptx"] and "cp.async.cg" in kernel.asm["ptx"]


@pytest.mark.parametrize(
    ("capability", "spec", "dtype", "kv_dtype"),
    [
        (80, replace(LLAMA_8B, sink_tokens=4), "bfloat16", "int4"),
        (80, WIDEST, "float16", "fp8"),
        (90, LLAMA_8B, "bfloat16", "int8"),
        (120, LLAMA_8B, "bfloat16", "int2"),
    ],
)
def test_quantized_kernels_fit(monkeypatch, capability, spec, dtype, kv_dtype):
    compiled = compile_all(monkeypatch, capability, spec, dtype, kv_dtype)
    assert (len(compiled["_append"]), len(compiled["_attend"])) == (1, 2)
    for kernel in compiled["_append"] | compiled["_attend"]:
        assert "mma" in kernel.asm["ptx"] and kernel.metadata.shared <= SHARED_BYTES[capability]


@pytest.mark.parametrize("capability", [80, 90])
def test_invariant_attention_is_one_kernel(monkeypatch, capability):
    (kernel,) = compile_all(monkeypatch, capability, LLAMA_8B, "bfloat16", invariant=True)["_attend"]
    assert "mma" in kernel.asm["ptx"] and kernel.metadata.shared <= SHARED_BYTES[capability]


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_experts_kernels_fit_and_no_batch_compiles_them_again(monkeypatch, capability):
    compiled = compile_instead_of_running(monkeypatch, capability)
    matrix = Weight(torch.empty(32, 1024, 2880, dtype=torch.bfloat16), torch.empty(32, 1024, dtype=torch.bfloat16))
    for num_tokens in (1, 3, 16, 129, 2048):
        groups = grouped.group(torch.zeros(num_tokens, 4, dtype=torch.long), 32)
        gate_up = grouped.linear(torch.empty(num_tokens, 2880, dtype=torch.bfloat16), matrix, groups)
        kernels.gate(gate_up, GateSpec(slope=1.702, limit=7.0, up_offset=1.0))
    assert (len(compiled["_multiply"]), len(compiled["_gate"])) == (2, 1)
    for kernel in compiled["_multiply"]:
        assert "mma" in kernel.asm["ptx"] and kernel.metadata.shared <= SHARED_BYTES[capability]


@pytest.mark.parametrize(
    ("family", "overrides", "names"),
    [
        (
            "deepseek_v3",
            {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64},
            {"_append_latent", "_rotate_heads", "_attend"},
        ),
        ("gemma4", {"head_dim": 256, "global_head_dim": 512}, {"_rotate_and_append", "_rotate_heads", "_attend"}),
        ("qwen3_5_text", {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}, {"_recur"}),
    ],
    ids=["a latent", "wide heads", "a recurrent state"],
)
def test_kernels_fit_at_a_familys_real_widths(monkeypatch, tmp_path, family, overrides, names):
    checkpoint = opened(saved_checkpoint(tmp_path, family, **overrides))
    compiled = compile_instead_of_running(monkeypatch, 80)
    layout = KvLayout(Shard.of(checkpoint.spec), "bfloat16", 64)
    backend = CudaBackend(layout, choose("triton", layout, 64)[0], None)
    decoder = Decoder(layout.shard, WeightReader(checkpoint, torch.bfloat16), backend)
    backend.attach(torch.empty(1, layout.block_bytes, dtype=torch.uint8), None)
    rows = [Row(0, start, (0,) * length, (0,) * 100) for start, length in [(500, 1), (0, 20)]]
    decoder.run(Batch.of(rows, 64, layout.num_groups, layout.num_state_blocks))
    assert names <= compiled.keys()
    for kernel in set.union(*compiled.values()):
        assert kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_BYTES[80]


@pytest.mark.parametrize(
    ("format", "arrangement"), [*((format, "even") for format in Format), (Format.INT4, "shuffled")]
)
def test_products_with_quantized_weights_fit(monkeypatch, format, arrangement):
    matrix = Weight(random_coded(format, ARRANGEMENTS[arrangement])[0])
    compiled = compile_instead_of_running(monkeypatch, 80)
    for num_tokens in (1, 5, 16, 17, 2048):
        grouped.linear(torch.empty(num_tokens, 128, dtype=torch.bfloat16), matrix, None)
    assert len(compiled["_multiply"]) == 2
    for kernel in compiled["_multiply"]:
        assert "mma" in kernel.asm["ptx"] and kernel.metadata.shared <= SHARED_BYTES[80]


@pytest.mark.parametrize("capability", [89, 90])
def test_fp8_weights_meet_the_cards_fp8_products(monkeypatch, capability):
    matrix = Weight(random_coded(Format.FP8, ARRANGEMENTS["a short last group"])[0])
    compiled = compile_instead_of_running(monkeypatch, capability)
    grouped.linear(torch.empty(2048, 170, dtype=torch.bfloat16), matrix, None)
    (kernel,) = compiled["_multiply"]
    assert "e4m3.e4m3" in kernel.asm["ptx"] and kernel.metadata.shared <= SHARED_BYTES[80]
