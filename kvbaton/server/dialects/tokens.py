"""vLLM's `/tokenize` and `/detokenize`. Neither is held to `max_model_len`, as clients use them to see what fits."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct
from tokenizers import Tokenizer

from ...engine.errors import RequestError
from ..json_body import Closed, Json, Natural, parse_object, validate
from ..preprocessor import Preprocessor
from .chat import CHAT
from .dialect import Query


class TokenizeBody(Struct):
    """Either `prompt`, with `add_special_tokens`, or `messages`, with any field of a chat."""

    prompt: str | None = None
    messages: list[Any] | None = None
    return_token_strs: bool = False


class _PromptBody(Closed):
    prompt: str
    model: str | None = None
    add_special_tokens: bool = True


class DetokenizeBody(Closed):
    tokens: list[Natural]
    model: str | None = None


def token_queries(tokenizer: Tokenizer, vocab_size: int) -> list[Query]:
    return [
        Query("/tokenize", "tokenize", TokenizeBody, partial(_tokenize, tokenizer)),
        Query("/detokenize", "detokenize", DetokenizeBody, partial(_detokenize, tokenizer, vocab_size)),
    ]


def _tokenize(tokenizer: Tokenizer, raw: bytes, preprocessor: Preprocessor, max_model_len: int) -> Json:
    fields = parse_object(raw, preprocessor.limits.json_depth)
    body = validate(fields, TokenizeBody)
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("the body should have either `prompt` or `messages`")
    fields.pop("return_token_strs", None)
    token_ids = _chat_ids(fields, preprocessor) if body.prompt is None else _prompt_ids(fields, preprocessor)
    token_strs = [tokenizer.id_to_token(token_id) for token_id in token_ids] if body.return_token_strs else None
    return {"count": len(token_ids), "max_model_len": max_model_len, "tokens": token_ids, "token_strs": token_strs}


def _prompt_ids(fields: Json, preprocessor: Preprocessor) -> Sequence[int]:
    body = validate(fields, _PromptBody)
    preprocessor.check_model(body.model)
    return preprocessor.tokenize_text(body.prompt, body.add_special_tokens)


def _chat_ids(fields: Json, preprocessor: Preprocessor) -> Sequence[int]:
    """The chat dialect reads the body, so that no field can bear on its prompt and not on this one."""
    generation = CHAT.parse(msgspec.json.encode(fields), preprocessor, sys.maxsize).generation
    return generation.requests[0].prompt


def _detokenize(
    tokenizer: Tokenizer, vocab_size: int, raw: bytes, preprocessor: Preprocessor, max_model_len: int
) -> Json:
    body = validate(parse_object(raw, preprocessor.limits.json_depth), DetokenizeBody)
    preprocessor.check_model(body.model)
    if max(body.tokens, default=0) >= vocab_size:
        raise RequestError(f"`tokens` has a token id outside this model's vocabulary, which is 0 to {vocab_size - 1}")
    # Unlike `decode`, the batch call lets other threads run.
    [text] = tokenizer.decode_batch([body.tokens], skip_special_tokens=False)
    return {"prompt": text}
