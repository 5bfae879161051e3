"""The plain data that passes between a worker's schedulers and its runner, and the runner's contract."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, NewType, Protocol

from msgspec import Struct

from .kv.keys import num_blocks_for
from .kv.slices import BlockSlice
from .request import Logprobs, Sampling

BlockId = NewType("BlockId", int)
SequenceId = NewType("SequenceId", int)
WorkerId = NewType("WorkerId", int)  # never reused: a replacement is a new peer


class SampleRequest(Struct, frozen=True):
    """Asks for one token to be sampled from the logits of a row's last position."""

    sampling: Sampling
    position: int  # how many output tokens come before this one
    # Prompt then output, for `sampling.needs_history` or to draft from. A copy would cost as much as the context is
    # long, so this is the sequence's own list. It stays as it is until the step has been launched.
    history: Sequence[int] = ()
    awaits_token: bool = False  # `history` lacks the last output token, which the step before is still sampling
    continues: bool = False  # the runner has sampled this sequence's last output token too, and may remember the rest

    @property
    def known_output(self) -> Sequence[int]:
        return self.history[len(self.history) - self.position + self.awaits_token :]


class Layers(NamedTuple):
    """The layers that one stage of a pipeline runs: `start` up to `stop`, of the model's `total`."""

    start: int
    stop: int
    total: int

    @property
    def share(self) -> float:
        return (self.stop - self.start) / self.total

    @property
    def are_first(self) -> bool:
        return self.start == 0

    @property
    def are_last(self) -> bool:
        return self.stop == self.total


class StageChunk(Struct, frozen=True):
    """Makes a row run only some layers, and leave the other layers' KV as it is.

    The row starts from its tokens' residuals, unless its layers are the first, and overwrites them with its own, unless
    they are the last.
    """

    layers: Layers
    residual_blocks: tuple[BlockId, ...]  # `RunnerInfo.num_residual_blocks` for each block that the row writes


class SparseRow(NamedTuple):
    """What a row needs under `kv.sparse_tokens`. All of its tokens are on one side of `first_position`."""

    first_position: int  # of the sequence's tokens that attend sparsely
    num_sketched: int  # the leading blocks whose sketches the runner has made, in the sequence's earlier rows


class Row(Struct, frozen=True):
    """One sequence's share of a step: a chunk of its prompt, or one token to decode.

    The runner writes KV for positions `start` to `start + len(token_ids)` and attends to all that come before.
    Position p is slot `p % block_size` of `blocks[p // block_size]`. With several groups of layers, the table has
    an entry for each in turn wherever it would have one. It may be longer than needed. Where a block lies wholly
    outside its layers' window and the sinks, its entry names some other sequence's block.

    A recurrent state's blocks come before all those. The row updates them in place, so none of its tokens can be run
    again on them.
    """

    sequence_id: SequenceId
    start: int
    token_ids: tuple[int, ...]
    blocks: tuple[BlockId, ...]
    sample: SampleRequest | None = None
    # With overlap, the row's one token is still being sampled, by this row of the previous plan. The entry in
    # `token_ids` is then a placeholder.
    carried_from: int | None = None
    # Prompt scoring: entry i is the token that follows position `start + i`, whose logprobs are wanted. It is as long
    # as `token_ids`, or one shorter in the prompt's last chunk.
    score_ids: tuple[int, ...] = ()
    num_score_logprobs: int = 0
    # Speculation: the runner may add this many draft tokens, and the table has room for them.
    max_draft_tokens: int = 0
    # A pipeline's row is alone in its plan, and neither samples nor scores.
    stage: StageChunk | None = None
    adapter: str | None = None  # as in `Request`. The runner must have it
    # The sequence has kept its table since its last row. That has only grown, or lost blocks that left their window, so
    # a runner that remembers it need read only the new entries.
    continues: bool = False
    sparse: SparseRow | None = None


class StepPlan(Struct, frozen=True):
    rows: tuple[Row, ...]  # never empty; rows that decode come before chunks
    retired: tuple[SequenceId, ...] = ()  # gone from this worker, so whatever the sampler keeps for them can go
    copies: tuple[tuple[BlockId, BlockId], ...] = ()  # (source, target) of whole blocks, copied before any row runs

    @property
    def layer_share(self) -> float:
        """The share of the model's layers that the step runs."""
        stage = self.rows[0].stage
        return 1.0 if stage is None else stage.layers.share


class DraftResult(Struct, frozen=True):
    """What came of a row's draft tokens."""

    num_proposed: int
    elapsed_ms: float  # in proposing them
    results: tuple["RowResult", ...]  # the token sampled after each accepted draft token


class RowResult(Struct, frozen=True):
    token_id: int | None = None  # None if the row sampled nothing, or failed to
    logprobs: Logprobs | None = None
    scores: tuple[Logprobs, ...] = ()  # one for each of `score_ids`
    error: str | None = None  # why sampling failed; the other rows are unaffected
    draft: DraftResult | None = None
    broke_own_rules: bool = False  # the error is the request's fault
    own_ms: float = 0.0  # spent on its rules or its scores, which the cost model knows nothing of


class OverflowPlan(NamedTuple):
    """The part of a tier that holds what a context has beyond the pool. Its blocks' ids follow the pool's."""

    tier: Literal["host", "disk"]
    first_index: int  # of a table. From there on, the first group's blocks are in the overflow
    num_blocks: int


class RunnerInfo(Struct, frozen=True):
    """What a loaded runner settled on, with every `auto` of the config resolved."""

    backend: str  # as shown to users, such as "cpu (avx2)"
    fingerprint: bytes  # of its blocks' bytes: equal on two workers exactly when those are interchangeable
    num_blocks: int
    block_size: int
    max_batch: int  # the most rows in a plan
    chunk_tokens: int  # the most prefill tokens in a plan; rows that decode come on top
    depth: int = 1  # how many plans may be launched and not yet collected
    max_draft_tokens: int = 0  # in one row; above 0 only with a depth of 1
    window: int | None = None  # the widest, if every layer slides: how many positions a token sees, its own included
    sink_tokens: int = 0  # how many first positions every token sees besides
    num_groups: int = 1  # of layers, each with its own blocks. If there are several, the first is of full layers
    group_window: int | None = None  # of all the other groups
    num_state_blocks: int = 0  # that hold one sequence's recurrent state
    turn_end_ids: frozenset[int] = frozenset()  # the tokens that end a message, where such a state is worth caching
    num_shared_cores: int = 0  # that it and its neighbours take turns on. Its step costs are then for all of them
    notices: tuple[str, ...] = ()  # what start-up should tell the user, such as a slow fallback
    weights: str = "bfloat16"  # as shown to users, such as "int4 (awq)"
    num_layers: int = 1
    num_residual_blocks: int = 0  # that hold the residuals of one block's tokens; 0 if not even one token's fit a block
    vocab_size: int = 1
    chosen_share: float = 0.0  # of the experts, for one token; 0 without experts
    num_stages: int = 1  # that each step passes through in turn. With several, a step's cost is that of one
    kv_kind: bytes = b""  # equal on two workers exactly when their blocks differ only in how ranks divide them
    block_slice: BlockSlice | None = None  # what this rank's blocks hold
    overflow: OverflowPlan | None = None
    sparse_tokens: int | None = None  # that a generated token reads, in whole blocks

    @property
    def shares_cores(self) -> bool:
        return self.num_shared_cores > 0

    @property
    def slides(self) -> bool:
        """Whether any blocks are freed as they leave a window."""
        return self.window is not None or self.num_groups > 1

    @property
    def num_moving_blocks(self) -> int:
        """Of a group that slides: the most that its sinks, its window and a chunk can touch."""
        width = self.window or self.group_window or 0
        num_sink_blocks = num_blocks_for(self.sink_tokens, self.block_size)
        return num_sink_blocks + num_blocks_for(width + self.chunk_tokens, self.block_size) + 1

    @property
    def max_length(self) -> int | None:
        """The longest sequence that the pool and its overflow can run. None if they can run any, as the window fits."""
        if self.overflow is not None:
            return (self.overflow.first_index + self.overflow.num_blocks) * self.block_size
        if self.window is not None:
            num_sink_blocks = num_blocks_for(self.sink_tokens, self.block_size)
            num_window_blocks = num_blocks_for(self.window - 1, self.block_size)
            if num_sink_blocks + num_window_blocks < self.num_blocks:
                return None
        if self.num_state_blocks:
            return self.num_full_blocks * self.block_size
        return max(self.num_blocks // self.num_groups, self.num_full_blocks) * self.block_size

    @property
    def num_full_blocks(self) -> int:
        """What one long sequence's first group can have of the pool, beside its windows, its state and a snapshot."""
        return self.num_blocks - (self.num_groups - 1) * self.num_moving_blocks - 2 * self.num_state_blocks


class Runner(Protocol):
    """Runs plans in the order given. One thread calls it."""

    @property
    def info(self) -> RunnerInfo: ...

    def launch(self, plan: StepPlan) -> None:
        """Start a step. It may return before the device has finished."""

    def collect(self) -> list[RowResult]:
        """Wait for the oldest uncollected step. Its KV is then in the pool, visible to other threads and processes."""
