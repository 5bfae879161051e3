"""The response object of OpenAI's responses, and the events that build it up."""

import itertools
import secrets
import time
from collections.abc import Sequence

import msgspec

from ...engine.errors import KvbatonError
from ..choice import Delta, FinishReason
from ..json_body import Json
from ..preprocessor import Preprocessor
from .dialect import Progress, trace_json
from .openai_json import error_json
from .parts import Kind, Part, PartsRenderer
from .responses_body import ResponsesBody
from .responses_store import item_id_of, new_response_id

_ID_PREFIXES = {Kind.REASONING: "rs", Kind.TEXT: "msg", Kind.CALL: "fc"}
_EVENT_STEMS = {
    Kind.REASONING: "response.reasoning_text",
    Kind.TEXT: "response.output_text",
    Kind.CALL: "response.function_call_arguments",
}
_ECHOED_FIELDS = (
    "instructions",
    "previous_response_id",
    "store",
    "max_output_tokens",
    "temperature",
    "top_p",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "text",
    "reasoning",
    "metadata",
    "background",
    "truncation",
)


class ResponsesRenderer(PartsRenderer):
    def __init__(self, body: ResponsesBody, model: str, preprocessor: Preprocessor) -> None:
        super().__init__()
        self.id = f"resp_{secrets.token_hex(12)}"
        self.response_id = new_response_id(self.id)
        self.streamed = body.stream
        self.finished: Json = {}  # the whole response, once it has been rendered either way
        self._reasoning_end_id = preprocessor.reasoning_end_id
        self._sequence_numbers = itertools.count()
        self._envelope: Json = {
            "id": self.response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
        } | msgspec.to_builtins({name: getattr(body, name) for name in _ECHOED_FIELDS})

    def whole(self, answer: Delta, progress: Progress) -> Json:
        response = self._envelope | {
            "output": [self._finished_item(part) for part in self.parts],
            "usage": self._usage_json(answer, progress),
            "kvbaton": trace_json(progress.trace(0)),
        }
        if answer.finish is FinishReason.LENGTH:
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response |= {"status": "completed", "completed_at": int(time.time())}
        self.finished = response
        return response

    def began(self, progress: Progress | None = None) -> list[Json]:
        return [{"type": name, "response": self._envelope} for name in ("response.created", "response.in_progress")]

    def opened(self, part: Part) -> list[Json]:
        item = self._empty_item(part)
        events = [{"type": "response.output_item.added", "output_index": part.index, "item": item}]
        if part.kind is not Kind.CALL:
            events.append(self._event("response.content_part.added", part, part=_content_json(part)))
        return events

    def grew(self, part: Part, piece: str) -> list[Json]:
        return [self._text_event("delta", part, delta=piece)]

    def closed(self, part: Part) -> list[Json]:
        if part.kind is Kind.CALL:
            events = [self._text_event("done", part, name=part.tool_name, arguments=part.text)]
        else:
            events = [
                self._text_event("done", part, text=part.text),
                self._event("response.content_part.done", part, part=_content_json(part)),
            ]
        item = self._finished_item(part)
        return [*events, {"type": "response.output_item.done", "output_index": part.index, "item": item}]

    def ended(self, answer: Delta, progress: Progress) -> list[Json]:
        response = self.whole(answer, progress)
        return [{"type": f"response.{response['status']}", "response": response}]

    def error_events(self, error: KvbatonError) -> bytes:
        events = [] if self.deltas else self.began()
        details = error_json(error)["error"]
        # The event's type has the details at its top level, but the `openai` package raises only at an `error` key.
        events.append(details | {"type": "error", "error": details})
        failure = {"status": "failed", "error": {"code": "server_error", "message": details["message"]}}
        events.append({"type": "response.failed", "response": self._envelope | failure})
        return self.encode(events)

    def encode(self, events: Sequence[Json]) -> bytes:
        for event in events:
            event["sequence_number"] = next(self._sequence_numbers)
        return super().encode(events)

    def _text_event(self, stage: str, part: Part, **fields: object) -> Json:
        if part.kind is Kind.TEXT:
            fields["logprobs"] = []
        return self._event(f"{_EVENT_STEMS[part.kind]}.{stage}", part, **fields)

    def _event(self, name: str, owner: Part, /, **fields: object) -> Json:
        if owner.kind is not Kind.CALL:
            fields["content_index"] = 0
        return {"type": name, "item_id": self._item_id(owner), "output_index": owner.index} | fields

    def _item_id(self, part: Part) -> str:
        return item_id_of(self._envelope["id"], _ID_PREFIXES[part.kind], part.index)

    def _empty_item(self, part: Part) -> Json:
        item = {"id": self._item_id(part), "status": "in_progress"}
        match part.kind:
            case Kind.REASONING:
                return item | {"type": "reasoning", "summary": [], "content": []}
            case Kind.TEXT:
                return item | {"type": "message", "role": "assistant", "content": []}
            case Kind.CALL:
                call_id = item_id_of(self.id, "call", part.index)
                return item | {"type": "function_call", "call_id": call_id, "name": part.tool_name, "arguments": ""}

    def _finished_item(self, part: Part) -> Json:
        is_cut_off = part is self.parts[-1] and self.deltas[-1].finish is FinishReason.LENGTH
        item = self._empty_item(part) | {"status": "incomplete" if is_cut_off else "completed"}
        if part.kind is Kind.CALL:
            return item | {"arguments": part.text}
        return item | {"content": [_content_json(part)]}

    def _usage_json(self, answer: Delta, progress: Progress) -> Json:
        usage = progress.usage()
        return {
            "input_tokens": usage.num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens(answer)},
            "total_tokens": usage.num_prompt_tokens + usage.num_output_tokens,
        }

    def _num_reasoning_tokens(self, answer: Delta) -> int:
        """The tokens up to and including the tag that closes the reasoning."""
        if not answer.reasoning:
            return 0
        if self._reasoning_end_id in answer.token_ids:
            return answer.token_ids.index(self._reasoning_end_id) + 1
        return len(answer.token_ids)


def _content_json(part: Part) -> Json:
    if part.kind is Kind.REASONING:
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}


def deleted_json(response_id: str) -> Json:
    return {"id": response_id, "object": "response", "deleted": True}
