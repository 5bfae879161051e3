"""How closely a cluster, through a handoff, follows transformers in float32 on passages of a text.

Each passage is scored and then continued greedily. Transformers reads the passage and that continuation, so one
differing token does not lead to others.
"""

import argparse
import math
import re
import tempfile
from pathlib import Path
from statistics import mean

import httpx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvbaton import Cluster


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
    ours, theirs, agreements = [], [], []
    for passage, (logprobs, continuation) in zip(passages, answers, strict=True):
        token_ids = torch.tensor(passage + continuation)
        predicted = network(token_ids[None, :-1], use_cache=False).logits[0].log_softmax(-1)
        ours += logprobs
        theirs += predicted.gather(1, token_ids[1:, None])[: len(logprobs), 0].tolist()
        agreements += (predicted.argmax(-1) == token_ids[1:])[len(logprobs) :].tolist()
    print(f"perplexity: {math.exp(-mean(ours)):.3f}, and {math.exp(-mean(theirs)):.3f} in transformers")
    print(f"a token's logprob differs by {mean(abs(a - b) for a, b in zip(ours, theirs, strict=True)):.4f} on average")
    print(f"{sum(agreements)} of {len(agreements)} chosen tokens are transformers' choice too")


if __name__ == "__main__":
    main()
