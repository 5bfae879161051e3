"""Times the runner alone, with no cluster around it, beside this machine's ceilings as measured in the same run.

    python benchmarks/cpu_kernels.py [MODEL] [--backends avx2 reference] [--threads N] [--cases decode mixed]

Each figure is the best of several rounds, since a busy machine only ever adds time.
"""

import argparse
import os
import random
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from kvbaton.engine.config import Config
from kvbaton.engine.kv.layout import KvLayout
from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.engine.model.shard import Shard
from kvbaton.engine.model.spec import ModelSpec
from kvbaton.engine.placement import Placement
from kvbaton.engine.request import Sampling
from kvbaton.engine.runtime.load import load_runner, vector_paths
from kvbaton.engine.runtime.runner import ModelRunner
from kvbaton.engine.scheduling.cost import unread_share
from kvbaton.engine.step import Row, SampleRequest, StepPlan

GREEDY = SampleRequest(Sampling(), 0)
BLOCK_SIZE, CHUNK = 32, 256
BATCH, PROMPT, OUTPUT = 32, 256, 128
POOL_TOKENS = BATCH * (PROMPT + OUTPUT)


@dataclass(frozen=True)
class Case:
    name: str
    plans: list[StepPlan]
    repeats: int


def best_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def ceilings(num_threads: int) -> tuple[float, float]:
    """FLOP/s of torch's best large matrix product, and bytes/s of reading a gigabyte."""
    torch.set_num_threads(num_threads)
    square, block = torch.randn(2048, 2048), torch.ones(1 << 28)
    kinds = [square, square.bfloat16()] if "avx512_bf16" in vector_paths() else [square]
    seconds = min(best_seconds(lambda matrix=matrix: matrix @ matrix, 10) for matrix in kinds)
    return 2 * 2048**3 / seconds, block.nbytes / best_seconds(block.sum, 10)


def tokens(count: int, seed: int) -> tuple[int, ...]:
    return tuple(random.Random(seed).choices(range(100, 250), k=count))


def table(first_token: int, num_tokens: int) -> tuple[int, ...]:
    return tuple(range(first_token // BLOCK_SIZE, -(-(first_token + num_tokens) // BLOCK_SIZE)))


def prefill(length: int, blocks: tuple[int, ...], seed: int = 0) -> list[StepPlan]:
    prompt = tokens(length, seed)
    return [
        StepPlan(
            (Row(seed, start, prompt[start : start + CHUNK], blocks, GREEDY if start + CHUNK >= length else None),)
        )
        for start in range(0, length, CHUNK)
    ]


def decode(tables: list[tuple[int, ...]], position: int) -> StepPlan:
    return StepPlan(tuple(Row(index, position, tokens(1, index), each, GREEDY) for index, each in enumerate(tables)))


def cases() -> list[Case]:
    own = [table(index * (PROMPT + OUTPUT), PROMPT + OUTPUT) for index in range(BATCH)]
    shared = [table(0, 2048) + table(2048 + index * 96, 96) for index in range(BATCH)]
    chunk = Row(BATCH, 256, tokens(40, 0), own[-1], None)
    return [
        Case("prefill 256", prefill(256, table(0, 256)), 10),
        Case("prefill 4,096", prefill(4096, table(0, 4096)), 2),
        Case("decode 1 at 192", [decode(own[:1], 192)], 60),
        Case("decode 1 at 4,096", [decode([table(0, 4097)], 4096)], 40),
        Case("decode 32 at 320", [decode(own, 320)], 30),
        Case("decode 32 at 2,128, sharing 2,048", [decode(shared, 2128)], 20),
        Case("mixed 8 at 320 and a chunk of 40", [StepPlan((*decode(own[:8], 320).rows, chunk))], 20),
    ]


def needs(spec: ModelSpec, plans: list[StepPlan]) -> tuple[int, int]:
    """The FLOPs that the plans cannot do without, and the bytes of bfloat16 weights and KV that they must read."""
    attention = spec.layers[0].attention  # the layers are alike
    num_layers = len(spec.layers)
    query_size = attention.num_heads * attention.head_dim
    kv_size = 2 * attention.num_kv_heads * attention.head_dim
    qkv_weights = spec.hidden_size * (query_size + kv_size)
    mlp_width = sum(mlp.width for mlp in spec.layers[0].mlps)
    later_weights = spec.hidden_size * (query_size + 3 * mlp_width)  # that a token meets after a layer's attention
    experts = spec.layers[0].experts
    expert_weights = 3 * spec.hidden_size * experts.mlp.width * experts.num_experts if experts else 0
    head_weights = spec.hidden_size * spec.vocab_size
    num_products = 0
    num_read = 0
    for plan in plans:
        blocks = set()
        for row in plan.rows:
            count = len(row.token_ids)
            end = row.start + count
            num_products += num_layers * count * (qkv_weights + later_weights + query_size * (row.start + end + 1))
            num_products -= (count - 1) * later_weights  # the last layer finishes one token only
            if row.sample is not None:
                num_products += head_weights
            blocks.update(row.blocks[: end // BLOCK_SIZE])
        num_read += num_layers * (qkv_weights + later_weights + kv_size * len(blocks) * BLOCK_SIZE)
        num_tokens = sum(len(row.token_ids) for row in plan.rows)
        further_share = unread_share(spec.chosen_share, 1) - unread_share(spec.chosen_share, num_tokens)
        num_read += round(num_layers * expert_weights * further_share)
        if any(row.sample for row in plan.rows):
            num_read += head_weights
    return 2 * num_products, 2 * num_read


def play(runner: ModelRunner, plans: list[StepPlan]) -> None:
    for plan in plans:
        runner.launch(plan)
        runner.collect()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    choices = [*vector_paths(), "reference"]
    parser.add_argument("--backends", nargs="+", choices=choices, default=choices[:1])
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--cases", nargs="+", default=[""], help="only those whose names start with one of these")
    args = parser.parse_args()

    checkpoint, _ = open_checkpoint(args.model)
    spec = checkpoint.spec
    flops, bandwidth = ceilings(args.threads)
    print(f"{args.threads} threads: torch multiplies at {flops / 1e9:.0f} GFLOP/s and reads {bandwidth / 1e9:.1f} GB/s")
    for backend in args.backends:
        path = None if backend == "reference" else backend
        token_bytes = KvLayout(Shard.of(spec), "bfloat16" if path else "float32", BLOCK_SIZE).token_bytes
        config = Config(model=args.model, kv={"block_size": BLOCK_SIZE, "memory": POOL_TOKENS * token_bytes})
        placement = Placement("cpu", args.threads, 1.0, path)
        runner = load_runner(checkpoint, config, placement, lambda size: torch.zeros(size, dtype=torch.uint8))
        print(f"\n{runner.info.backend:36}{'ms':>9}{'GFLOP/s':>16}{'GB/s':>15}")
        for case in cases():
            if not case.name.startswith(tuple(args.cases)):
                continue
            seconds = best_seconds(lambda runner=runner, case=case: play(runner, case.plans), case.repeats)
            rate, traffic = (amount / seconds for amount in needs(spec, case.plans))
            print(
                f"{case.name:36}{seconds * 1e3:9.1f}{rate / 1e9:9.0f} ({rate / flops:4.0%})"
                f"{traffic / 1e9:8.1f} ({traffic / bandwidth:4.0%})"
            )


if __name__ == "__main__":
    main()
