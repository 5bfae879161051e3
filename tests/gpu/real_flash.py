"""Calls the real flash-attn-4 as the backend does, on fake tensors. It runs in a process of its own.

The library then selects and compiles its kernels for the card that the environment names, and launches nothing.
"""

import os
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

from kvbaton.engine import defaults
from kvbaton.engine.backends.cuda import device
from kvbaton.engine.backends.cuda.attention import choose
from kvbaton.engine.backends.cuda.backend import CudaBackend
from kvbaton.engine.backends.cuda.graphs import GraphLimits
from kvbaton.engine.backends.cuda.inputs import Inputs, Shape
from kvbaton.engine.backends.views import kv_view
from kvbaton.engine.kv.layout import KvLayout
from kvbaton.engine.model.spec import AttentionSpec, RopeSpec

from .harness import shard_of
from .standins import Machine

FAKE = FakeTensorMode()
NUM_MULTIPROCESSORS = 132
TARGETS = {80: "sm_80", 89: "sm_89", 90: "sm_90a", 100: "sm_100a", 120: "sm_120a"}
LLAMA_8B = AttentionSpec(32, 8, 128, RopeSpec(()))
DEFAULTS = GraphLimits(defaults.MAX_BATCH["cuda"], defaults.CHUNK_TOKENS["cuda"], 1 << 17)
NUM_TOKENS = (2, 7, 16, 32, 36, 37, 64, 65, 73, 128, 129, 256, 257, 384, 512, 1000, 2048, 2303, 2559)
NUM_ROWS = (1, 2, 3, 8, 31, 256, 257, 512)


@cache
def fake_tensor(shape, strides, dtype):
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


def on_a_fake_gpu(function):
    """A torch that is built without CUDA cannot index such tensors, so they are made only as the library is called."""

    def faked(tensor):
        return fake_tensor(tensor.shape, tensor.stride(), tensor.dtype)

    def call(*args, **options):
        with FAKE:
            args, options = tree_map_only(torch.Tensor, faked, (args, options))
            return function(*args, **options)

    return call


class Attention:
    def __init__(self, capability, *specs):
        os.environ.update(FLASH_ATTENTION_ARCH=f"sm_{capability}", FLASH_ATTENTION_NUM_SMS=str(NUM_MULTIPROCESSORS))
        layout = KvLayout(shard_of(*specs), "bfloat16", defaults.BLOCK_SIZE)
        self.kernels, _ = choose("flash-attn-4", layout, None)
        from flash_attn import cute  # only now that `choose` has set its variables

        self.library = cute.interface
        self.library._get_device_arch.cache_clear()
        cute.flash_attn_varlen_func = on_a_fake_gpu(self.library.flash_attn_varlen_func)
        self.layout = replace(layout, block_size=self.kernels.block_size)
        self.pool = torch.empty(10, self.layout.block_bytes, dtype=torch.uint8)

    def warm(self, limits):
        backend = CudaBackend(self.layout, self.kernels, None)
        backend.attach(self.pool, None)
        backend.warm_attention(limits)

    def serve(self, limits):
        """Chunks of many shapes within the limits, as a step or a graph has them."""
        keys, values = kv_view(self.pool, self.layout, 0).unbind(1)
        for (num_rows, width), num_tokens in product(zip(NUM_ROWS, (1, 1024, 3, 64) * 2, strict=True), NUM_TOKENS):
            if num_rows <= limits.max_batch and num_tokens <= limits.most_tokens:
                rows = Inputs(Shape(num_tokens, 0, num_rows, num_tokens, 0, width), 1, 0, None).groups[0].chunks
                for spec in self.layout.layers:
                    queries = keys.new_empty(num_tokens, spec.num_heads, spec.head_dim)
                    assert self.kernels.chunks(queries, keys, values, rows, spec).shape == queries.shape

    @contextmanager
    def only_selecting(self):
        """Gives the kernels that the calls within would have to compile."""
        missing = set()
        token = self.library._compile_misses.set(missing)
        yield missing
        self.library._compile_misses.reset(token)


def count_variants():
    """By case: how many kernels warming selects, and how many others serving does."""
    sliding = replace(LLAMA_8B, window=4096)
    cases = {f"sm_{each}": (each, DEFAULTS, LLAMA_8B) for each in TARGETS} | {
        "many rows": (90, GraphLimits(512, 2048, 0), LLAMA_8B),
        "many rows of many heads": (100, GraphLimits(512, 2048, 0), replace(LLAMA_8B, num_heads=256)),
        "two rows": (100, GraphLimits(2, 256, 0), LLAMA_8B),
        "no groups": (100, GraphLimits(8, 300, 0), replace(LLAMA_8B, num_heads=8, head_dim=64)),
        "groups of seven": (100, GraphLimits(2, 512, 0), replace(LLAMA_8B, num_heads=56)),
        "some layers slide": (100, GraphLimits(8, 512, 0), LLAMA_8B, sliding),
    }
    counts = {}
    for name, (capability, limits, *specs) in cases.items():
        attention = Attention(capability, *specs)
        with attention.only_selecting() as warmed:
            attention.warm(limits)
        with attention.only_selecting() as served:
            attention.serve(limits)
        counts[name] = [len(warmed), len(served - warmed)]
    return counts


def compile_for(capability):
    """Returns the key tile of each kernel that is compiled."""
    from cutlass.cutlass_dsl import CuTeDSL

    os.environ["CUTE_DSL_ARCH"] = CuTeDSL._get_dsl().envar.arch = TARGETS[capability]
    attention = Attention(capability, LLAMA_8B)
    # The one thing that compiling asks of a driver, for the grid of sm_100's kernel for many short chunks.
    card = SimpleNamespace(get_device_multiprocessor_count=lambda: NUM_MULTIPROCESSORS)
    sys.modules["flash_attn.cute.tile_scheduler"].HardwareInfo = lambda: card
    compiled = attention.library._flash_attn_fwd.compile_cache.cache
    before = set(compiled)
    attention.warm(DEFAULTS)
    return [config.tile_n for config, *_ in set(compiled) - before]


def report():
    Machine(pytest.MonkeyPatch())
    return {
        "variants": count_variants(),
        "key_tiles": {capability: compile_for(capability) for capability in TARGETS},
        "block_size": Attention(90, LLAMA_8B).layout.block_size,
        "num_cached": len(list(Path(device.cache_folder()).rglob("*.o"))),
    }
