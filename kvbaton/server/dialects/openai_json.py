"""The JSON that OpenAI's completions and chat share: envelopes, chunks, usage, errors and the list of models.

It is all plain dicts, because a chunk is made for every streamed token.
"""

import secrets
import string
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar
from urllib.parse import quote

import msgspec

from ...engine.errors import ContextLengthError, KvbatonError, RequestError
from ...text.vocabulary import Vocabulary
from ..choice import Delta, FinishReason, ScoredToken
from ..json_body import Json
from .dialect import Progress, Usage, trace_json
from .openai_body import Body, StreamOptions

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_MAX_ERROR_CHARS = 2000  # a message may quote a field of any size
_SAFE_IN_ID = string.punctuation.replace("%", "")
_DONE = b"data: [DONE]\n\n"


class OpenAiRenderer(ABC):
    """A `Renderer` of everything but a choice's content and logprobs, which a subclass supplies."""

    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Body, model: str, vocabulary: Vocabulary) -> None:
        self.response_id = response_id = f"{self.id_prefix}-{body.request_id or secrets.token_hex(12)}"
        self.id = quote(response_id, safe=_SAFE_IN_ID)  # a user's text must stay one word, in a header and in the log
        self.streamed = body.stream
        self.vocabulary = vocabulary
        self._stream_options = body.stream_options or StreamOptions()
        self._return_token_ids = body.return_token_ids
        self._stop_token_ids = body.stop_token_ids
        envelope = {"id": response_id, "created": int(time.time()), "model": model}
        self._response_envelope: Json = envelope | {"object": self.response_object}
        self._chunk_envelope: Json = envelope | {"object": self.chunk_object}
        self._begun_choices: set[int] = set()
        self._around_text: dict[int, tuple[bytes, bytes]] = {}  # the rest of a plain token's event, by choice

    @abstractmethod
    def whole_choice(self, index: int, delta: Delta) -> Json:
        """A choice of the unstreamed response."""

    @abstractmethod
    def chunk_choice(self, index: int, delta: Delta, first: bool) -> Json:
        """The choice of one chunk. `first` says whether the choice has had no chunk before."""

    @abstractmethod
    def logprobs(self, scores: Sequence[ScoredToken]) -> Json: ...

    def choice(self, index: int, delta: Delta, content_key: str, content: str | Json) -> Json:
        """The content, with the fields that every choice has."""
        # The values of `FinishReason` are OpenAI's words.
        choice: Json = {"index": index, "logprobs": None, "finish_reason": delta.finish, content_key: content}
        if delta.scores:
            choice["logprobs"] = self.logprobs(delta.scores)
        if self._return_token_ids:
            choice["token_ids"] = delta.token_ids
        if delta.finish:
            choice["stop_reason"] = self._stop_reason(delta)
        return choice

    def _stop_reason(self, delta: Delta) -> str | int | None:
        """Which of the request's own stop strings and ids ended the choice, if any did."""
        if delta.stop_string is not None:
            return delta.stop_string
        if delta.finish is not FinishReason.LENGTH and delta.token_ids[-1] in self._stop_token_ids:
            return delta.token_ids[-1]
        return None

    def prompt_logprobs(self, delta: Delta) -> Json:
        """vLLM's `prompt_logprobs` field, or no field if it was not asked for."""
        if not delta.prompt_scores:
            return {}
        return {"prompt_logprobs": [self._prompt_position(score) for score in delta.prompt_scores]}

    def _prompt_position(self, score: ScoredToken) -> Json | None:
        """The prompt's token and then its alternatives, by id."""
        if score.logprobs is None:
            return None
        ranked = [(score.token_id, score.logprobs.chosen, score.logprobs.rank)]
        ranked += [(token_id, logprob, rank) for rank, (token_id, logprob) in enumerate(score.logprobs.top, start=1)]
        return {
            str(token_id): {"logprob": logprob, "rank": rank, "decoded_token": self.vocabulary.label(token_id)}
            for token_id, logprob, rank in ranked
        }

    def response(self, choices: Sequence[Delta], progress: Progress) -> Json:
        return self._response_envelope | {
            "choices": [self.whole_choice(index, delta) for index, delta in enumerate(choices)],
            "usage": _usage_json(progress.usage()),
            "kvbaton": trace_json(progress.trace(0)),
        }

    def events(self, index: int, delta: Delta, progress: Progress) -> bytes:
        """One chunk for each token, with or without text."""
        around_text = self._around_text.get(index)
        if around_text and not (delta.finish or delta.reasoning or delta.calls or delta.scores):
            return msgspec.json.encode(delta.text).join(around_text)

        first = index not in self._begun_choices
        if first:
            self._begin_choice(index)
        chunk = self._chunk(index, delta, first)
        if self._stream_options.continuous_usage_stats:
            chunk["usage"] = _usage_json(progress.usage())
        if delta.finish:
            chunk["kvbaton"] = trace_json(progress.trace(index))
        return _event(chunk)

    def _begin_choice(self, index: int) -> None:
        """If the choice's later chunks will mostly differ in their text alone, write the rest of them now."""
        self._begun_choices.add(index)
        if not (self._return_token_ids or self._stream_options.continuous_usage_stats):
            # The text is a chunk's last string, so no id or name of the user's can be taken for it.
            before, _, after = _event(self._chunk(index, Delta("*"), first=False)).rpartition(b'"*"')
            self._around_text[index] = (before, after)

    def _chunk(self, index: int, delta: Delta, first: bool) -> Json:
        return self._chunk_envelope | {"choices": [self.chunk_choice(index, delta, first)]}

    def closing_events(self, progress: Progress) -> bytes:
        if self._stream_options.include_usage:
            return _event(self._chunk_envelope | {"choices": [], "usage": _usage_json(progress.usage())}) + _DONE
        return _DONE

    def error_events(self, error: KvbatonError) -> bytes:
        return _event(error_json(error)) + _DONE


def v1_error_json(error: KvbatonError) -> Json:
    """An error of a `/v1` route, where applications know an over-long prompt by OpenAI's own code."""
    body = error_json(error)
    if isinstance(error, ContextLengthError):
        body["error"]["code"] = "context_length_exceeded"
    return body


def error_json(error: KvbatonError) -> Json:
    """An error whose code names the client's exception. A job's record has no status, so the code is all it has."""
    client_type = RequestError if isinstance(error, ContextLengthError) else type(error)
    general_type = "invalid_request_error" if error.status < 500 else "server_error"
    return {
        "error": {
            "message": str(error)[:_MAX_ERROR_CHARS],
            "type": _ERROR_TYPES.get(error.status, general_type),
            "param": None,
            "code": client_type.__name__,
        }
    }


def model_json(name: str, created: int, max_model_len: int | None) -> Json:
    return {"id": name, "object": "model", "created": created, "owned_by": "kvbaton", "max_model_len": max_model_len}


def model_list_json(models: Sequence[Json]) -> Json:
    return {"object": "list", "data": models}


def _usage_json(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.num_prompt_tokens,
        "completion_tokens": usage.num_output_tokens,
        "total_tokens": usage.num_prompt_tokens + usage.num_output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.num_cached_tokens},
    }


def _event(data: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)
