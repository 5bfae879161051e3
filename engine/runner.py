"""Runs a worker's plans on its model: builds the batch, runs the decoder, then scores and samples."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from .batch import Batch, num_outputs
from .model.decoder import Decoder
from .request import Logprobs
from .sampling import Drawn, Sampler, score
from .step import BlockId, Row, RowResult, RunnerInfo, StepPlan

_SCORE_SLICE = 64  # positions whose logits exist at once while a prompt is scored


@dataclass(frozen=True)
class _Launched:
    scores: list[tuple[Logprobs, ...]]  # for each row
    drawing: list[int]  # the rows that `drawn` is for
    drawn: Drawn | None


class ModelRunner:
    """A `Runner`. A rank above 0 has no sampler: it ignores draws and scores, and its results are empty."""

    def __init__(
        self, decoder: Decoder[Any, Any, Any], sampler: Sampler | None, pool: Tensor, info: RunnerInfo
    ) -> None:
        self.info = info
        self.pool = pool  # [blocks, block bytes] of uint8; a row has every layer's KV for one block
        self._decoder, self._sampler = decoder, sampler
        self._launched: deque[_Launched] = deque()
        decoder.backend.attach(pool)

    def launch(self, plan: StepPlan) -> None:
        rows = plan.rows
        hidden = self._decoder.run(Batch.of(rows, self.info.block_size))
        if self._sampler is None:
            self._launched.append(_Launched([()] * len(rows), [], None))
            return
        self._sampler.retire(plan.retired)
        ends = list(accumulate(map(num_outputs, rows)))
        scores = [self._score(row, hidden, end) if row.score_ids else () for row, end in zip(rows, ends, strict=True)]
        draws = {index: (row.sequence_id, row.draw) for index, row in enumerate(rows) if row.draw is not None}
        drawn = None
        if draws:
            if len(draws) < len(hidden):
                hidden = hidden[[ends[index] - 1 for index in draws]]
            drawn = self._sampler.sample(self._decoder.logits(hidden), list(draws.values()))
        self._launched.append(_Launched(scores, list(draws), drawn))

    def collect(self) -> list[RowResult]:
        step = self._launched.popleft()
        drawn = dict(zip(step.drawing, step.drawn.results(), strict=True)) if step.drawn else {}
        if self.pool.is_cuda:
            torch.cuda.current_stream().synchronize()
        results = [drawn.get(index) or RowResult() for index in range(len(step.scores))]
        return [
            replace(row, scores=scores) if scores else row for row, scores in zip(results, step.scores, strict=True)
        ]

    def logits(self, plan: StepPlan) -> Tensor:
        """Run a plan without sampling, and return the logits of each row's last position, or of all that it scores."""
        return self._decoder.logits(self._decoder.run(Batch.of(plan.rows, self.info.block_size))).clone()

    def lookup(self, layer: int, blocks: Sequence[BlockId], num_tokens: int) -> tuple[Tensor, Tensor]:
        """The rotated keys and the values of a sequence's first tokens, each [tokens, KV heads, head_dim]."""
        keys, values = self._decoder.backend.lookup(layer, blocks)
        return keys[:num_tokens], values[:num_tokens]

    def copy_block(self, source: BlockId, target: BlockId) -> None:
        self.pool[target] = self.pool[source]

    def reset(self) -> None:
        """Erase all KV. This touches the whole pool, and is never needed for a block to be reused."""
        self.pool.zero_()

    def _score(self, row: Row, hidden: Tensor, end: int) -> tuple[Logprobs, ...]:
        states = hidden[end - len(row.token_ids) : end]
        scores: list[Logprobs] = []
        for first in range(0, len(row.score_ids), _SCORE_SLICE):
            token_ids = row.score_ids[first : first + _SCORE_SLICE]
            logits = self._decoder.logits(states[first : first + len(token_ids)])
            scores += score(logits, token_ids, row.num_score_logprobs)
        return tuple(scores)
