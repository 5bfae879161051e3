"""Times the runner alone on one GPU, beside the GPU's ceilings and transformers, all measured in the same run.

    python benchmarks/gpu.py [--attention triton] [--batches 1 16] [--compile]
    python benchmarks/gpu.py --tiny --device cpu    # only shows that this script works

The model has Llama-3-8B's shape and random weights, so nothing is downloaded. The default batches need a 40 GB GPU.
Each figure is the best of three rounds. The second table has what serving adds to greedy rows of equal length, for the
largest batch: each case's step, and how much of that the host spends in launching it.
"""

import argparse
import gc
import time
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from kvbaton.check.rates import best_seconds, ceilings
from kvbaton.engine.config import Config
from kvbaton.engine.kv.layout import KvLayout
from kvbaton.engine.model.families.table import tensor_table
from kvbaton.engine.model.shard import Shard
from kvbaton.engine.model.spec import AttentionSpec, Checkpoint, LayerSpec, MlpSpec, ModelSpec, RopeSpec
from kvbaton.engine.model.tensors import TensorSpec
from kvbaton.engine.placement import Placement
from kvbaton.engine.request import Sampling
from kvbaton.engine.runtime.load import load_runner, vector_paths
from kvbaton.engine.runtime.runner import ModelRunner
from kvbaton.engine.step import Row, SampleRequest, StepPlan

GREEDY = SampleRequest(Sampling(), 0)
TOP_P = Sampling(temperature=0.8, top_p=0.9)
PENALIZED = Sampling(temperature=0.8, top_p=0.9, frequency_penalty=0.5, repetition_penalty=1.1)
BANDWIDTH_TARGET, MATRIX_TARGET = 0.8, 0.6  # of decode at batch 1, and of prefill
THETA, MAX_POSITIONS, LARGEST_BLOCK = 5e5, 16384, 256


@dataclass(frozen=True)
class Scale:
    spec: ModelSpec
    prompts: tuple[int, ...]  # the lengths that are prefilled
    context: int  # where decoding starts
    num_steps: int
    chunks: tuple[int, ...]  # the sizes that run beside decoding rows
    side: int  # of the square matrices that find the ceilings


def llama(vocab: int, hidden: int, mlp: int, heads: int, kv_heads: int, layers: int) -> ModelSpec:
    dim = hidden // heads
    frequencies = tuple(THETA ** (-index / dim) for index in range(0, dim, 2))
    specs = (LayerSpec(AttentionSpec(heads, kv_heads, dim, RopeSpec(frequencies)), MlpSpec(mlp)),) * layers
    return ModelSpec(vocab, MAX_POSITIONS, hidden, specs, tensor_table(vocab, hidden, specs), norm_eps=1e-5)


LLAMA_8B = llama(128256, 4096, 14336, 32, 8, 32)
FULL = Scale(LLAMA_8B, prompts=(2048, 8192), context=1024, num_steps=128, chunks=(64, 512), side=4096)
TINY = Scale(llama(256, 64, 128, 4, 2, 2), prompts=(24,), context=8, num_steps=8, chunks=(6,), side=128)


@dataclass(frozen=True)
class Traffic:
    """The same rows in step after step."""

    contexts: list[int]  # where each row starts to decode
    sampling: Sampling = GREEDY.sampling
    chunk: int = 0  # the tokens of one more row, which is a new prompt in every step


class GivenWeights(dict):
    """Stands in for a checkpoint's files. It lets go of what is read, so the GPU never holds the model twice."""

    def read(self, tensor: TensorSpec, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.pop(tensor.name).to(dtype=dtype)

    read_matrix = read

    def identity(self) -> str:
        return "random"


def matrix_weights(spec: ModelSpec) -> tuple[int, int]:
    """How many weights a layer has before its attention, and after."""
    attention = spec.layers[0].attention
    width = attention.num_heads * attention.head_dim
    before = spec.hidden_size * (width + 2 * attention.num_kv_heads * attention.head_dim)
    return before, spec.hidden_size * (width + 3 * spec.layers[0].mlp.width)


def token_bytes(spec: ModelSpec) -> int:
    return KvLayout(Shard.of(spec), "bfloat16", 1).token_bytes


def decode_bytes(spec: ModelSpec, num_cached: float) -> float:
    weights = len(spec.layers) * sum(matrix_weights(spec)) + spec.vocab_size * spec.hidden_size
    return 2 * weights + num_cached * token_bytes(spec)


def prefill_flops(spec: ModelSpec, length: int) -> float:
    """Only what the runner computes: causal attention, and nothing after the last layer's attention."""
    before, after = matrix_weights(spec)
    products = 2 * length * (len(spec.layers) * (before + after) - after)
    attention = spec.layers[0].attention
    return products + len(spec.layers) * 2 * length**2 * attention.num_heads * attention.head_dim


@torch.no_grad()
def time_transformers(scale: Scale, tokens: torch.Tensor, options: argparse.Namespace):
    """Seconds for each prompt and for each batch's step, the logits after the first row's context, and the weights."""
    spec, device = scale.spec, options.device
    layer = spec.layers[0]
    config = LlamaConfig(
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        intermediate_size=layer.mlp.width,
        num_hidden_layers=len(spec.layers),
        num_attention_heads=layer.attention.num_heads,
        num_key_value_heads=layer.attention.num_kv_heads,
        max_position_embeddings=MAX_POSITIONS,
        rms_norm_eps=spec.norm_eps,
        rope_parameters={"rope_type": "default", "rope_theta": THETA},
        eos_token_id=None,
    )
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    tokens = tokens.to(device)
    prefill = [best_seconds(partial(model, tokens[:1, :n], logits_to_keep=1), device) for n in scale.prompts]
    decode = []
    for batch in options.batches:
        given = tokens[:batch, : scale.context]
        cache = {"cache_implementation": "static"} if options.compile else {}
        generate = partial(model.generate, given, attention_mask=torch.ones_like(given), do_sample=False, **cache)
        whole, first = (best_seconds(partial(generate, max_new_tokens=n), device) for n in (scale.num_steps + 1, 1))
        decode.append((whole - first) / scale.num_steps)
    logits = model(tokens[:1, : scale.context], logits_to_keep=1).logits[0, 0].float()
    return prefill, decode, logits, GivenWeights(model.state_dict())


def load(scale: Scale, weights: GivenWeights, options: argparse.Namespace) -> ModelRunner:
    max_batch, device = max(options.batches), options.device
    num_tokens = max_batch * (scale.context + scale.num_steps + LARGEST_BLOCK) + max(scale.prompts) + LARGEST_BLOCK
    memory = num_tokens * token_bytes(scale.spec)
    config = Config(
        model="random", dtype="bfloat16", attention=options.attention, max_batch=max_batch, kv={"memory": memory}
    )
    checkpoint = Checkpoint("random", None, None, (), "llama", scale.spec, frozenset(), {}, "")
    placement = Placement(device, torch.get_num_threads(), 1.0, next(iter(vector_paths()), None))
    allocate = partial(torch.zeros, dtype=torch.uint8, device=device)
    return load_runner(checkpoint, config, placement, allocate, lambda *_: weights)


def run(runner: ModelRunner, plans: list[StepPlan]) -> float:
    """As a worker does, with as many steps in flight as the runner takes. Returns the seconds spent in launching."""
    ahead = runner.info.depth - 1
    launching = 0.0
    for index in range(len(plans) + ahead):
        if index < len(plans):
            start = time.perf_counter()
            runner.launch(plans[index])
            launching += time.perf_counter() - start
        if index >= ahead:
            runner.collect()
    return launching


def tables(runner: ModelRunner, *lengths: int) -> list[tuple[int, ...]]:
    ends = accumulate((-(-length // runner.info.block_size) for length in lengths), initial=0)
    return [tuple(range(start, end)) for start, end in pairwise(ends)]


def prefill_plans(runner: ModelRunner, prompt: list[int], blocks: tuple[int, ...]) -> list[StepPlan]:
    size = runner.info.chunk_tokens
    return [
        StepPlan((Row(0, at, tuple(prompt[at : at + size]), blocks, GREEDY if at + size >= len(prompt) else None),))
        for at in range(0, len(prompt), size)
    ]


def time_steps(runner: ModelRunner, traffic: Traffic, prompts: list[list[int]], num_steps: int) -> tuple[float, float]:
    """The seconds of one step, and of launching it."""
    *all_blocks, chunk_blocks = tables(runner, *(context + num_steps for context in traffic.contexts), traffic.chunk)
    histories = [prompt[:context] for prompt, context in zip(prompts, traffic.contexts, strict=False)]
    for history, blocks in zip(histories, all_blocks, strict=True):
        run(runner, prefill_plans(runner, history, blocks))

    def decoding_row(index: int, step: int) -> Row:
        continues = step > 0
        is_carried = continues and runner.info.depth > 1
        history = [*histories[index], *[1] * (step - is_carried)] if traffic.sampling.has_penalty else ()
        sample = SampleRequest(traffic.sampling, step, history, is_carried, continues)
        start = traffic.contexts[index] + step
        return Row(index, start, (1,), all_blocks[index], sample, index if is_carried else None, continues=continues)

    chunks = [Row(len(histories), 0, tuple(prompts[0][: traffic.chunk]), chunk_blocks)] if traffic.chunk else []
    plans = [
        StepPlan((*(decoding_row(index, step) for index in range(len(histories))), *chunks))
        for step in range(num_steps)
    ]
    launching: list[float] = []
    whole = best_seconds(lambda: launching.append(run(runner, plans)), runner.pool.device.type)
    return whole / num_steps, min(launching) / num_steps


def serving_cases(scale: Scale, batch: int) -> dict[str, Traffic]:
    even = [scale.context] * batch
    longest = min(max(scale.prompts), scale.context * (batch + 1) // 2)
    others = (scale.context * batch - longest) // max(batch - 1, 1)  # so that the same KV is read in all
    cases = {
        "greedy": Traffic(even),
        "top-p": Traffic(even, TOP_P),
        "top-p and penalties": Traffic(even, PENALIZED),
        f"ragged, with one row of {longest:,} tokens": Traffic([longest, *[others] * (batch - 1)]),
    }
    return cases | {f"mixed, with a chunk of {size}": Traffic(even[1:], chunk=size) for size in scale.chunks}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--attention", choices=["auto", "flash-attn", "flash-attn-4", "triton"], default="auto")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--compile", action="store_true", help="transformers decodes compiled, with a static cache")
    parser.add_argument("--tiny", action="store_true", help="a model of two small layers")
    options = parser.parse_args()
    scale, device = TINY if options.tiny else FULL, options.device
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; `--tiny --device cpu` tries the script without one")
    spec = scale.spec
    torch.manual_seed(0)
    tokens = torch.randint(spec.vocab_size, (max(options.batches), max(scale.prompts)))

    bandwidth, flops = ceilings(scale.side, device)
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}: {bandwidth / 1e9:,.0f} GB/s, {flops / 1e12:,.2f} TFLOP/s")
    their_prefill, their_decode, their_logits, weights = time_transformers(scale, tokens, options)
    gc.collect()
    runner, prompts = load(scale, weights, options), tokens.tolist()
    (check,) = prefill_plans(runner, prompts[0][: scale.context], *tables(runner, scale.context))
    error = (runner.logits(check)[0] - their_logits).norm() / their_logits.norm()
    print(
        f"{runner.info.backend}, whose logits differ from transformers' by {error:.1%}", *runner.info.notices, sep="\n"
    )

    def report(case: str, count: int, ours: float, theirs: float, share: float, target: float | None) -> None:
        shares = f"{share:.0%} | " + (f"{target:.0%}" if target else "")
        print(f"| {case} | {count / ours:,.0f} | {shares} | {count / theirs:,.0f} | {theirs / ours:.2f}x |")

    print("\n| Case | Tokens/s | Of the ceiling | Target | transformers | Ratio |\n|---|---|---|---|---|---|")
    for batch, theirs in zip(options.batches, their_decode, strict=True):
        ours, _ = time_steps(runner, Traffic([scale.context] * batch), prompts, scale.num_steps)
        share = decode_bytes(spec, batch * (scale.context + scale.num_steps / 2)) / ours / bandwidth
        target = BANDWIDTH_TARGET if batch == 1 else None
        report(f"decode, batch {batch} (bandwidth)", batch, ours, theirs, share, target)
    for length, theirs in zip(scale.prompts, their_prefill, strict=True):
        plans = prefill_plans(runner, prompts[0][:length], *tables(runner, length))
        ours = best_seconds(partial(run, runner, plans), device)
        share = prefill_flops(spec, length) / ours / flops
        report(f"prefill, {length:,} tokens (matrix rate)", length, ours, theirs, share, MATRIX_TARGET)

    batch = max(options.batches)
    print(f"\n| Step of {batch} rows | ms | Launching, ms |\n|---|---|---|")
    for case, traffic in serving_cases(scale, batch).items():
        whole, launching = time_steps(runner, traffic, prompts, scale.num_steps)
        print(f"| {case} | {1000 * whole:.2f} | {1000 * launching:.2f} |")


if __name__ == "__main__":
    main()
