"""The one validator behind every dialect: from prompts and options to the requests that the cluster will run.

Every fault that depends on the model or on the limits is found here, before anything starts. Preprocessing can be slow,
and touches nothing that changes, so it is meant for threads.
"""

import copy
import hashlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Self

from msgspec.structs import replace

from ..engine.config import Limits
from ..engine.errors import ContextLengthError, NotFoundError, RequestError
from ..engine.model.spec import Checkpoint
from ..engine.request import Request
from ..text.conversation import Conversation
from ..text.grammar import AllowedCalls
from ..text.prompt import Opening, PromptBuilder
from ..text.reasoning import Thinking
from ..text.tool_formats import TOOL_TAGS
from .generation import Generation, GenerationOptions
from .sampling import SamplingBuilder, check_token_ids

Prompt = str | Sequence[int]

_NO_LIMIT = sys.maxsize  # on a prompt's tokens
MAX_REPEATED_LOGPROBS = 500_000  # of prompts, in the choices after each one's first


class Preprocessor:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Any, served_names: Sequence[str], limits: Limits) -> None:
        self._served_names = served_names
        self._adapters: Mapping[str, str] = {}
        self.limits = limits
        self._vocab_size = checkpoint.spec.vocab_size
        self._prompt_builder = PromptBuilder(tokenizer)
        self.vocabulary = self._prompt_builder.vocabulary
        form = self._prompt_builder.reasoning_format
        self.reasoning_end_id = None if form is None else self.vocabulary.added_ids[form.tags[0]]
        self._sampling_builder = SamplingBuilder(checkpoint, self.vocabulary)

    def warm_up(self) -> None:
        """Do now what the first request of some kind would make every stream wait for."""
        self._sampling_builder.warm_up()

    def with_adapters(self, adapters: Mapping[str, str]) -> Self:
        """A preprocessor for which these adapters are served. They are digests, by name."""
        other = copy.copy(self)
        other._adapters = adapters
        return other

    def check_model(self, name: str | None) -> None:
        """Raise NotFoundError if a request names a model, and that is neither a served name nor an adapter's."""
        if name and name not in self._served_names and name not in self._adapters:
            served = ", ".join(map(repr, [self._served_names[0], *self._adapters]))
            raise NotFoundError(f"the model {name[:200]!r} is not served here: this cluster has {served}")

    def tokenize_text(self, text: str, add_special_tokens: bool) -> list[int]:
        """The ids that a generation from this text would get, however many they are."""
        return self._prompt_builder.from_text(text, _NO_LIMIT, add_special_tokens=add_special_tokens)

    def tokenize_conversation(self, conversation: Conversation, add_special_tokens: bool = False) -> list[int]:
        """The ids that a generation from this conversation would get, however many they are."""
        return self._prompt_builder.from_conversation(conversation, _NO_LIMIT, add_special_tokens=add_special_tokens)

    def from_prompts(self, prompts: Sequence[Prompt], options: GenerationOptions, max_model_len: int) -> Generation:
        """A generation that continues each prompt as it stands."""
        self._check_limits(options, len(prompts))
        all_token_ids = []
        texts = []
        for prompt in prompts:
            whole = self._tokenize(prompt, options, max_model_len)
            token_ids = _truncate(whole, options, max_model_len)
            all_token_ids.append(token_ids)
            texts.append(prompt if isinstance(prompt, str) and len(token_ids) == len(whole) else None)
        return self._generation(all_token_ids, texts, options, max_model_len, Opening(Thinking.OVER), calls=None)

    def from_conversation(
        self, conversation: Conversation, options: GenerationOptions, max_model_len: int
    ) -> Generation:
        """A generation of the next turn, which may reason and call tools."""
        self._check_limits(options, num_prompts=1)
        if len(conversation.turns) > _token_limit(options, max_model_len):  # a template is slow to find that out
            raise ContextLengthError(
                f"this model's maximum context length is {max_model_len} tokens, but there are "
                f"{len(conversation.turns)} messages"
            )
        calls = self._allowed_calls(conversation)
        whole = self._prompt_builder.from_conversation(
            conversation, _token_limit(options, max_model_len), add_special_tokens=bool(options.add_special_tokens)
        )
        token_ids = _truncate(whole, options, max_model_len)
        opening = self._prompt_builder.opening(conversation, token_ids)
        return self._generation([token_ids], [None], options, max_model_len, opening, calls)

    def _generation(
        self,
        prompts: Sequence[Sequence[int]],
        prompt_texts: Sequence[str | None],
        options: GenerationOptions,
        max_model_len: int,
        opening: Opening,
        calls: AllowedCalls | None,
    ) -> Generation:
        all_max_tokens = [_max_tokens(options, len(prompt), max_model_len) for prompt in prompts]
        sampling = self._sampling_builder.build(options, calls, opening)
        check_token_ids("resume_token_ids", options.resume_token_ids, self._vocab_size)
        echo = options.echo and not options.resume_token_ids  # a client that resumes has had the prompt
        wanted_scores = (options.num_prompt_logprobs, options.num_logprobs if echo else None)
        num_prompt_logprobs = max((count for count in wanted_scores if count is not None), default=None)
        model = options.model if options.model and options.model in self._adapters else self._served_names[0]

        if num_prompt_logprobs is not None:
            _check_repeated_logprobs((options.num_choices - 1) * sum(map(len, prompts)) * (1 + num_prompt_logprobs))

        requests: list[Request] = []
        for prompt, max_tokens in zip(prompts, all_max_tokens, strict=True):
            check_token_ids("prompt", prompt, self._vocab_size)
            request = Request(
                prompt=tuple(prompt),
                max_tokens=max_tokens,
                output=tuple(options.resume_token_ids),
                cache_salt=options.cache_salt,
                score_prompt=num_prompt_logprobs is not None,
                num_prompt_logprobs=num_prompt_logprobs or 0,
                priority=options.priority,
                forks=options.num_choices > 1,
                adapter=self._adapters.get(model),
            )
            for _ in range(options.num_choices):
                seed = choice_seed(sampling.seed, len(requests))
                requests.append(replace(request, sampling=replace(sampling, seed=seed)))
                if options.beam_search is None:  # the prompt's other choices repeat the first one's scores
                    request = replace(request, score_prompt=False, num_prompt_logprobs=0)

        return Generation(
            model=model,
            requests=requests,
            num_choices=options.num_choices,
            beam_search=options.beam_search,
            echo=echo,
            prompt_texts=prompt_texts,
            score_only=options.max_tokens == 0,
            num_prompt_logprobs=options.num_prompt_logprobs,
            stop=[text for text in options.stop if text],
            include_stop_text=options.include_stop_text,
            hidden_ids=self._hidden_ids(calls, opening) if options.skip_special_tokens else frozenset(),
            thinking=opening.thinking,
            reasoning_format=opening.reasoning_format,
            answer_start=opening.answer_start,
            calls=calls,
        )

    def _tokenize(self, prompt: Prompt, options: GenerationOptions, max_model_len: int) -> Sequence[int]:
        if not isinstance(prompt, str):
            return prompt
        limit = _token_limit(options, max_model_len)
        return self._prompt_builder.from_text(prompt, limit, add_special_tokens=options.add_special_tokens is not False)

    def _allowed_calls(self, conversation: Conversation) -> AllowedCalls | None:
        choice = conversation.tool_choice
        known_names = {tool.name for tool in conversation.tools}
        given_names = choice.allowed_names if choice.name is None else [choice.name]
        names = known_names if given_names is None else set(given_names)
        if not names <= known_names or (choice.required and not names):
            raise RequestError("`tool_choice` asks for a tool that is not in `tools`")
        if not names:
            return None
        tools = [tool for tool in conversation.tools if tool.name in names]
        tool_format = self._prompt_builder.tool_format
        return AllowedCalls(tool_format, tools, choice.required, choice.parallel, others_shown=names != known_names)

    def _hidden_ids(self, calls: AllowedCalls | None, opening: Opening) -> frozenset[int]:
        """Special tokens leave no text, except for the tags that a parser has to see."""
        parsed_tags: list[str] = []
        if calls is not None:
            parsed_tags += TOOL_TAGS
        if opening.thinking is not Thinking.OVER:
            parsed_tags += opening.reasoning_format.tags
        return self.vocabulary.special_ids - {self.vocabulary.added_ids.get(tag) for tag in parsed_tags}

    def _check_limits(self, options: GenerationOptions, num_prompts: int) -> None:
        limits = self.limits
        if len(options.stop) > limits.stop_strings:
            raise RequestError(
                f"`stop` has {len(options.stop)} strings, over the limit of {limits.stop_strings} (limits.stop_strings)"
            )
        if any(len(text) > limits.stop_string_length for text in options.stop):
            raise RequestError(
                f"`stop` has a string of more than {limits.stop_string_length} characters (limits.stop_string_length)"
            )
        num_choices = num_prompts * options.num_choices
        if num_choices > limits.n:
            raise RequestError(f"prompts times `n` is {num_choices}, over the limit of {limits.n} (limits.n)")
        if options.resume_token_ids and num_choices > 1:
            raise RequestError("`resume_token_ids` needs one prompt and an `n` of 1")
        if options.resume_token_ids and options.num_prompt_logprobs is not None:
            raise RequestError("`resume_token_ids` cannot go with `prompt_logprobs`")


def _check_repeated_logprobs(count: int) -> None:
    if count > MAX_REPEATED_LOGPROBS:
        raise RequestError(
            f"the choices would repeat {count} logprobs of their prompts, over the limit of {MAX_REPEATED_LOGPROBS}: "
            "lower `n`, or score the prompt in a request of its own"
        )


def _token_limit(options: GenerationOptions, max_model_len: int) -> int:
    """The length at which tokenizing may give up."""
    return max_model_len if options.truncation is None else _NO_LIMIT


def _truncate(prompt: Sequence[int], options: GenerationOptions, max_model_len: int) -> Sequence[int]:
    truncation = options.truncation
    if truncation is None:
        return prompt
    num_tokens = truncation.num_tokens or max(1, max_model_len - (options.max_tokens or 1))
    return prompt[:num_tokens] if truncation.keeps_start else prompt[-num_tokens:]


def _max_tokens(options: GenerationOptions, num_prompt_tokens: int, max_model_len: int) -> int:
    if not num_prompt_tokens:
        raise RequestError("the prompt is empty")
    room = max_model_len - num_prompt_tokens
    max_tokens = room if options.max_tokens is None else options.max_tokens
    max_tokens = max(1, max_tokens)  # scoring a prompt runs one token, which is dropped
    if max_tokens > room:
        only_answer_is_too_long = room > 0 and max_tokens >= max_model_len  # so no shorter prompt would help
        raise (RequestError if only_answer_is_too_long else ContextLengthError)(
            f"this model's maximum context length is {max_model_len} tokens, but the prompt has {num_prompt_tokens} "
            f"and the answer needs room for {max_tokens}: shorten the prompt or lower `max_tokens`"
        )
    if options.min_tokens > max_tokens:
        prompt_is_to_blame = options.max_tokens is None and options.min_tokens < max_model_len
        raise (ContextLengthError if prompt_is_to_blame else RequestError)(
            f"`min_tokens` is {options.min_tokens}, but the answer has room for only {max_tokens}"
        )
    if len(options.resume_token_ids) >= max_tokens:
        raise RequestError(f"`resume_token_ids` leaves none of the answer's {max_tokens} tokens to generate")
    return max_tokens


def choice_seed(seed: int, index: int) -> int:
    """Later choices' seeds are hashed, so that the second choice under one seed is not the first under the next."""
    if index == 0:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed} {index}".encode()).digest()[:8])
