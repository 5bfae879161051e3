"""Runs a plan with draft tokens: it has them proposed, runs them as further rows, and verifies them."""

from msgspec.structs import replace

from ...engine.cores import Cores
from ...engine.step import RowResult, Runner, StepPlan
from .policy import verify, with_drafts
from .proposers import Proposer


class SpeculativeRunner:
    """A `Runner` around another, which need know nothing of draft tokens."""

    def __init__(self, runner: Runner, propose: Proposer, max_draft_tokens: int, cores: Cores) -> None:
        self.info = replace(runner.info, depth=1, max_draft_tokens=max_draft_tokens)
        self._runner = runner
        self._propose = propose
        self._cores = cores
        # Of the step that is running.
        self._drafts: list[list[int]] = []
        self._propose_ms = 0.0

    def launch(self, plan: StepPlan) -> None:
        began_s = self._cores.clock_s()
        self._drafts = self._propose(plan)
        self._propose_ms = (self._cores.clock_s() - began_s) * 1000
        if any(self._drafts):
            plan = with_drafts(plan, self._drafts)
        self._runner.launch(plan)

    def collect(self) -> list[RowResult]:
        results = self._runner.collect()
        num_proposed = sum(map(len, self._drafts))
        if not num_proposed:
            return results
        return verify(self._drafts, results, self._propose_ms / num_proposed)
