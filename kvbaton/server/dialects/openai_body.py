"""The request fields that OpenAI's completions and chat share, and the options that they stand for.

These types are both the validator and the OpenAPI description, which also shows their names and docstrings.
"""

# ruff: noqa: RUF012 (msgspec copies an empty default for each instance)

import json
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta

from ...engine.errors import RequestError
from ..generation import BeamSearch, GenerationOptions, Truncation
from ..json_body import Closed, Json, Natural, Positive, parse_object, validate
from ..preprocessor import Preprocessor
from .structured_outputs import ResponseFormat, StructuredOutputs, with_format

B = TypeVar("B", bound="Body")

Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
NumLogprobs = Annotated[int, Meta(ge=0, le=20)]

# Beam search samples nothing, and ranks token ids by the model's raw logprobs. So each of these fields must be zero,
# empty or one of the values that change nothing.
_NEUTRAL_IN_BEAM_SEARCH: dict[str, tuple[float, ...]] = {
    "temperature": (1,),
    "top_p": (1,),
    "top_k": (-1,),
    "min_p": (),
    "presence_penalty": (),
    "frequency_penalty": (),
    "repetition_penalty": (1,),
    "logit_bias": (),
    "stop": (),
    "resume_token_ids": (),
}

# Fields of OpenAI's and vLLM's that kvbaton does not implement, each with the value at which it changes nothing.
_NEUTRAL_VALUES: Json = {
    "suffix": "",
    "echo": False,  # in chat
    "chat_template": "",
    "include_reasoning": True,
    "thinking_token_budget": -1,
    "early_stopping": False,
    "watermarking": False,
    "return_tokens_as_token_ids": False,
    "return_prompt_text": False,
    "logprob_token_ids": [],
    "logits_processors": [],
    "repetition_detection": {},
    "kv_transfer_params": {},
    "ec_transfer_params": {},
    "vllm_xargs": {},
}


class StreamOptions(Closed):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # OpenAI's padding, which is no part of the output


class Body(Closed, kw_only=True):
    """A sampling field that is left out takes the model's own default."""

    model: str | None = None
    n: Positive = 1
    seed: int | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Share | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = {}
    min_tokens: Natural = 0
    stop: str | list[str] = []
    stop_token_ids: Annotated[list[Natural], Meta(max_length=256)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    allowed_token_ids: list[Natural] | None = None
    bad_words: list[str] = []
    use_beam_search: bool = False
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] = 1.0
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    prompt_logprobs: NumLogprobs | None = None
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0
    request_id: Annotated[str, Meta(max_length=256)] = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    resume_token_ids: list[Natural] = []
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    # Accepted and unused: none of these bears on the output.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prediction: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    session_id: Any = None
    stream_interval: Any = None
    spaces_between_special_tokens: Any = None
    guided_decoding_backend: Any = None
    media_io_kwargs: Any = None
    mm_processor_kwargs: Any = None
    return_mm_kwargs: Any = None
    return_token_offsets: Any = None
    routed_experts_prompt_start: Any = None

    def __post_init__(self) -> None:
        if self.truncate_prompt_tokens == 0:
            raise ValueError("`truncate_prompt_tokens` should be at least 1, or -1 for as many as fit")
        if self.stream and self.prompt_logprobs:
            raise ValueError("`prompt_logprobs` cannot go with `stream`")
        if not self.use_beam_search:
            if self.length_penalty != 1:
                raise ValueError("`length_penalty` needs `use_beam_search` to be true")
            return
        for name, neutral_values in _NEUTRAL_IN_BEAM_SEARCH.items():
            value = getattr(self, name)
            if value and value not in neutral_values:
                raise ValueError(f"`{name}` cannot go with `use_beam_search`: leave it out")

    def options(
        self, max_tokens: int | None, num_logprobs: int | None, max_depth: int, *, echo: bool = False
    ) -> GenerationOptions:
        """Completions and chat spell `max_tokens`, `num_logprobs` and `echo` differently. `max_depth` limits JSON."""
        options = GenerationOptions(
            model=self.model,
            max_tokens=max_tokens,
            min_tokens=self.min_tokens,
            num_choices=self.n,
            seed=self.seed,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            allowed_token_ids=self.allowed_token_ids,
            bad_words=self.bad_words,
            add_special_tokens=self.add_special_tokens,
            truncation=self._truncation(),
            skip_special_tokens=self.skip_special_tokens,
            include_stop_text=self.include_stop_str_in_output,
            beam_search=BeamSearch(self.length_penalty) if self.use_beam_search else None,
            num_logprobs=num_logprobs,
            num_prompt_logprobs=None if self.stream else self.prompt_logprobs,
            echo=echo,
            resume_token_ids=self.resume_token_ids,
            cache_salt=self.cache_salt,
            priority=self.priority,
        )
        guided = StructuredOutputs(
            json=self.guided_json, regex=self.guided_regex, choice=self.guided_choice, grammar=self.guided_grammar
        )
        given = [guided, self.structured_outputs or StructuredOutputs()]
        return with_format(options, self.response_format, given, max_depth)

    def _truncation(self) -> Truncation | None:
        if self.truncate_prompt_tokens is None:
            return None
        num_tokens = None if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens
        return Truncation(num_tokens, keeps_start=self.truncation_side == "right")


def parse_body(raw: bytes, body_type: type[B], preprocessor: Preprocessor) -> B:
    body = validate_body(parse_object(raw, preprocessor.limits.json_depth), body_type)
    preprocessor.check_model(body.model)
    return body


def validate_body(fields: Json, body_type: type[B]) -> B:
    unsupported = fields.keys() & _NEUTRAL_VALUES.keys() - set(body_type.__struct_fields__)
    for name in sorted(unsupported):
        if fields[name] not in (None, _NEUTRAL_VALUES[name]):
            raise RequestError(
                f"kvbaton does not support the field `{name}`, except as {json.dumps(_NEUTRAL_VALUES[name])}"
            )
    supported = {name: value for name, value in fields.items() if name not in unsupported}
    return validate(supported, body_type, nullable=["max_tokens"])  # a null there means no limit
