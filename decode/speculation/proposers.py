"""Proposes draft tokens: by n-gram lookup in the sequence itself, or with a draft model."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from ...engine.config import POOL_NAMES, Config, Kv
from ...engine.model.spec import Checkpoint
from ...engine.placement import Placement
from ...engine.runtime.load import load_runner
from ...engine.step import StepPlan
from .draft_model import DraftModel

Proposer = Callable[[StepPlan], list[list[int]]]
"""For each row, at most its `max_draft_tokens` tokens. A wrong one costs only time."""

_NGRAM_SIZES = (8, 4, 3, 2)
_DRAFT_POOL_BYTES = {"cpu": 256 << 20, "cuda": 1 << 30}


def load_proposer(checkpoint: Checkpoint, config: Config, placement: Placement) -> Proposer | None:
    """None if speculation is off."""
    draft = checkpoint.draft
    if draft is None:
        return propose_by_lookup if config.speculation.draft else None
    kv = Kv(block_size=config.kv.block_size, memory=_DRAFT_POOL_BYTES[placement.device])
    settings: dict[str, object] = {"kv": kv, "tensor_parallel": 1, "max_model_len": None}
    settings |= dict.fromkeys(POOL_NAMES)  # its KV goes to no other worker
    settings["quantization"] = "auto" if draft.spec.scheme else config.quantization
    runner = load_runner(
        replace(draft, spec=replace(draft.spec, groups_layers=False)),  # its contexts keep every block anyway
        config.model_copy(update=settings),
        replace(placement, group=None),
        lambda num_bytes: torch.zeros(num_bytes, dtype=torch.uint8, device=placement.device),
    )
    return DraftModel(runner, draft.spec.max_positions, min(checkpoint.spec.vocab_size, draft.spec.vocab_size))


def propose_by_lookup(plan: StepPlan) -> list[list[int]]:
    drafts = []
    for row in plan.rows:
        if row.sample is not None and row.max_draft_tokens:
            drafts.append(_look_up(row.sample.history, row.max_draft_tokens))
        else:
            drafts.append([])
    return drafts


def _look_up(tokens: Sequence[int], count: int) -> list[int]:
    """What followed the text's ending the last time that it occurred. A longer ending is a better guide."""
    packed = array("I", tokens)  # bytes are searched far faster than a list
    text = packed.tobytes()
    width = packed.itemsize
    for size in _NGRAM_SIZES:
        found = text.rfind(text[-size * width :], 0, len(text) - width)
        if found >= 0 and found % width == 0:
            following = tokens[found // width + size :][:count]
            return [following[index % len(following)] for index in range(count)]  # a loop goes on looping
    return []
