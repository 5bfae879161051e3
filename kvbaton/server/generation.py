"""What to generate, in no API's shape: a dialect states the options, and the `Preprocessor` makes the `Generation`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..engine.request import Request
from ..text.grammar import AllowedCalls
from ..text.reasoning import ReasoningFormat, Thinking


@dataclass(frozen=True)
class BeamSearch:
    """A search with one beam for each choice."""

    length_penalty: float


@dataclass(frozen=True)
class Truncation:
    """Cuts a prompt down, instead of refusing it."""

    num_tokens: int | None  # None keeps as many as leave room for the answer
    keeps_start: bool = False  # and not the end


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    """What a user asks for, beside the prompt. A dialect checks each value's range, and the `Preprocessor` the rest."""

    model: str | None = None  # an adapter's name picks that adapter
    max_tokens: int | None = None  # None runs to the model's limit, and 0 only scores the prompt
    min_tokens: int = 0
    num_choices: int = 1  # for each prompt
    seed: int | None = None

    # None takes the model's own default.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] = ()

    # The answer's format: at most one of these.
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    one_of: Sequence[str] | None = None
    grammar: str | None = None  # in GBNF or Lark

    add_special_tokens: bool | None = None  # such as BOS; None adds them to a text, but not to what a template wrote
    truncation: Truncation | None = None
    skip_special_tokens: bool = True
    include_stop_text: bool = False  # keep the stop string or the stop token in the answer
    beam_search: BeamSearch | None = None
    num_logprobs: int | None = None  # how many alternatives to report beside each token; None reports nothing
    num_prompt_logprobs: int | None = None  # the same for the prompt's tokens, which each choice's first delta brings
    echo: bool = False  # begin each choice with its prompt, which is scored too if there are logprobs
    resume_token_ids: Sequence[int] = ()  # the start of the answer, which the client already has
    cache_salt: str = ""
    priority: int = 0  # the lower goes first


@dataclass(frozen=True, kw_only=True)
class Generation:
    """The cluster's requests for one response, and how to read their tokens. Every run of it gives the same result."""

    model: str  # the name in the response
    requests: Sequence[Request]  # one for each choice: those of the first prompt, then those of the next
    num_choices: int  # for each prompt
    beam_search: BeamSearch | None
    echo: bool
    prompt_texts: Sequence[str | None]  # for each prompt, its text if it came as text
    score_only: bool  # each request's one token is run only to score the prompt, and is dropped
    num_prompt_logprobs: int | None
    stop: Sequence[str]
    include_stop_text: bool
    hidden_ids: frozenset[int]  # tokens that leave no text
    thinking: Thinking  # where the prompt leaves the model
    reasoning_format: ReasoningFormat
    answer_start: str  # what the prompt already holds of the answer
    calls: AllowedCalls | None

    @property
    def adapter(self) -> str | None:
        """The digest, if `model` is an adapter's name."""
        return self.requests[0].adapter

    @property
    def has_logprobs(self) -> bool:
        return self.requests[0].sampling.num_logprobs is not None or self.num_prompt_logprobs is not None
