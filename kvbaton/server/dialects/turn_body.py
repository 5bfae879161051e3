"""The request fields that OpenAI's responses and Anthropic's messages share. Each asks for one turn."""

# ruff: noqa: RUF012 (msgspec copies an empty default for each instance)

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, TypeVar

from msgspec import Meta

from ...engine.errors import RequestError
from ..generation import GenerationOptions
from ..json_body import Closed, Json, validate
from ..preprocessor import Preprocessor
from .openai_body import Share

B = TypeVar("B", bound="TurnBody")


class TurnBody(Closed, kw_only=True):
    """A sampling field that is left out takes the model's own default."""

    own_tool_type: ClassVar[str]  # the `type` of a tool that the application runs

    model: str | None = None
    stream: bool = False
    seed: int | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0
    chat_template_kwargs: dict[str, Any] = {}

    def options(self, max_tokens: int | None, stop: Sequence[str], json_schema: Json | None) -> GenerationOptions:
        """The arguments are the options that the two dialects spell differently."""
        return GenerationOptions(
            model=self.model,
            max_tokens=max_tokens,
            stop=stop,
            json_schema=json_schema,
            seed=self.seed,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            cache_salt=self.cache_salt,
            priority=self.priority,
        )

    def template_variables(self, **from_fields: str | int | None) -> Json:
        """`chat_template_kwargs`, and the variables that the dialect's own fields have set."""
        return self.chat_template_kwargs | {name: value for name, value in from_fields.items() if value is not None}


def validate_turn_body(fields: Json, body_type: type[B], preprocessor: Preprocessor) -> B:
    _refuse_hosted_tools(fields.get("tools"), body_type.own_tool_type)
    try:
        body = validate(fields, body_type)
    except RequestError as error:  # an image is valid in its API, so msgspec's word would mislead
        raise RequestError(str(error).replace("Invalid value", "kvbaton does not support the value")) from None
    preprocessor.check_model(body.model)
    return body


def _refuse_hosted_tools(tools: Any, own_type: str) -> None:
    """This comes first, or the error might name one of the tool's fields and not the tool."""
    for tool in tools if isinstance(tools, list) else ():
        match tool:
            case {"type": str(tool_type)} if tool_type != own_type:
                raise RequestError(
                    f"kvbaton does not support the tool type {tool_type!r}: it hosts no tools, and takes only the "
                    f"type {own_type!r}"
                )
