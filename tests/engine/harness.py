"""Loads runners and drives them by hand, with transformers as the oracle."""

import json
import random
from dataclasses import replace
from functools import cache

import torch
from msgspec import structs
from safetensors.torch import load_file, save_file
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from kvbaton.engine.backends.overflow import Overflow
from kvbaton.engine.config import Config
from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.engine.placement import Placement
from kvbaton.engine.runtime.load import load_runner, vector_paths
from kvbaton.engine.step import OverflowPlan, Row, SparseRow, StepPlan
from kvbaton.transfer.io.descriptors import unnamed_file
from tests.checkpoints import VOCAB_SIZE, tiny_checkpoint

NATIVE = vector_paths()
FLOAT32_PATHS = [path for path in NATIVE if path != "avx512_bf16"]  # on which operands are not rounded
BACKENDS = [None, *NATIVE]
KV_ERRORS = {"fp8": 0.03, "int8": 0.009, "int4": 0.11, "int2": 0.37}  # what rounding Gaussian numbers costs, and a bit


def poisoned(num_bytes):
    """A pool in which every number is NaN, in any dtype, so that reading an unwritten slot shows."""
    return torch.full((num_bytes,), 0xFF, dtype=torch.uint8)


@cache
def opened(model):
    return open_checkpoint(str(model), None)[0]


def load(model, path, *, block_size=16, memory="4MiB", threads=1, group=None, kv=None, sharing=None, **settings):
    config = Config(model=str(model), kv={"block_size": block_size, "memory": memory} | (kv or {}), **settings)
    return load_runner(opened(model), config, Placement("cpu", threads, 0.5, path, group, sharing), poisoned)


def with_overflow(runner, tier, first_index, num_blocks):
    """The runner, with a poisoned overflow, and a shuffled table that ends there."""
    block_bytes = runner.pool.shape[1]
    file = unnamed_file("overflow")
    file.write(b"\xff" * num_blocks * block_bytes)
    runner.attach_overflow(Overflow(OverflowPlan(tier, first_index, num_blocks), file, block_bytes))
    info = runner.info
    table = list(tables(runner, (first_index + num_blocks) * info.block_size)[0])
    outside = random.Random(0).sample(range(info.num_blocks, info.num_blocks + num_blocks), num_blocks)
    table[info.num_state_blocks + first_index * info.num_groups :: info.num_groups] = outside
    return runner, tuple(table)


def sparse_logits(runner, token_ids, blocks, first_position, chunk=1):
    """Those of every position from `first_position` on, after an exact prompt."""
    logits(runner, token_ids[:first_position], blocks)
    found, num_sketched = [], 0
    for start in range(first_position, len(token_ids), chunk):
        sparse = SparseRow(first_position, num_sketched)
        found.append(
            runner.logits(StepPlan((structs.replace(row(token_ids, blocks, start, start + chunk), sparse=sparse),)))
        )
        num_sketched = (start + chunk - 1) // runner.info.block_size
    return torch.cat(found)


def prompt(length, seed=0):
    rng = random.Random(seed)
    return tuple(rng.randrange(VOCAB_SIZE) for _ in range(length))


def oracle(model, token_ids, dtype=torch.float32, window=None, sink_tokens=0, attention="sdpa"):
    """The logits of every position, from a plain forward pass. A window is given as an explicit mask."""
    positions = torch.arange(len(token_ids))
    distance = positions[:, None] - positions
    mask = ((distance >= 0) & ((distance < window) | (positions < sink_tokens)))[None, None] if window else None
    with torch.no_grad():
        is_multimodal = hasattr(AutoConfig.from_pretrained(model), "text_config")
        loader = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
        network = loader.from_pretrained(
            model, dtype=dtype, attn_implementation=attention, experts_implementation="eager"
        )
        return network(input_ids=torch.tensor([token_ids]), attention_mask=mask, use_cache=False).logits[0].float()


def oracle_over(model, token_ids, runner, blocks, **mask):
    """The oracle's logits when it attends to the runner's KV, and the errors of each layer's keys and values."""
    errors = []

    def attend(module, queries, keys, values, *args, **kwargs):
        found = runner.lookup(module.layer_idx, blocks, len(token_ids))
        stored = [part.float().cpu().transpose(0, 1)[None] for part in found]
        errors.extend(((a - b).norm() / b.norm()).item() for a, b in zip(stored, (keys, values), strict=True))
        return sdpa_attention_forward(module, queries, *stored, *args, **kwargs)

    AttentionInterface.register("stored", attend)
    return oracle(model, token_ids, attention="stored", **mask), errors


def unlike_layers(folder, token_ids):
    """A checkpoint whose two layers come from Llamas of different shapes, and the logits that transformers gives it."""
    first = tiny_checkpoint(folder / "first")
    yarn = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}
    second = tiny_checkpoint(folder / "second", num_attention_heads=16, intermediate_size=80, rope_parameters=yarn)

    network, donor = (AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32) for each in (first, second))
    network.model.layers[1] = donor.model.layers[1]

    def use_the_donors_rope(module, args, kwargs):
        return args, kwargs | {"position_embeddings": donor.model.rotary_emb(args[0], kwargs["position_ids"])}

    network.model.layers[1].register_forward_pre_hook(use_the_donors_rope, with_kwargs=True)
    with torch.no_grad():
        expected = network(torch.tensor([token_ids]), use_cache=False).logits[0]

    spec, donor_spec = opened(first).spec, opened(second).spec
    tensors = replace(spec.tensors, layers=(spec.tensors.layers[0], donor_spec.tensors.layers[1]))
    spec = replace(spec, layers=(spec.layers[0], donor_spec.layers[1]), tensors=tensors)
    save_file(network.state_dict(), folder / "model.safetensors")
    return replace(opened(first), folder=str(folder), spec=spec), expected


def tables(runner, *lengths, seed=0):
    """Disjoint, shuffled blocks for sequences of these lengths."""
    free = random.Random(seed).sample(range(runner.info.num_blocks), runner.info.num_blocks)
    info = runner.info
    sizes = [info.num_state_blocks + -(-length // info.block_size) * info.num_groups for length in lengths]
    return [tuple(free.pop() for _ in range(size)) for size in sizes]


def row(token_ids, blocks, start=0, end=None):
    """A chunk for which `runner.logits` returns every position."""
    chunk = token_ids[start:end]
    return Row(0, start, chunk, blocks, score_ids=chunk)


def logits(runner, token_ids, blocks=None, *, start=0, chunk=None):
    """The logits of every position from `start` on, computed in chunks."""
    blocks = blocks or tables(runner, len(token_ids))[0]
    chunk = chunk or len(token_ids)
    rows = (row(token_ids, blocks, first, first + chunk) for first in range(start, len(token_ids), chunk))
    return torch.cat([runner.logits(StepPlan((each,))) for each in rows])


def with_holes(runner, blocks, start):
    """The table of a row that starts at `start`, once the blocks that it cannot see have been freed."""
    info = runner.info
    first, end = -(-info.sink_tokens // info.block_size), (start + 1 - info.window) // info.block_size
    return tuple(0 if first <= index < end else block for index, block in enumerate(blocks))


def assert_matches(actual, expected, path):
    """The reference backend is float32 throughout. The native one keeps KV, and on one path operands, in bfloat16."""
    assert actual.shape == expected.shape
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < (1e-4 if path is None else 0.06)
    assert errors.mean() < (1e-4 if path is None else 0.02)


def assert_beats_bfloat16(actual, expected, in_bfloat16):
    """For a path that rounds operands to bfloat16: at most positions it is closer than transformers in that type."""

    def usual_errors(found):
        return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(torch.tensor([0.5, 0.75]))

    assert (usual_errors(actual) < usual_errors(in_bfloat16)).all()


def shard(folder):
    """Split a checkpoint's weights into two files and an index."""
    weights = load_file(folder / "model.safetensors")
    files = {name: f"model-{1 + index % 2}.safetensors" for index, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in weights if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "model.safetensors").unlink()
    return folder
