"""Runs a worker's plans on its model: builds the batch, runs the decoder, then scores and samples."""

import dataclasses
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from ..backends.batch import Batch, Carried, SparseRows
from ..backends.cuda import device
from ..backends.overflow import Overflow
from ..model.decoder import Decoder
from ..model.factors import AdapterWeights
from ..placement import RankGroup
from ..request import Logprobs
from ..sampling.grammar import Grammars
from ..sampling.sampler import SampledTokens, Sampler, score
from ..step import BlockId, Layers, Row, RowResult, RunnerInfo, StepPlan
from .residuals import Residuals

_SCORE_SLICE = 64  # positions whose logits exist at once while a prompt is scored


class _Scored(NamedTuple):
    scores: tuple[Logprobs, ...]
    elapsed_ms: float


@dataclasses.dataclass(frozen=True)
class _Launched:
    """A step that is yet to be collected."""

    num_rows: int
    scores: dict[int, _Scored]  # by row, for the rows that are scored
    sampled_rows: list[int]  # the rows that `sampled` is for
    sampled: SampledTokens | None
    wait: Callable[[], None] | None  # for the device to finish this step and no later one, unless `sampled` does that


class ModelRunner:
    """A `Runner`. A follower has no sampler: it neither samples nor scores, and its results are empty."""

    def __init__(
        self,
        decoder: Decoder[Any, Any, Any],
        sampler: Sampler | None,
        pool: Tensor,
        info: RunnerInfo,
        on_gpu: bool,
        group: RankGroup | None = None,
    ) -> None:
        self._residuals = Residuals(pool, info.block_size, decoder.width, decoder.backend.residual_dtype, on_gpu)
        self.info = replace(info, num_layers=decoder.num_layers, num_residual_blocks=self._residuals.num_blocks)
        self._group = group
        self.pool = pool  # [blocks, block bytes] of uint8; a row has every layer's KV for one block
        self.overflow: Overflow | None = None
        self._decoder = decoder
        self._sampler = sampler
        self._on_gpu = on_gpu
        self._launched: deque[_Launched] = deque()
        self._adapter_numbers: dict[str | None, int] = {None: 0}

    @property
    def grammars(self) -> Grammars:
        assert self._sampler is not None, "only the leader samples"
        return self._sampler.grammars

    def attach_overflow(self, overflow: Overflow) -> None:
        self.overflow = overflow
        self.info = replace(self.info, overflow=overflow.plan)
        self._decoder.backend.attach_overflow(overflow)

    def set_adapters(self, adapters: Mapping[str, AdapterWeights]) -> None:
        """By digest, in place of any before. No step may be under way, and a group's ranks must all call at once."""
        assert not self._launched
        self._decoder.set_adapters(list(adapters.values()))
        self._adapter_numbers = {digest: number for number, digest in enumerate([None, *adapters])}

    def launch(self, plan: StepPlan) -> None:
        rows = plan.rows
        for source, target in plan.copies:
            self.copy_block(source, target)
        batch = self._batch(rows)
        stage = rows[0].stage
        hidden = self._decoder.run(batch) if stage is None else self._run_stage(batch, stage.layers)
        sampled_rows = [index for index, row in enumerate(rows) if row.sample is not None]
        if self._sampler is None:
            self._launched.append(_Launched(len(rows), {}, sampled_rows, None, self._mark()))
            return
        self._sampler.retire(plan.retired)

        ends = list(accumulate(batch.output_counts))  # of each row, in `hidden`
        scores = {index: self._score(row, hidden[: ends[index]]) for index, row in enumerate(rows) if row.score_ids}
        sampled = None
        if sampled_rows:
            logits = self._decoder.logits(self._select(hidden, [ends[index] - 1 for index in sampled_rows]))
            requests = [(row.sequence_id, row.sample) for row in rows if row.sample is not None]
            sampled = self._sampler.sample(logits, requests)
        wait = self._mark() if sampled is None else None
        self._launched.append(_Launched(len(rows), scores, sampled_rows, sampled, wait))

    def collect(self) -> list[RowResult]:
        step = self._launched.popleft()
        if step.wait is not None:
            step.wait()
        results = [] if step.sampled is None else step.sampled.results()
        if len(results) < step.num_rows:
            by_row = dict(zip(step.sampled_rows, results, strict=step.sampled is not None))
            results = [by_row.get(index, RowResult()) for index in range(step.num_rows)]
        for index, scored in step.scores.items():
            results[index] = replace(results[index], scores=scored.scores, own_ms=scored.elapsed_ms)
        return results

    def logits(self, plan: StepPlan) -> Tensor:
        """Run a plan without sampling, and return the logits of each row's last position, or of all that it scores."""
        return self._decoder.logits(self._decoder.run(self._batch(plan.rows))).clone()

    def lookup(self, layer: int, blocks: Sequence[BlockId], num_tokens: int) -> tuple[Tensor, Tensor]:
        """The rotated keys and the values of a sequence's first tokens, each [tokens, KV heads, head_dim]."""
        keys, values = self._decoder.backend.lookup(layer, blocks)
        return keys[:num_tokens], values[:num_tokens]

    def copy_block(self, source: BlockId, target: BlockId) -> None:
        self._block(target)[:] = self._block(source)

    def _block(self, block: BlockId) -> Tensor:
        if self.overflow is None or block < len(self.pool):
            return self.pool[block]
        return self.overflow.blocks[block - len(self.pool)]

    def reset(self) -> None:
        """Erase all KV. This touches the whole pool, and is never needed for a block to be reused."""
        self.pool.zero_()

    def _run_stage(self, batch: Batch, layers: Layers) -> Tensor:
        (row,) = batch.rows
        residuals = None if layers.are_first else self._residuals.read(row)
        hidden = self._decoder.run(dataclasses.replace(batch, layers=layers), residuals)
        if not layers.are_last:
            self._residuals.write(row, hidden)
            self._decoder.backend.wait_for_ranks()  # peers read each rank's pool as soon as rank 0 is done
        return hidden

    def _batch(self, rows: Sequence[Row]) -> Batch:
        batch = Batch.of(rows, self.info.block_size, self.info.num_groups, self.info.num_state_blocks)
        if any(row.adapter for row in rows):
            adapters = np.array([self._adapter_numbers[row.adapter] for row in rows], np.int32)
            batch = dataclasses.replace(batch, adapters=adapters)
        if self.info.sparse_tokens is not None:
            batch = dataclasses.replace(batch, sparse=SparseRows.of(batch))
        carried = self._carried(batch)
        return batch if carried is None else dataclasses.replace(batch, carried=carried)

    def _carried(self, batch: Batch) -> Carried | None:
        carried_from = [-1 if row.carried_from is None else row.carried_from for row in batch.rows]
        if max(carried_from) < 0:
            return None
        previous = self._launched[-1]
        source_rows = np.fromiter(carried_from, np.int32)
        is_carried = source_rows >= 0
        sources = source_rows[is_carried]
        if len(previous.sampled_rows) < previous.num_rows:
            sources = np.searchsorted(previous.sampled_rows, sources).astype(np.int32)
        return Carried(batch.row_starts[:-1][is_carried], sources, self._tokens_of(previous))

    def _tokens_of(self, step: _Launched) -> Tensor:
        """Those that the leader is sampling. They reach its followers on the device, so no host waits for them."""
        if step.sampled is None:
            token_ids = torch.zeros(len(step.sampled_rows), dtype=torch.int64, device=self.pool.device)
        else:
            token_ids = step.sampled.token_ids
        return token_ids if self._group is None else self._group.all_gather(token_ids)[: len(token_ids)]

    def _select(self, hidden: Tensor, indices: list[int]) -> Tensor:
        """Some rows of `hidden`, given in rising order."""
        if len(indices) == len(hidden):
            return hidden
        if self._on_gpu:  # indexing by a list would wait for the step
            return hidden[device.upload(np.array(indices))]
        return hidden[indices]

    def _mark(self) -> Callable[[], None] | None:
        return device.mark() if self._on_gpu else None

    def _score(self, row: Row, hidden: Tensor) -> _Scored:
        """`hidden` ends with the states of the row's tokens."""
        began_s = time.perf_counter()
        states = hidden[-len(row.token_ids) :]
        scores: list[Logprobs] = []
        for first in range(0, len(row.score_ids), _SCORE_SLICE):
            token_ids = row.score_ids[first : first + _SCORE_SLICE]
            logits = self._decoder.logits(states[first : first + len(token_ids)])
            scores += score(logits, token_ids, row.num_score_logprobs)
        return _Scored(tuple(scores), (time.perf_counter() - began_s) * 1000)
