"""Refuses, before any work, requests that can never fit and those that would overfill the queue."""

from collections.abc import Iterable, Sequence

from ...engine.config import Limits
from ...engine.errors import ContextLengthError, OverloadedError, RequestError
from ...engine.request import Request
from .request_state import RequestState


def check_length(request: Request, max_model_len: int, limited_by_pool: bool) -> None:
    if not request.prompt or len(request.output) >= request.max_tokens:
        raise RequestError("a request needs a prompt, and at least one token left to generate")
    if len(request.prompt) + request.max_tokens > max_model_len:
        asked = f"{len(request.prompt)} prompt tokens and {request.max_tokens} output tokens"
        cause = (
            "; the KV pool holds no more, so raise kv.memory, or set max_model_len and a tier for the rest"
            if limited_by_pool
            else ""
        )
        raise ContextLengthError(f"{asked} exceed the limit of {max_model_len} tokens{cause}")


def check_queue(requests: Sequence[Request], not_decoding: Iterable[RequestState], limits: Limits) -> None:
    """A request counts as queued until it decodes."""
    new = [len(request.prompt) for request in requests if _is_limited(request)]
    if not new:
        return
    queued = [len(state.tokens) for state in not_decoding if _is_limited(state.request)]
    _check_limit("queue_requests", limits.queue_requests, len(new), len(queued), RequestError)
    _check_limit("queue_tokens", limits.queue_tokens, sum(new), sum(queued), ContextLengthError)


def check_waiting(requests: Sequence[Request], num_waiting_streams: int, limits: Limits) -> None:
    if num_waiting_streams >= limits.waiting_streams and any(map(_is_limited, requests)):
        raise OverloadedError(
            f"{num_waiting_streams} streams are waiting to go on: limits.waiting_streams is {limits.waiting_streams}"
        )


def _is_limited(request: Request) -> bool:
    """Jobs bound their own items, and a beam search that has begun must be able to finish."""
    return not (request.background or request.is_beam_step)


def _check_limit(name: str, limit: int, num_new: int, num_queued: int, never_fits: type[RequestError]) -> None:
    if num_new > limit:
        raise never_fits(f"the request alone is over limits.{name}, which is {limit}")
    if num_new + num_queued > limit:
        raise OverloadedError(f"the queue is full: limits.{name} is {limit}")
