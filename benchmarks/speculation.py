"""One stream's decode rate with and without speculation: on an edit, where guesses are easy, and on free sampling."""

import argparse
import time

from kvbaton import Client, Cluster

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
    "sample": ("Write a surprising story.", {"temperature": 1.2, "seed": 1, "ignore_eos": True}),
}


def decode(client: Client, task: str) -> tuple[float, list[int]]:
    text, settings = TASKS[task]
    stream = client.stream([{"role": "user", "content": text}], max_tokens=128, **settings)
    token_ids, began_s = next(stream).token_ids, time.perf_counter()
    token_ids += [token_id for piece in stream for token_id in piece.token_ids]
    return (len(token_ids) - 1) / (time.perf_counter() - began_s), token_ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft", default="ngram")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with (
        Cluster.start(model=options.model, workers=1) as plain,
        Cluster.start(model=options.model, workers=1, speculation={"draft": options.draft}) as guessing,
    ):
        for task in TASKS:
            runs = [(decode(plain.client, task), decode(guessing.client, task)) for _ in range(options.runs)]
            runs.sort(key=lambda run: run[1][0] / run[0][0])
            (without, expected), (with_, token_ids) = runs[len(runs) // 2]
            rates = f"{without:.1f} -> {with_:.1f} tokens/s, {with_ / without:.2f}x"
            print(f"{task}: {rates} over {len(token_ids)} tokens; same tokens: {token_ids == expected}", flush=True)


if __name__ == "__main__":
    main()
