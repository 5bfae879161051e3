"""Adds helpers to a route: idle workers that each take a range of the prompt's layers, if the first token comes sooner.

There is no threshold. A prompt of one chunk gains nothing, as its stages would run one after another; nor does one
whose blocks take longer to move than to compute.
"""

from collections.abc import Iterable
from dataclasses import replace

from ...engine.kv.keys import num_blocks_for
from ...engine.scheduling.block_manager import GROWTH_TOKENS
from ...engine.scheduling.stage import ring_length
from .neighbours import are_neighbours
from .pipeline import num_pipelined_blocks, split_layers
from .request_state import RequestState
from .route import Route
from .routing import RouteCosts
from .worker_state import Role, WorkerState


def with_helpers(
    route: Route, state: RequestState, candidates: Iterable[WorkerState], costs: RouteCosts, local_prefill: bool
) -> Route:
    """The route, with as many helpers as make it cheapest. Without `local_prefill`, no decode worker is one."""
    last = route.prefill_worker
    if not (_can_be_stage(last, state) and _can_be_pipelined(route, state)):
        return route

    alike = [worker for worker in candidates if worker.info.fingerprint == last.info.fingerprint]
    willing = [worker for worker in alike if local_prefill or worker.role is not Role.DECODE]
    willing.sort(key=lambda worker: (worker.role is Role.DECODE, worker.id))  # prefill workers first
    helpers: list[WorkerState] = []
    for worker in willing:
        if len(helpers) + 1 == last.info.num_layers:
            break
        if _can_be_stage(worker, state) and not any(_compete(worker, other) for other in (last, *helpers)):
            helpers.append(worker)

    num_helpers = min(range(len(helpers) + 1), key=lambda count: _prefill_ms(route, state, helpers[:count], costs))
    return replace(route, helpers=tuple(helpers[:num_helpers]))


def _can_be_pipelined(route: Route, state: RequestState) -> bool:
    """Nobody waits for a job item, scores need every position's last layer, and a window frees blocks on the way.

    A recurrent state is not passed from stage to stage, and a worker that has stages of its own is a pipeline already.
    A sparse token needs sketches in every layer.
    """
    info = route.prefill_worker.info
    if state.request.background or state.request.score_prompt or info.slides or info.num_state_blocks:
        return False
    if info.num_stages > 1 or state.has_lossy_tokens:
        return False
    has_several_chunks = len(state.tokens) - route.num_cached_tokens > info.chunk_tokens
    return has_several_chunks and info.num_residual_blocks > 0


def _can_be_stage(worker: WorkerState, state: RequestState) -> bool:
    """Whether the worker is idle, and its pool holds the prompt and the residuals."""
    if worker.num_sequences:
        return False
    info = worker.info
    num_blocks = num_blocks_for(len(state.tokens) + GROWTH_TOKENS, info.block_size)
    if num_blocks > worker.window.overflow_index:
        return False
    return num_blocks + ring_length(info, num_blocks) * info.num_residual_blocks <= info.num_blocks


def _compete(one: WorkerState, other: WorkerState) -> bool:
    """Whether two workers compute with the same GPU or cores, which either of them already fills."""
    if one is other:
        return True
    if one.endpoint.gpu is not None:
        return one.endpoint.gpu == other.endpoint.gpu
    return are_neighbours(one, other)


def _prefill_ms(route: Route, state: RequestState, helpers: list[WorkerState], costs: RouteCosts) -> float:
    """The time from the prompt's admission to its first token."""
    info = route.prefill_worker.info
    step = costs.step_in(route.prefill_worker.pool_name)
    start = route.num_cached_tokens

    def computing_ms(first: int, end: int) -> float:
        num_chunks = num_blocks_for(end - first, info.chunk_tokens)
        return num_chunks * step.base_ms + step.of_row(first, end - first)

    if not helpers:
        return computing_ms(start, len(state.tokens))

    # The helpers fetch what they lack of the cached prefix, one after another, from the last stage.
    prefix_keys = state.keys[: start // info.block_size]
    num_lacking = sum(len(prefix_keys) - helper.index.num_matching(prefix_keys) for helper in helpers)

    # The slowest stage sets the pace, and the last chunk has still to pass through all the others.
    end = num_pipelined_blocks(len(state.tokens), info.block_size) * info.block_size
    last_chunk = max(start, end - info.chunk_tokens)
    share = max(layers.share for layers in split_layers(info.num_layers, len(helpers) + 1))
    token_moving_ms = (1 + info.num_residual_blocks) * costs.block_ms / info.block_size
    pace_ms = max(share * computing_ms(start, end), token_moving_ms * (end - start))
    passing_ms = share * computing_ms(last_chunk, end) + token_moving_ms * (end - last_chunk)
    return num_lacking * costs.block_ms + pace_ms + len(helpers) * passing_ms + computing_ms(end, len(state.tokens))
