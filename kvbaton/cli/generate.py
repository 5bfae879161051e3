"""`kvbaton generate`: the answer goes to standard output, and what the cluster did to standard error."""

import argparse
import sys

from ..client import Client, Piece
from ..process.local import Cluster
from .options import Commands, connect, say

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("generate", help="stream one answer")
    parser.add_argument("prompt")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--url", help="ask this running cluster, rather than starting one")
    source.add_argument("--config", help="start a cluster from this YAML file")
    source.add_argument("--model", default=_DEFAULT_MODEL, help="start a cluster for this model (default: %(default)s)")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    parser.add_argument("--max-tokens", type=int, default=256, help="default: %(default)s")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    parser.add_argument("--seed", type=int)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    if options.url:
        with connect(options.url) as client:
            _stream(client, options)
        return
    say(f"starting a cluster for {options.config or options.model}")
    settings = {} if options.config else {"model": options.model, "local_prefill": "never"}  # to show a handoff
    with Cluster.start(options.config, **settings, server={"port": 0}) as cluster:
        _stream(cluster.client, options)


def _stream(client: Client, options: argparse.Namespace) -> None:
    prompt = options.prompt if options.raw else [{"role": "user", "content": options.prompt}]
    pieces = client.stream(prompt, max_tokens=options.max_tokens, temperature=options.temperature, seed=options.seed)
    for piece in pieces:
        print(piece.reasoning, end="", file=sys.stderr, flush=True)
        print(piece.text, end="", flush=True)
        if piece.finish_reason:
            print(flush=True)
            say(_describe_trace(piece))


def _describe_trace(last: Piece) -> str:
    usage, trace = last.usage, last.trace
    assert usage and trace
    prompt = f"{usage.prompt_tokens} prompt tokens ({usage.cached_tokens} cached) in {trace.prefill_ms:.0f} ms"
    lines = ["", f"prefill  worker {trace.prefill_worker}: {prompt}"]
    if trace.pipeline_workers:
        lines.append(f"         in a pipeline of workers {', '.join(map(str, trace.pipeline_workers))}")
    if trace.link:
        lines.append(f"handoff  {trace.blocks_moved} KV blocks moved by {trace.link} in {trace.handoff_ms:.1f} ms")
    lines.append(f"decode   worker {trace.decode_worker}: {usage.completion_tokens} tokens ({last.finish_reason})")
    return "\n".join(lines)
