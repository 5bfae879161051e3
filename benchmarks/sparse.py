"""What `kv.sparse_tokens` keeps of a long context, beside exact attention and a window of the same size, and its speed.

    python benchmarks/sparse.py TEXT_FILE [--model MODEL] [--tokens 8000] [--sparse-tokens 1024] [--haystacks 2]

A haystack is a passage of the text with twenty facts planted at even depths. Each fact is asked for in three ways. The
question is prompt, and so exact. The answer is generated: it is given its first words, and must go on with all five
digits of the number. Perplexity is over the last tokens of each haystack, taken as generated.
"""

import argparse
import math
import os
import random
import re
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean, median

import torch

from kvbaton.engine.config import Config, Kv
from kvbaton.engine.kv.layout import KvLayout
from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.engine.model.shard import Shard
from kvbaton.engine.placement import Placement
from kvbaton.engine.runtime.load import load_runner, vector_paths
from kvbaton.engine.runtime.runner import ModelRunner
from kvbaton.engine.step import OverflowPlan, Row, SparseRow, StepPlan
from kvbaton.transfer.tiers.overflow import open_overflow, reserve_disk

BLOCK_SIZE, CHUNK, SCORED_TOKENS, NUM_DEPTHS, ROOM = 32, 256, 512, 5, 128
THINGS = (
    "lighthouse violin tractor glacier bakery submarine orchard telescope castle hospital "
    "volcano carousel windmill aquarium stadium pyramid vineyard helicopter monastery laundry"
)
QUESTIONS = (
    ("What is the secret number of the {}?", "The secret number of the {} is "),
    ("Which number does the text give for the {}?", "According to the text, the secret number of the {} is "),
    ("Tell me the {}'s secret number.", "The {}'s secret number is "),
)

Tokens = tuple[int, ...]
Encode = Callable[[str], Tokens]


class Context:
    """One sequence on a runner."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self.table = tuple(range(runner.info.num_blocks))

    def prefill(self, tokens: Tokens, start: int = 0) -> None:
        for first in range(0, len(tokens), CHUNK):
            self.runner.logits(StepPlan((Row(0, start + first, tokens[first : first + CHUNK], self.table),)))

    def logits(self, tokens: Tokens, start: int, sparse: bool, num_sketched: int = 0) -> torch.Tensor:
        mode = SparseRow(start, num_sketched) if sparse else None
        return self.runner.logits(StepPlan((Row(0, start, tokens, self.table, score_ids=tokens, sparse=mode),)))

    def step_ms(self, position: int, sparse: bool, before: Callable[[], None] = lambda: None) -> float:
        times_ms = []
        for _ in range(9):
            before()
            began_s = time.perf_counter()
            self.logits((100,), position, sparse, num_sketched=position // BLOCK_SIZE)
            times_ms.append((time.perf_counter() - began_s) * 1000)
        return median(times_ms)


def haystack(text: Tokens, length: int, seed: int, encode: Encode) -> tuple[Tokens, dict[str, int]]:
    """The tokens, and each thing's number in the order of depth."""
    rng = random.Random(seed)
    things = THINGS.split()
    numbers = {thing: rng.randrange(10_000, 100_000) for thing in rng.sample(things, len(things))}
    facts = [encode(f"\n\nThe secret number of the {thing} is {number}.\n\n") for thing, number in numbers.items()]
    tokens = encode("<|im_start|>user\n")
    between = (length - len(tokens) - sum(map(len, facts))) // len(facts)
    for index, fact in enumerate(facts):
        filler = text[seed * length + index * between :][:between]
        tokens += filler[: between // 2] + fact + filler[between // 2 :]
    return tokens, numbers


def recall(context: Context, length: int, numbers: dict[str, int], encode: Encode, sparse: bool) -> list[float]:
    """For each fact, the share of questions that get its number."""
    shares = []
    for thing, number in numbers.items():
        right = []
        for question, opening in QUESTIONS:
            asked = encode(f"\n\n{question.format(thing)}<|im_end|>\n<|im_start|>assistant\n")
            context.prefill(asked, length)
            answer, digits = encode(opening.format(thing)), encode(str(number))
            num_sketched = length // BLOCK_SIZE if shares or right else 0
            logits = context.logits(answer + digits[:-1], length + len(asked), sparse, num_sketched)
            right.append(tuple(logits[-len(digits) :].argmax(-1).tolist()) == digits)
        shares.append(mean(right))
    return shares


def loss(context: Context, passage: Tokens, sparse: bool) -> float:
    start = len(passage) - SCORED_TOKENS - 1
    logits = context.logits(passage[start:-1], start, sparse)
    return float(torch.nn.functional.cross_entropy(logits, torch.tensor(passage[start + 1 :])))


def print_speeds(context: Context, length: int, folder: str) -> None:
    """The context must hold that many tokens. It is moved to disk."""
    runner, position = context.runner, length - 1
    context.logits((100,), position, sparse=True)
    exact_ms, sparse_ms = (context.step_ms(position, sparse) for sparse in (False, True))
    first_block = runner.pool[0].clone()
    rest_ms = context.step_ms(0, sparse=False)
    runner.pool[0] = first_block
    print(
        f"\nIn the pool, a token takes {exact_ms:.0f} ms exactly, {sparse_ms:.0f} ms sparsely, {rest_ms:.0f} ms alone:"
    )
    print(f"sparse attention takes {(sparse_ms - rest_ms) / (exact_ms - rest_ms):.2f} of the time")

    num_blocks, num_in_pool = len(context.table), len(context.table) // 20
    plan = OverflowPlan("disk", num_in_pool, num_blocks - num_in_pool)
    overflow = open_overflow(Kv(disk_path=folder, disk_size=1), plan, runner.pool.shape[1], 0, 0)
    reserve_disk(overflow)
    overflow.blocks[:] = runner.pool[num_in_pool:]
    runner.attach_overflow(overflow)
    context.table = (*range(num_in_pool), *range(num_blocks, num_blocks + plan.num_blocks))
    context.logits((100,), position, sparse=True)

    def empty_the_page_cache() -> None:
        overflow.unload()
        os.fsync(overflow.file.fileno())
        os.posix_fadvise(overflow.file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    for name, before in (("the page cache", lambda: None), ("the disk", empty_the_page_cache)):
        exact_ms, sparse_ms = (context.step_ms(position, sparse, before) for sparse in (False, True))
        print(f"From {name}: {exact_ms:.0f} ms exactly, {sparse_ms:.0f} ms sparsely ({exact_ms / sparse_ms:.1f}x)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="it must use ChatML")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--sparse-tokens", type=int, default=1024)
    parser.add_argument("--haystacks", type=int, default=2)
    args = parser.parse_args()
    checkpoint, tokenizer = open_checkpoint(args.model)

    def encode(text: str) -> Tokens:
        return tuple(tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids)

    paragraphs = re.split(r"\n\s*\n", args.text.read_text(encoding="utf-8"))
    text = encode("\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs))
    if len(text) < args.haystacks * args.tokens:
        parser.error(f"{args.text} has {len(text)} tokens, which do not make {args.haystacks} haystacks")
    memory = (args.tokens + ROOM) * KvLayout(Shard.of(checkpoint.spec), "bfloat16", BLOCK_SIZE).token_bytes
    placement = Placement("cpu", os.cpu_count(), 1.0, vector_paths()[0])

    depths = [f"{100 * index // NUM_DEPTHS}-{100 * (index + 1) // NUM_DEPTHS}%" for index in range(NUM_DEPTHS)]
    print(
        "| Attention |", *(f"{depth} |" for depth in depths), "All | Perplexity |\n" + "|---" * (NUM_DEPTHS + 3) + "|"
    )
    window = {"window": args.sparse_tokens, "sink_tokens": 4}
    for kv, modes in (
        (window, {"window": False}),
        ({"sparse_tokens": args.sparse_tokens}, {"exact": False, "sparse": True}),
    ):
        config = Config(model=args.model, kv={"block_size": BLOCK_SIZE, "memory": memory} | kv)
        context = Context(load_runner(checkpoint, config, placement, partial(torch.zeros, dtype=torch.uint8)))
        shares = {name: [] for name in modes}
        losses = {name: [] for name in modes}
        for seed in range(args.haystacks):
            tokens, numbers = haystack(text, args.tokens, seed, encode)
            context.prefill(tokens)
            for name, sparse in modes.items():
                shares[name].append(recall(context, len(tokens), numbers, encode, sparse))
                losses[name].append(loss(context, tokens, sparse))  # last, as a sparse run changes the haystack's KV
        for name in modes:
            by_depth = torch.tensor(shares[name]).view(args.haystacks, NUM_DEPTHS, -1).mean((0, 2))
            cells = (f"{share:.0%} |" for share in (*by_depth, by_depth.mean()))
            print(f"| {name} |", *cells, f"{math.exp(mean(losses[name])):.2f} |", flush=True)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        print_speeds(context, args.tokens, folder)


if __name__ == "__main__":
    main()
