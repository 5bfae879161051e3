"""Holds the GPU's picker to the host's at start-up, on the user's card and with the model's vocabulary.

The two round differently, so a draw that fell at the very edge of a token could differ by right. Here a few dozen
tokens have nearly all of the weight, which leaves such edges millionths of the whole.
"""

from itertools import product

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from ..backends.cuda import device
from ..request import Sampling
from ..step import SampleRequest, SequenceId
from .host import HostPicker
from .rules import Biases, RowRules

_NUM_LIKELY = 48
_NUM_SEEDS = 3
_NUM_STEPS = 2  # the second meets the counts that the first has left
_SAMPLINGS = {
    "greedy picks": Sampling(),
    "temperature": Sampling(temperature=0.4),
    "top_k": Sampling(temperature=1.5, top_k=5),
    "top_p": Sampling(temperature=1.5, top_p=0.3),
    "min_p": Sampling(temperature=1.5, min_p=0.8),
    "repetition_penalty": Sampling(repetition_penalty=2.0),
    "presence_penalty": Sampling(presence_penalty=2.0),
    "frequency_penalty": Sampling(frequency_penalty=2.0),
    "masks and biases": Sampling(),
}


def card_fault(vocab_size: int) -> str | None:
    """How the GPU's picker goes wrong, if it does."""
    try:
        wrong = _wrong_samplings(vocab_size)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # from the compiler, or a launch that the card refuses
        return f"the GPU's kernels fail: {error}"
    return f"the GPU's pick disagrees with the host's in {', '.join(wrong)}" if wrong else None


def _wrong_samplings(vocab_size: int) -> list[str]:
    from .card import CardPicker  # it needs Triton

    rows = list(product(_SAMPLINGS, range(_NUM_SEEDS)))
    samplings = [replace(_SAMPLINGS[name], seed=row) for row, (name, _) in enumerate(rows)]
    logits = _trial_logits(len(rows), vocab_size)
    rules = {row: _rules_for(logits[row]) for row, (name, _) in enumerate(rows) if name == "masks and biases"}
    histories = [[likeliest] for likeliest in logits.argmax(dim=1).tolist()]
    on_host, on_card = HostPicker(), CardPicker(vocab_size, len(rows))
    for position in range(_NUM_STEPS):
        requests = [
            (SequenceId(row), SampleRequest(sampling, position, histories[row], continues=position > 0))
            for row, sampling in enumerate(samplings)
        ]
        expected = on_host.pick(logits.clone(), requests, rules).tolist()
        found = on_card.pick(logits.to(device.DEVICE, copy=True), requests, rules).tolist()
        if wrong := [name for row, (name, _) in enumerate(rows) if found[row] != expected[row]]:
            return list(dict.fromkeys(wrong))
        for history, token_id in zip(histories, expected, strict=True):
            history.append(token_id)
    return []


def _trial_logits(num_rows: int, vocab_size: int) -> Tensor:
    """Each row's likely tokens lie all over the vocabulary."""
    generator = np.random.default_rng(0)
    logits = generator.uniform(-60, -50, (num_rows, vocab_size)).astype(np.float32)
    for row in logits:
        likely = generator.choice(vocab_size, min(_NUM_LIKELY, vocab_size), replace=False)
        row[likely] = generator.uniform(1, 3, len(likely))
    return torch.from_numpy(logits)


def _rules_for(logits: Tensor) -> RowRules:
    """The likeliest token is ruled out, and the next is held back."""
    first, second = logits.topk(2).indices.tolist()
    return RowRules(Biases.of([(second, -5.0)]), np.packbits(np.arange(len(logits)) != first, bitorder="little"))
