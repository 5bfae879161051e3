"""Speculative decoding: how many draft tokens each sequence should get, and how they are verified.

Each draft token becomes a row of its own, one position further on. A sampled token depends only on its logits, seed and
position, so the one after an accepted draft token is the very one that a later step would have sampled, and speculation
changes no token.

    known      ... A          rows run   A  b  c  d        b and c are accepted, so
    drafted        b c d      sampled    B  C  X  -        B, C and X are the next three tokens
"""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from ...engine.scheduling.block_manager import BlockManager
from ...engine.scheduling.budget import Budget
from ...engine.scheduling.sequence import Sequence
from ...engine.step import DraftResult, RowResult, RunnerInfo, SequenceId, StepPlan

_DECAY = 0.85  # of the running counts and times
_RETRY_STEPS = 32  # a sequence that has stopped drafting tries one token this often, as its text may have changed


@dataclass
class _Acceptance:
    """How a sequence's recent draft tokens fared. It begins with a little credit."""

    num_accepted: float = 1.0
    num_checked: float = 1.5
    num_idle_steps: int = 0


class DraftPolicy:
    def __init__(self, info: RunnerInfo) -> None:
        self._info = info
        self._acceptance: dict[SequenceId, _Acceptance] = {}
        self._propose_ms = 0.0  # for one draft token

    def plan(self, decoding: list[Sequence], budget: Budget, blocks: BlockManager) -> dict[Sequence, int]:
        """How many draft tokens each sequence may have in this step. Their tables are grown to fit."""
        if not self._info.max_draft_tokens:
            return {}
        cost = budget.cost
        weights_ms = cost.weights_ms(len(decoding))
        more_weights_ms = cost.weights_ms(len(decoding) + 1) - weights_ms  # a draft token may choose further experts
        step_ms = weights_ms + sum(cost.of_row(sequence.num_computed, 1) for sequence in decoding)
        token_ms = step_ms / len(decoding)
        num_rows_left = self._info.max_batch - len(decoding)
        num_drafts = {}
        for sequence in decoding:
            if sequence.request.sampling.needs_history or not budget.has_time:
                continue
            draft_ms = cost.of_row(sequence.num_computed, 1) + more_weights_ms + self._propose_ms
            num_wanted = min(self._num_worth_drafting(sequence, token_ms, draft_ms), num_rows_left)
            count = blocks.make_room(sequence, 1 + num_wanted) - 1
            for _ in range(count):
                budget.take_token(sequence.num_computed)
            num_rows_left -= count
            num_drafts[sequence] = count
        return num_drafts

    def _num_worth_drafting(self, sequence: Sequence, token_ms: float, draft_ms: float) -> int:
        """A draft token is worth its cost if, at the sequence's acceptance rate, it is expected to save more."""
        acceptance = self._acceptance.setdefault(sequence.id, _Acceptance())
        acceptance.num_idle_steps += 1
        rate = acceptance.num_accepted / acceptance.num_checked
        count = 0
        while count < self._info.max_draft_tokens and rate ** (count + 1) * token_ms > draft_ms:
            count += 1
        if count == 0 and acceptance.num_idle_steps >= _RETRY_STEPS:
            return 1
        return count

    def absorb(self, sequence: Sequence, result: RowResult) -> Iterable[RowResult]:
        """Learn from a row's draft tokens, and return a result for each token that the row gave, in order."""
        draft = result.draft
        if draft is None:
            return (result,)
        acceptance = self._acceptance[sequence.id]
        num_accepted = len(draft.results)
        num_checked = min(num_accepted + 1, draft.num_proposed)  # nothing is known of those after the first wrong one
        acceptance.num_accepted = acceptance.num_accepted * _DECAY + num_accepted
        acceptance.num_checked = acceptance.num_checked * _DECAY + num_checked
        acceptance.num_idle_steps = 0
        self._propose_ms += (draft.elapsed_ms / draft.num_proposed - self._propose_ms) * (1 - _DECAY)
        return (result, *draft.results)

    def remove(self, sequence: Sequence) -> None:
        self._acceptance.pop(sequence.id, None)


def with_drafts(plan: StepPlan, drafts: list[list[int]]) -> StepPlan:
    """The plan with each row's draft tokens as rows after it."""
    rows = []
    for row, draft in zip(plan.rows, drafts, strict=True):
        rows.append(row)
        for offset, token_id in enumerate(draft, start=1):
            assert row.sample is not None
            sample = replace(row.sample, position=row.sample.position + offset, history=())
            rows.append(
                replace(row, start=row.start + offset, token_ids=(token_id,), sample=sample, max_draft_tokens=0)
            )
    return StepPlan(tuple(rows), plan.retired, plan.copies)


def verify(drafts: list[list[int]], results: list[RowResult], propose_ms: float) -> list[RowResult]:
    """Fold the results of `with_drafts` into one for each original row. `propose_ms` is for one draft token."""
    folded = []
    first = 0
    for draft in drafts:
        num_accepted = 0
        while num_accepted < len(draft) and results[first + num_accepted].token_id == draft[num_accepted]:
            num_accepted += 1
        result = results[first]
        if draft:
            following = tuple(results[first + 1 : first + 1 + num_accepted])
            result = replace(result, draft=DraftResult(len(draft), propose_ms * len(draft), following))
        folded.append(result)
        first += 1 + len(draft)
    return folded


def as_run(plan: StepPlan, results: list[RowResult], elapsed_ms: float) -> tuple[StepPlan, float]:
    """The shape of the step that the model itself ran, and its time, for the cost model."""
    rows = list(plan.rows)
    least_ms = elapsed_ms / 10  # the times that are taken off are not of the same clock, and on a GPU they overlap it
    for row, result in zip(plan.rows, results, strict=True):
        elapsed_ms -= result.own_ms
        if result.draft is not None:
            rows += [row] * result.draft.num_proposed
            elapsed_ms -= result.draft.elapsed_ms
    return StepPlan(tuple(rows)), max(elapsed_ms, least_ms)
