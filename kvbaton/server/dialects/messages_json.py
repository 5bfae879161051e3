"""The message object of Anthropic's messages, the events that build it up, and Anthropic's errors."""

import secrets

import msgspec
import pydantic_core

from ...engine.errors import ContextLengthError, KvbatonError
from ..choice import Delta, FinishReason
from ..json_body import Json
from . import openai_json
from .dialect import Progress, trace_json
from .messages_body import MessagesBody
from .parts import Kind, Part, PartsRenderer

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_SIGNATURE = "unsigned"  # nothing checks it, but some clients drop a thinking block whose signature is empty


class MessagesRenderer(PartsRenderer):
    def __init__(self, body: MessagesBody, model: str) -> None:
        super().__init__()
        self.id = self.response_id = f"msg_{secrets.token_hex(12)}"
        self.streamed = body.stream
        self._max_tokens = body.max_tokens
        self._envelope: Json = {"id": self.id, "type": "message", "role": "assistant", "model": model}

    def whole(self, answer: Delta, progress: Progress) -> Json:
        content = [self._block_json(part) for part in self.parts]
        return self._envelope | {"content": content} | self._stop_json(answer) | _accounts_json(progress)

    def began(self, progress: Progress) -> list[Json]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage_json(progress)}
        return [{"type": "message_start", "message": self._envelope | empty}]

    def opened(self, part: Part) -> list[Json]:
        return [{"type": "content_block_start", "index": part.index, "content_block": self._block_json(part)}]

    def grew(self, part: Part, piece: str) -> list[Json]:
        match part.kind:
            case Kind.REASONING:
                return [_delta_event(part, type="thinking_delta", thinking=piece)]
            case Kind.TEXT:
                return [_delta_event(part, type="text_delta", text=piece)]
            case Kind.CALL:  # clients fail at input that is not JSON, so it waits until it is whole
                return []

    def closed(self, part: Part) -> list[Json]:
        events = []
        if part.kind is Kind.REASONING:
            events.append(_delta_event(part, type="signature_delta", signature=_SIGNATURE))
        if part.kind is Kind.CALL:
            text = msgspec.json.encode(_tool_input(part.text)).decode()
            events.append(_delta_event(part, type="input_json_delta", partial_json=text))
        return [*events, {"type": "content_block_stop", "index": part.index}]

    def ended(self, answer: Delta, progress: Progress) -> list[Json]:
        ending = {"type": "message_delta", "delta": self._stop_json(answer)} | _accounts_json(progress)
        return [ending, {"type": "message_stop"}]

    def error_events(self, error: KvbatonError) -> bytes:
        return self.encode([error_json(error)])

    def _block_json(self, part: Part) -> Json:
        match part.kind:
            case Kind.REASONING:
                return {"type": "thinking", "thinking": part.text, "signature": _SIGNATURE if part.pieces else ""}
            case Kind.TEXT:
                return {"type": "text", "text": part.text}
            case Kind.CALL:
                call_id = f"toolu_{self.id.removeprefix('msg_')}_{part.index}"
                return {"type": "tool_use", "id": call_id, "name": part.tool_name, "input": _tool_input(part.text)}

    def _stop_json(self, answer: Delta) -> Json:
        match answer.finish:
            case FinishReason.TOOL_CALLS:
                reason = "tool_use"
            case FinishReason.LENGTH if len(answer.token_ids) < self._max_tokens:
                reason = "model_context_window_exceeded"
            case FinishReason.LENGTH:
                reason = "max_tokens"
            case _ if answer.stop_string is not None:
                return {"stop_reason": "stop_sequence", "stop_sequence": answer.stop_string}
            case _:
                reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}


def error_json(error: KvbatonError) -> Json:
    general_type = "invalid_request_error" if error.status < 500 else "api_error"
    message = openai_json.error_json(error)["error"]["message"]
    if isinstance(error, ContextLengthError):  # Anthropic has no code for it, so applications look for these words
        message = f"prompt is too long: {message}"
    return {"type": "error", "error": {"type": _ERROR_TYPES.get(error.status, general_type), "message": message}}


def _delta_event(part: Part, **delta: str) -> Json:
    return {"type": "content_block_delta", "index": part.index, "delta": delta}


def _tool_input(arguments: str) -> Json:
    """A block's input must be an object. A call that was cut off keeps its finished values, and a garbled one none."""
    try:
        value = pydantic_core.from_json(arguments, allow_inf_nan=False, allow_partial=True)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _accounts_json(progress: Progress) -> Json:
    return {"usage": _usage_json(progress), "kvbaton": trace_json(progress.trace(0))}


def _usage_json(progress: Progress) -> Json:
    usage = progress.usage()
    return {
        "input_tokens": usage.num_prompt_tokens - usage.num_cached_tokens,  # Anthropic's three input counts add up
        "cache_read_input_tokens": usage.num_cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.num_output_tokens,
    }
