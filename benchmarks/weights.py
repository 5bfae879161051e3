"""For each `quantization`: the weights' memory, the time to load, perplexity, and the CPU kernels' speed.

    python benchmarks/weights.py TEXT_FILE [--model MODEL] [--passages 16] [--plot FILE]

The text is cut into passages of 512 tokens, and the second half of each is scored, as llama-perplexity does. The
formats take turns at each timing, which is the best of several rounds.
"""

import argparse
import math
import os
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean

import psutil
import torch
from cpu_kernels import BLOCK_SIZE, CHUNK, best_seconds, decode, play, prefill, table

from kvbaton.engine.config import Config
from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.engine.placement import Placement
from kvbaton.engine.runtime.load import load_runner, vector_paths
from kvbaton.engine.runtime.runner import ModelRunner
from kvbaton.engine.step import Row, StepPlan
from kvbaton.planner.report import align

LENGTH, BATCH, CONTEXT = 512, 32, 128
SPEEDS = {  # the tokens in each, its plans, and its repeats in a round
    "decode 1": (1, [decode([table(0, CONTEXT)], CONTEXT - 1)], 10),
    f"decode {BATCH}": (BATCH, [decode([table(row * CONTEXT, CONTEXT) for row in range(BATCH)], CONTEXT - 1)], 2),
    "prefill": (CHUNK, prefill(CHUNK, table(0, CHUNK)), 1),
}


@dataclass
class Loaded:
    runner: ModelRunner
    load_s: float
    weight_bytes: int
    perplexity: float
    speeds: dict[str, float]


def mapped_bytes() -> int:
    """What is resident in the slabs of packed weights. The whole process would count memory that loading freed."""
    regions = psutil.Process().memory_maps(grouped=False)
    return sum(region.rss for region in regions if region.path == "[anon]" and region.size >= 256 << 20)


def perplexity(runner: ModelRunner, passages: list[tuple[int, ...]]) -> float:
    logprobs = []
    half = LENGTH // 2
    for passage in passages:
        play(runner, [StepPlan((Row(0, 0, passage[:half], table(0, LENGTH)),))])
        runner.launch(StepPlan((Row(0, half, passage[half:], table(0, LENGTH), score_ids=passage[half + 1 :]),)))
        logprobs += [score.chosen for score in runner.collect()[0].scores]
    return math.exp(-mean(logprobs))


def plot(formats: dict[str, Loaded], model: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, each in formats.items():
        point = 100 * (each.perplexity / formats["auto"].perplexity - 1), each.speeds["decode 1"]
        axes.plot(*point, "o")
        axes.annotate(each.runner.info.weights.split()[0], point, xytext=(6, 4), textcoords="offset points", gid=name)
    axes.set(title=model, xlabel="perplexity over bfloat16's, %", ylabel="tokens/s of one stream", ylim=(0, None))
    axes.margins(0.12)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--formats", nargs="+", default=["int8", "fp8", "int4"], help="beside bfloat16")
    parser.add_argument("--passages", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    if not vector_paths():
        parser.error("the native CPU kernels are not built")

    checkpoint, tokenizer = open_checkpoint(args.model)
    token_ids = tuple(tokenizer.backend_tokenizer.encode(args.text.read_text(encoding="utf-8")).ids)
    if not 0 < args.passages <= len(token_ids) // LENGTH:
        parser.error(f"{args.text} has {len(token_ids)} tokens, which do not make {args.passages} passages")
    passages = [token_ids[index * LENGTH :][:LENGTH] for index in range(args.passages)]
    placement = Placement("cpu", os.cpu_count(), 1.0, vector_paths()[0])
    pool = torch.zeros(1 << 30, dtype=torch.uint8)  # which the formats take turns on

    formats = {}
    for name in ("auto", *args.formats):
        config = Config(model=args.model, quantization=name, kv={"block_size": BLOCK_SIZE, "memory": len(pool)})
        began_s, before_bytes = time.perf_counter(), mapped_bytes()
        runner = load_runner(checkpoint, config, placement, lambda _: pool)
        load_s, weight_bytes = time.perf_counter() - began_s, mapped_bytes() - before_bytes
        formats[name] = Loaded(runner, load_s, weight_bytes, perplexity(runner, passages), dict.fromkeys(SPEEDS, 0.0))
    for _ in range(args.rounds):
        for case, (num_tokens, plans, repeats) in SPEEDS.items():
            for each in formats.values():
                speed = num_tokens / best_seconds(partial(play, each.runner, plans), repeats)
                each.speeds[case] = max(each.speeds[case], speed)

    plain = formats["auto"]
    rows = [["weights", "load s", "GB", "perplexity", *SPEEDS]]
    for each in formats.values():
        memory = f"{each.weight_bytes / 1e9:.3f} ({each.weight_bytes / plain.weight_bytes:.3f}x)"
        quality = f"{each.perplexity:.3f} ({each.perplexity / plain.perplexity - 1:+.2%})"
        speeds = (f"{speed:.1f} ({speed / plain.speeds[case]:.2f}x)" for case, speed in each.speeds.items())
        rows.append([each.runner.info.weights, f"{each.load_s:.0f}", memory, quality, *speeds])
    print(f"{args.model} on {placement.vector_path}; speeds in tokens/s\n\n{align(rows)}")
    if args.plot:
        plot(formats, args.model, args.plot)


if __name__ == "__main__":
    main()
