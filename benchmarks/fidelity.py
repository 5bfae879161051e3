"""How closely a cluster, through a handoff, follows transformers in float32 on passages of a text.

Each passage is scored and then continued greedily. Transformers reads the passage and that continuation, so one
differing token does not lead to others. It also reads them with its own keys and values rounded to bfloat16, which
shows how much of a difference any engine with such KV has.
"""

import argparse
import math
import re
import tempfile
from itertools import chain
from pathlib import Path
from statistics import mean

import httpx
import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from kvbaton import Cluster
from kvbaton.planner.report import align


def passages_of(text: str, model: str, count: int, length: int) -> list[list[int]]:
    unwrapped = "\n\n".join(" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", text))
    token_ids = AutoTokenizer.from_pretrained(model).encode(unwrapped)
    stride = len(token_ids) // count
    if stride < length:
        raise SystemExit(f"the text has {len(token_ids)} tokens, which do not make {count} passages of {length}")
    return [token_ids[index * stride :][:length] for index in range(count)]


def answer(url: str, passage: list[int], num_tokens: int) -> tuple[list[float], list[int]]:
    """The logprobs of the passage from its second token on, and the tokens that follow it."""
    body = {"prompt": passage, "max_tokens": num_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"echo": True, "logprobs": 0, "return_token_ids": True}
    response = httpx.post(f"{url}/v1/completions", json=body, timeout=None, trust_env=False).raise_for_status().json()
    assert response["kvbaton"]["blocks_moved"], "there was no handoff"
    [choice] = response["choices"]
    return choice["logprobs"]["token_logprobs"][1 : len(passage)], choice["token_ids"]


def attend_to_rounded_kv(module, queries, keys, values, *args, **kwargs):
    return sdpa_attention_forward(module, queries, keys.bfloat16().float(), values.bfloat16().float(), *args, **kwargs)


def read(network, passages: list[list[int]], continuations: list[list[int]]) -> tuple[list[float], list[int]]:
    """The logprobs of all the passages, and the likeliest token at each place of their continuations."""
    logprobs, likeliest = [], []
    for passage, continuation in zip(passages, continuations, strict=True):
        token_ids = torch.tensor(passage + continuation)
        predicted = network(token_ids[None, :-1], use_cache=False).logits[0].log_softmax(-1)
        logprobs += predicted.gather(1, token_ids[1:, None])[: len(passage) - 1, 0].tolist()
        likeliest += predicted.argmax(-1)[len(passage) - 1 :].tolist()
    return logprobs, likeliest


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--passages", type=int, default=4)
    parser.add_argument("--passage-tokens", type=int, default=256)
    parser.add_argument("--answer-tokens", type=int, default=64)
    options = parser.parse_args()
    text = options.text.read_text(encoding="utf-8")
    passages = passages_of(text, options.model, options.passages, options.passage_tokens)

    with (
        tempfile.TemporaryDirectory() as state_dir,
        Cluster.start(model=options.model, local_prefill="never", server={"port": 0}, state_dir=state_dir) as cluster,
    ):
        answers = [answer(cluster.url, passage, options.answer_tokens) for passage in passages]

    network = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    continuations = [continuation for _, continuation in answers]
    results = {"float32": read(network, passages, continuations)}
    AttentionInterface.register("rounded", attend_to_rounded_kv)
    network.set_attn_implementation("rounded")
    results["float32 with bfloat16 KV"] = read(network, passages, continuations)
    results["kvbaton"] = [value for logprobs, _ in answers for value in logprobs], list(chain(*continuations))

    exact_logprobs, exact_tokens = results["float32"]
    rows = [["", "perplexity", "mean difference in a logprob", "same choices"]]
    for name, (logprobs, tokens) in results.items():
        difference = mean(abs(found - exact) for found, exact in zip(logprobs, exact_logprobs, strict=True))
        num_same = sum(found == exact for found, exact in zip(tokens, exact_tokens, strict=True))
        rows.append([name, f"{math.exp(-mean(logprobs)):.3f}", f"{difference:.4f}", f"{num_same} of {len(tokens)}"])
    print(align(rows))


if __name__ == "__main__":
    main()
