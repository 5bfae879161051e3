"""Reading a JSON body within the limits, and checking it against a msgspec type that also describes it to OpenAPI."""

import codecs
import functools
from collections.abc import Collection, Iterable, Iterator
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, inspect

from ..engine.errors import RequestError

Json = dict[str, Any]
Natural = Annotated[int, Meta(ge=0, le=2**31)]
Positive = Annotated[int, Meta(ge=1, le=2**31)]
T = TypeVar("T", bound=Struct)

# Parsing holds the interpreter's lock, and 16 MB of empty arrays would stop every stream for seconds.
MAX_CONTAINERS = 100_000
MAX_KEYS = 300_000  # more than any vocabulary, for `logit_bias`
MAX_COMMAS = 2_000_000  # as many as `limits.queue_tokens` allows token ids by default
_LIMITS = {"arrays and objects": (b"[{", MAX_CONTAINERS), "keys": (b":", MAX_KEYS), "values": (b",", MAX_COMMAS)}
_SLICE_BYTES = 64 << 10


class Closed(Struct, forbid_unknown_fields=True):
    """An object that refuses an unknown field by name, so that nothing that might change the output is ignored."""


def parse_object(raw: bytes, max_depth: int) -> Json:
    """Read a JSON object. The result holds no NaN, no infinity and no half of a surrogate pair."""
    if len(raw) > MAX_CONTAINERS:
        _check_counts(raw)
    too_deep = f"the body is nested more than {max_depth} deep (limits.json_depth)"
    try:
        value = msgspec.json.decode(raw.removeprefix(codecs.BOM_UTF8))
    except RecursionError:
        raise RequestError(too_deep) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(value, dict):
        raise RequestError("the body should be a JSON object")
    could_be_too_deep = raw.count(b"[") + raw.count(b"{") > max_depth
    if could_be_too_deep and _is_deeper_than(value, max_depth):
        raise RequestError(too_deep)
    return value


def parse_arguments(text: str, max_depth: int) -> Json:
    """The arguments of an earlier tool call, which OpenAI's APIs carry as JSON in a string.

    A model's arguments may be cut off or malformed, and templates need an object. So any other text is put into one.
    """
    if not text.strip():
        return {}
    try:
        return parse_object(text.encode(), max_depth)
    except RequestError:
        return {"arguments": text}


def validate(fields: Json, body_type: type[T], nullable: Collection[str] = ()) -> T:
    """Convert the fields to `body_type`. At any depth a null is the same as leaving a field out, unless `nullable`."""
    given = {name: value for name, value in fields.items() if value is not None or name in nullable}
    given = _without_nulls(given, _type_info(body_type)) | {name: given[name] for name in nullable if name in given}
    try:
        return msgspec.convert(given, body_type, str_keys=True)
    except msgspec.ValidationError as error:
        reason = str(error).replace("Object contains unknown field", "kvbaton does not support the field")
        raise RequestError(reason.replace("`$.", "`")) from None


def describe_body(body_type: Any) -> Json:
    """OpenAPI's description of a body that a route reads for itself, with the nested types written in place."""
    [root], definitions = msgspec.json.schema_components([body_type], ref_template="{name}")

    def inline(node: Any) -> Any:
        match node:
            case {"$ref": name}:
                return inline(definitions[name])
            case dict():
                return {key: inline(value) for key, value in node.items()}
            case list():
                return [inline(item) for item in node]
        return node

    return {"requestBody": {"required": True, "content": {"application/json": {"schema": inline(root)}}}}


_type_info = functools.cache(inspect.type_info)


def _without_nulls(value: Any, value_type: inspect.Type) -> Any:
    """`value` without the nulls in its structs' optional and unknown fields. Those in free-form JSON are data."""
    if not isinstance(value, (dict, list)):
        return value
    match value_type:
        case inspect.Metadata(type=inner):
            return _without_nulls(value, inner)
        case inspect.UnionType(types=members):  # of which at most one fits
            return functools.reduce(_without_nulls, members, value)
        case inspect.ListType(item_type=item_type) if isinstance(value, list):
            return [_without_nulls(item, item_type) for item in value]
        case inspect.StructType(tag_field=tag_field, tag=tag) if isinstance(value, dict):
            if tag_field is None or value.get(tag_field) == tag:
                return _struct_without_nulls(value, value_type)
    return value


def _struct_without_nulls(value: Json, struct_type: inspect.StructType) -> Json:
    known = {field.encode_name: field for field in struct_type.fields}
    kept = {}
    for name, child in value.items():
        field = known.get(name)
        if child is not None or (field is not None and field.required):
            kept[name] = child if field is None else _without_nulls(child, field.type)
    return kept


def _check_counts(raw: bytes) -> None:
    counts = dict.fromkeys(_LIMITS, 0)
    for text in _outside_strings(raw):
        for name, (marks, limit) in _LIMITS.items():
            counts[name] += sum(map(text.count, marks))
            if counts[name] > limit:
                raise RequestError(f"the body has more than {limit} {name}")


def _outside_strings(raw: bytes) -> Iterator[bytes]:
    """A slice at a time, so that other threads get their turns."""
    is_in_string = False
    unfinished_escape = b""
    for start in range(0, len(raw), _SLICE_BYTES):
        # Once the escapes are gone, every quote begins or ends a string.
        text = (unfinished_escape + raw[start : start + _SLICE_BYTES]).replace(b"\\\\", b"")
        unfinished_escape = b"\\" if text.endswith(b"\\") else b""
        parts = text.replace(b'\\"', b"").split(b'"')
        yield b"".join(parts[is_in_string::2])
        is_in_string ^= len(parts) % 2 == 0


def _is_deeper_than(value: Json, max_depth: int) -> bool:
    level: list[Any] = [value]
    for _ in range(max_depth):
        level = [child for node in level for child in _children(node) if isinstance(child, (dict, list))]
        if not level:
            return False
    return True


def _children(node: Json | list[Any]) -> Iterable[Any]:
    return node.values() if isinstance(node, dict) else node
