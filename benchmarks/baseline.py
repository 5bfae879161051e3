"""32 requests at once, 256 tokens in and 128 out: a colocated cluster beside transformers' batched `generate`."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoModelForCausalLM

from kvbaton import Cluster

NUM_REQUESTS, NUM_IN, NUM_OUT = 32, 256, 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    prompts = torch.randint(1000, 30000, (NUM_REQUESTS, NUM_IN))

    with Cluster.start(model=name, ratio="colocated") as cluster, ThreadPoolExecutor(NUM_REQUESTS) as pool:
        settings = {"max_tokens": NUM_OUT, "temperature": 0, "ignore_eos": True}
        began_s = time.perf_counter()
        list(pool.map(lambda prompt: cluster.client.generate(prompt, **settings), prompts.tolist()))
        ours = NUM_REQUESTS * NUM_OUT / (time.perf_counter() - began_s)
    print(f"kvbaton: {ours:.0f} tokens/s", flush=True)

    for dtype in (torch.float32, torch.bfloat16):  # which is faster depends on the processor
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        model.generate(prompts[:2, :8], max_new_tokens=4, do_sample=False)
        began_s = time.perf_counter()
        mask = torch.ones_like(prompts)
        model.generate(prompts, attention_mask=mask, min_new_tokens=NUM_OUT, max_new_tokens=NUM_OUT, do_sample=False)
        theirs = NUM_REQUESTS * NUM_OUT / (time.perf_counter() - began_s)
        print(f"transformers, {dtype}: {theirs:.0f} tokens/s; kvbaton is {ours / theirs:.2f}x", flush=True)


if __name__ == "__main__":
    main()
