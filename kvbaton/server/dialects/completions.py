"""OpenAI's `/v1/completions`: continues prompts that come as text or as token ids."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta

from ...engine.errors import RequestError
from ..choice import Delta, ScoredToken
from ..json_body import Json, Natural
from ..preprocessor import Preprocessor, Prompt
from .dialect import Dialect, Parsed
from .openai_body import Body, NumLogprobs, parse_body
from .openai_json import OpenAiRenderer, v1_error_json


class CompletionBody(Body, kw_only=True):
    prompt: str | Annotated[list[Natural | str | list[Natural]], Meta(min_length=1)]
    max_tokens: Natural | None = 16
    logprobs: NumLogprobs | None = None
    echo: bool = False
    best_of: Literal[1] = 1


def _parse(raw: bytes, preprocessor: Preprocessor, max_model_len: int) -> Parsed:
    body = parse_body(raw, CompletionBody, preprocessor)
    options = body.options(body.max_tokens, body.logprobs, preprocessor.limits.json_depth, echo=body.echo)
    generation = preprocessor.from_prompts(_prompts(body), options, max_model_len)
    return Parsed(generation, _CompletionRenderer(body, generation.model, preprocessor.vocabulary))


def _prompts(body: CompletionBody) -> Sequence[Prompt]:
    if isinstance(body.prompt, str):
        return [body.prompt]
    token_ids = [item for item in body.prompt if isinstance(item, int)]
    if len(token_ids) == len(body.prompt):
        return [token_ids]
    if token_ids:
        raise RequestError("`prompt` should be a text, a list of token ids, or a list of those")
    return [item for item in body.prompt if not isinstance(item, int)]


class _CompletionRenderer(OpenAiRenderer):
    id_prefix = "cmpl"
    response_object = "text_completion"
    chunk_object = "text_completion"

    def whole_choice(self, index: int, delta: Delta) -> Json:
        return self.choice(index, delta, "text", delta.text) | self.prompt_logprobs(delta)

    def chunk_choice(self, index: int, delta: Delta, first: bool) -> Json:
        return self.choice(index, delta, "text", delta.text)

    def logprobs(self, scores: Sequence[ScoredToken]) -> Json:
        return {
            "tokens": [self.vocabulary.label(score.token_id) for score in scores],
            "token_logprobs": [None if score.logprobs is None else score.logprobs.chosen for score in scores],
            "top_logprobs": [self._top_logprobs(score) for score in scores],
            "text_offset": [score.offset for score in scores],
        }

    def _top_logprobs(self, score: ScoredToken) -> Json | None:
        if score.logprobs is None:
            return None
        by_label: Json = {}
        for token_id, logprob in (*score.logprobs.top, (score.token_id, score.logprobs.chosen)):
            by_label.setdefault(self.vocabulary.label(token_id), logprob)  # of two with one spelling, the likelier
        return by_label


COMPLETIONS = Dialect("/v1/completions", "completions", CompletionBody, _parse, v1_error_json)
