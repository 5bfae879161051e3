"""OpenAI's `/v1/responses`: the next turn after a list of items, which may go on from a stored response."""

from functools import partial

from ...engine.errors import RequestError
from ...text.conversation import Conversation, Tool, ToolChoice, thinking_switch
from ..json_body import Json, parse_object
from ..preprocessor import Preprocessor
from .dialect import Dialect, Parsed
from .openai_json import v1_error_json
from .responses_body import AllowedTools, NamedFunction, ResponsesBody
from .responses_items import Item, ItemReference, MessageItem, turns_of
from .responses_json import ResponsesRenderer
from .responses_store import StoreReader, history_of
from .turn_body import validate_turn_body


def responses_dialect(stored: StoreReader | None) -> Dialect:
    """With no store, nothing is kept and nothing can be referred to."""
    return Dialect("/v1/responses", "responses", ResponsesBody, partial(_parse, stored), v1_error_json)


def _parse(stored: StoreReader | None, raw: bytes, preprocessor: Preprocessor, max_model_len: int) -> Parsed:
    max_depth = preprocessor.limits.json_depth
    fields = parse_object(raw, max_depth)
    _add_item_types(fields)
    body = validate_turn_body(fields, ResponsesBody, preprocessor)
    items = _earlier_items(body, stored) + _input_items(body, stored)
    if not items:
        raise RequestError("`input` is missing or empty")

    stop = [body.stop] if isinstance(body.stop, str) else body.stop
    options = body.options(body.max_output_tokens, stop, body.text.json_schema)
    generation = preprocessor.from_conversation(_conversation(body, items, max_depth), options, max_model_len)

    renderer = ResponsesRenderer(body, generation.model, preprocessor)
    if stored is None or not body.store:
        return Parsed(generation, renderer)
    history = history_of(items)
    return Parsed(generation, renderer, keep=lambda: stored.store.put(renderer.finished, history))


def _add_item_types(fields: Json) -> None:
    """A message and a reference may leave out their `type`, which msgspec needs in order to tell items apart."""
    if not isinstance(fields.get("input"), list):
        return
    for item in fields["input"]:
        if isinstance(item, dict) and item.get("type") is None:
            item["type"] = "item_reference" if item.keys() - {"type"} == {"id"} else "message"


def _earlier_items(body: ResponsesBody, stored: StoreReader | None) -> list[Item]:
    if not body.previous_response_id:
        return []
    return _required(stored, "previous_response_id").conversation(body.previous_response_id)


def _input_items(body: ResponsesBody, stored: StoreReader | None) -> list[Item]:
    if isinstance(body.input, str):
        return [MessageItem("user", body.input)]
    referred_ids = [item.id for item in body.input if isinstance(item, ItemReference)]
    if len(set(referred_ids)) < len(referred_ids):  # or a small body could stand for any amount of text
        raise RequestError("`input` has two of the same `item_reference`")
    return [
        _required(stored, "item_reference").item(item.id) if isinstance(item, ItemReference) else item
        for item in body.input
    ]


def _required(stored: StoreReader | None, field: str) -> StoreReader:
    if stored is None:
        raise RequestError(f"a job outlives stored responses, so it cannot use `{field}`: send the whole `input`")
    return stored


def _conversation(body: ResponsesBody, items: list[Item], max_depth: int) -> Conversation:
    tools = [] if body.tool_choice == "none" else body.tools
    effort = body.reasoning.effort
    variables = body.template_variables(reasoning_effort=effort, verbosity=body.text.verbosity)
    return Conversation(
        turns=turns_of(body.instructions, items, max_depth),
        tools=[Tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in tools],
        tool_choice=_tool_choice(body),
        template_variables=thinking_switch(effort) | variables,
    )


def _tool_choice(body: ResponsesBody) -> ToolChoice:
    choice = body.tool_choice
    if isinstance(choice, NamedFunction):
        return ToolChoice(required=True, name=choice.name, parallel=False)
    if isinstance(choice, AllowedTools):
        names = [tool.name for tool in choice.tools]
        return ToolChoice(required=choice.mode == "required", parallel=body.parallel_tool_calls, allowed_names=names)
    return ToolChoice(required=choice == "required", parallel=body.parallel_tool_calls)


RESPONSES = responses_dialect(stored=None)
