"""OpenAI's `/v1/chat/completions`: the next turn of a conversation, with reasoning and tool calls."""

import secrets
from collections.abc import Sequence

from ...engine.errors import RequestError
from ...text.tools import CallPiece
from ...text.vocabulary import Vocabulary
from ..choice import Delta, ScoredToken
from ..json_body import Json
from ..preprocessor import Preprocessor
from .chat_body import ChatBody, Name
from .dialect import Dialect, Parsed, Progress
from .openai_body import parse_body
from .openai_json import OpenAiRenderer, v1_error_json

__all__ = ["CHAT", "ChatBody", "Name"]


def _parse(raw: bytes, preprocessor: Preprocessor, max_model_len: int) -> Parsed:
    body = parse_body(raw, ChatBody, preprocessor)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs` to be true")
    num_logprobs = body.top_logprobs if body.logprobs else None
    max_depth = preprocessor.limits.json_depth
    options = body.options(body.max_completion_tokens or body.max_tokens, num_logprobs, max_depth)
    generation = preprocessor.from_conversation(body.conversation(max_depth), options, max_model_len)
    return Parsed(generation, _ChatRenderer(body, generation.model, preprocessor.vocabulary))


class _ChatRenderer(OpenAiRenderer):
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: str, vocabulary: Vocabulary) -> None:
        super().__init__(body, model, vocabulary)
        self._wants_function_call = bool(body.functions)

    def response(self, choices: Sequence[Delta], progress: Progress) -> Json:
        return super().response(choices, progress) | self.prompt_logprobs(choices[0])

    def whole_choice(self, index: int, delta: Delta) -> Json:
        calls = [_call_json(call) for call in delta.calls]
        return self.choice(index, delta, "message", {"role": "assistant"} | self._message_json(delta, calls))

    def chunk_choice(self, index: int, delta: Delta, first: bool) -> Json:
        calls = None
        if delta.calls:
            calls = [{"index": piece.index} | _call_json(piece) for piece in delta.calls]
        message = self._message_json(delta, calls)
        if first:
            message = {"role": "assistant"} | message
        return self.choice(index, delta, "delta", message)

    def logprobs(self, scores: Sequence[ScoredToken]) -> Json:
        content = []
        for score in scores:
            assert score.logprobs is not None  # chat echoes no prompt
            top = [self._token_json(token_id, logprob) for token_id, logprob in score.logprobs.top]
            content.append(self._token_json(score.token_id, score.logprobs.chosen) | {"top_logprobs": top})
        return {"content": content, "refusal": None}

    def _token_json(self, token_id: int, logprob: float) -> Json:
        token_bytes = list(self.vocabulary.token_bytes(token_id))
        return {"token": self.vocabulary.label(token_id), "logprob": logprob, "bytes": token_bytes}

    def _message_json(self, delta: Delta, calls: list[Json] | None) -> Json:
        message: Json = {"content": delta.text}
        if delta.reasoning:  # applications know it by either name
            message["reasoning_content"] = delta.reasoning
            message["reasoning"] = delta.reasoning
        if calls:
            message["content"] = delta.text or None
            message["tool_calls"] = calls
            if self._wants_function_call:
                message["function_call"] = calls[0]["function"]
        return message


def _call_json(piece: CallPiece) -> Json:
    if piece.name is None:  # a later piece of a streamed call
        return {"function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


CHAT = Dialect("/v1/chat/completions", "chat_completions", ChatBody, _parse, v1_error_json)
