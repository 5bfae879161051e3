"""Proposes draft tokens with a small model that has a pool of its own.

It samples with the request's seed, so the two models often agree. A sequence that does not fit that pool, or whose
prompt the draft model is still reading, gets no draft tokens.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from ...engine.kv.keys import num_blocks_for
from ...engine.kv.pool import BlockPool
from ...engine.request import Sampling
from ...engine.step import BlockId, Row, Runner, SampleRequest, SequenceId, StepPlan


@dataclass
class _Context:
    """What the draft model has KV for: a prefix of the sequence, and then its own last draft tokens."""

    tokens: list[int] = field(default_factory=list)
    num_confirmed: int = 0  # known to be the sequence's own
    blocks: list[BlockId] = field(default_factory=list)


class _Proposal(NamedTuple):
    row: Row  # of the target model's plan
    token_ids: list[int]  # so far


class DraftModel:
    """A `Proposer`."""

    def __init__(self, runner: Runner, max_positions: int, vocab_size: int) -> None:
        self._runner = runner
        self._max_positions = max_positions
        self._vocab_size = vocab_size  # that both models have
        self._pool = BlockPool(runner.info.num_blocks)
        self._contexts: dict[SequenceId, _Context] = {}

    def __call__(self, plan: StepPlan) -> list[list[int]]:
        for sequence_id in plan.retired:
            if sequence_id in self._contexts:
                self._pool.release(self._contexts.pop(sequence_id).blocks)
        proposals = [_Proposal(row, []) for row in plan.rows]
        unfinished = []
        for proposal in proposals:
            if self._prepare(proposal.row):
                unfinished.append(proposal)
        while unfinished:
            unfinished = self._step(unfinished)
        return [proposal.token_ids for proposal in proposals]

    def _prepare(self, row: Row) -> bool:
        """Drop the draft tokens that were wrong, and make room for new ones. Returns whether the row can have any."""
        if not row.max_draft_tokens or row.sample is None:
            return False
        history = row.sample.history
        context = self._contexts.setdefault(row.sequence_id, _Context())
        num_slots = len(history) + row.max_draft_tokens
        num_new_blocks = max(0, num_blocks_for(num_slots, self._runner.info.block_size) - len(context.blocks))
        has_unknown_token = max(history[context.num_confirmed :], default=0) >= self._vocab_size
        if has_unknown_token or num_slots > self._max_positions or num_new_blocks > self._pool.num_free:
            return False

        context.blocks += self._pool.acquire((), num_new_blocks)
        end = min(len(context.tokens), len(history) - 1)
        while context.num_confirmed < end and context.tokens[context.num_confirmed] == history[context.num_confirmed]:
            context.num_confirmed += 1
        del context.tokens[context.num_confirmed :]
        return True

    def _step(self, proposals: list[_Proposal]) -> list[_Proposal]:
        """Run the draft model once. Returns the proposals that got a token and want another."""
        scheduled = []
        num_tokens_left = self._runner.info.chunk_tokens
        for proposal in proposals:
            row = self._next_row(proposal, max_tokens=max(1, num_tokens_left))
            num_tokens_left -= len(row.token_ids)
            scheduled.append((row, proposal))
        scheduled.sort(key=lambda pair: len(pair[0].token_ids))  # rows that decode come first
        self._runner.launch(StepPlan(tuple(row for row, _ in scheduled)))

        unfinished = []
        for (_, proposal), result in zip(scheduled, self._runner.collect(), strict=True):
            if result.token_id is None or result.token_id >= self._vocab_size:
                continue
            proposal.token_ids.append(result.token_id)
            if len(proposal.token_ids) < proposal.row.max_draft_tokens:
                unfinished.append(proposal)
        return unfinished

    def _next_row(self, proposal: _Proposal, max_tokens: int) -> Row:
        """The row that runs the last draft token, or else more of what the draft model has yet to read."""
        target = proposal.row.sample
        assert target is not None
        context = self._contexts[proposal.row.sequence_id]
        start = len(context.tokens)
        token_ids = (proposal.token_ids[-1],) if proposal.token_ids else target.history[start : start + max_tokens]
        context.tokens += token_ids

        sample = None
        if len(context.tokens) >= len(target.history):
            asked = target.sampling
            sampling = Sampling(asked.seed, asked.temperature, asked.top_k, asked.top_p, asked.min_p)
            sample = SampleRequest(sampling, target.position + len(proposal.token_ids))
        return Row(
            proposal.row.sequence_id, start, tuple(token_ids), tuple(context.blocks), sample, continues=start > 0
        )
