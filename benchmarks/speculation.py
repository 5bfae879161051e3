"""One stream's decode rate with and without speculation: from an edit, where drafts are easy, to noise.

Two workers take turns, step by step, on one runner. Two clusters would not show a cost of a few percent: the machine's
speed drifts by more than that, and so does the speed of the memory that each copy of the weights happens to get.
"""

import argparse
import os
import time
from dataclasses import replace

import torch
from msgspec import structs

from kvbaton.cluster.messages import Decoded, Prefill, Produced
from kvbaton.cluster.worker.worker import Worker
from kvbaton.decode.speculation.proposers import load_proposer
from kvbaton.decode.speculation.runner import SpeculativeRunner
from kvbaton.engine.config import Config
from kvbaton.engine.cores import OwnCores
from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.engine.placement import Placement
from kvbaton.engine.request import Request, Sampling
from kvbaton.engine.runtime.load import load_runner, vector_paths
from kvbaton.engine.runtime.probe import probe
from kvbaton.engine.scheduling.cost import CostFit
from kvbaton.engine.scheduling.sequence import Priority

TEXT = (
    "The harbour town of Ellsmere wakes before dawn. Fishing boats leave the quay one after another, and the baker "
    "on Mill Street lights her ovens while the streets are still dark. By seven the market square is full of carts "
    "carrying apples, wool and salted fish. Children cross the stone bridge on their way to school, and the old ferry "
    "begins its slow trips to the island. In the afternoon the wind turns, the boats come home, and the gulls follow "
    "them in. When evening falls, the lighthouse keeper climbs his ninety steps and lights the lamp for the night."
)
TASKS = {
    "edit": (f"Repeat this text word for word, but change Ellsmere to Northwick.\n\n{TEXT}", {"temperature": 0}),
    "explain": ("Explain how a rainbow forms.", {"temperature": 0}),
    "story": ("Write a surprising story.", {"temperature": 1.2, "stop_ids": frozenset()}),
    # Twelve tokens at random: the ending has often been seen before, and says nothing of what follows.
    "noise": ("Say anything.", {"temperature": 50, "logit_bias": tuple((1000 + index, 1e4) for index in range(12))}),
}


class Side:
    """A worker with one half of the runner's pool."""

    def __init__(self, runner, probes, half):
        info = structs.replace(runner.info, num_blocks=runner.info.num_blocks // 2)
        self.runner = runner
        self.worker = Worker(half, info, info.fingerprint, CostFit(probes, info.chosen_share))
        self.first_block = half * info.num_blocks

    def begin(self, number, request):
        self.token_ids, self.decode_s = [], 0.0
        self.worker.handle(Prefill(number, request, Priority(background=False), hands_off=False))

    def step(self):
        began_s = time.perf_counter()
        plan = self.worker.plan()
        rows = [structs.replace(row, blocks=tuple(b + self.first_block for b in row.blocks)) for row in plan.rows]
        launched_s = time.perf_counter()
        self.runner.launch(structs.replace(plan, rows=tuple(rows)))
        self.worker.absorb(self.runner.collect(), 1000 * (time.perf_counter() - launched_s))
        report = self.worker.report()
        events = report.events if report else []
        if self.token_ids:  # the step that gives the first token is prefill
            self.decode_s += time.perf_counter() - began_s
        for event in events:
            if isinstance(event, Decoded):
                self.token_ids += event.token_ids
            elif isinstance(event, Produced):
                self.token_ids.append(event.update.token_id)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft", default="ngram")
    parser.add_argument("--runs", type=int, default=5, help="each with its own seed; the median gain is shown")
    options = parser.parse_args()
    config = Config(model=options.model, speculation={"draft": options.draft}, kv={"memory": "512MiB"})
    checkpoint, tokenizer = open_checkpoint(options.model)
    if config.speculation.draft_model:
        checkpoint = replace(checkpoint, draft=open_checkpoint(config.speculation.draft_model)[0])
    placement = Placement("cpu", os.cpu_count(), 1.0, vector_paths()[0])
    runner = load_runner(checkpoint, config, placement, lambda size: torch.zeros(size, dtype=torch.uint8))
    speculative_runner = SpeculativeRunner(
        runner, load_proposer(checkpoint, config, placement), config.speculation.tokens, OwnCores()
    )
    probes = list(probe(runner, checkpoint.spec.max_positions, OwnCores()))
    sides = plain, speculating = Side(runner, probes, 0), Side(speculative_runner, probes, 1)

    for place, (task, (text, settings)) in enumerate(TASKS.items()):
        chat = [{"role": "user", "content": text}]
        prompt = tuple(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))
        runs = []
        for seed in range(options.runs):
            request = Request(prompt, 128, Sampling(seed, **{"stop_ids": checkpoint.eos_ids} | settings))
            for side in sides:
                side.begin(place * options.runs + seed, request)
            while busy := [side for side in sides if not side.worker.idle]:
                min(busy, key=lambda side: len(side.token_ids)).step()
            assert speculating.token_ids == plain.token_ids
            without, with_ = ((len(side.token_ids) - 1) / side.decode_s for side in sides)
            runs.append((with_ / without, without, with_))
        gain, without, with_ = sorted(runs)[len(runs) // 2]
        spread = f"from {min(runs)[0]:.2f} to {max(runs)[0]:.2f}"
        print(f"{task}: {without:.1f} -> {with_:.1f} tokens/s, {gain:.2f}x ({spread})", flush=True)


if __name__ == "__main__":
    main()
