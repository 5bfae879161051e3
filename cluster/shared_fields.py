"""Sends a request's large fields over a connection once, however many choices or job items have them.

A field is known by its object's identity, so nothing large is hashed or compared. The receiver gives every request the
same object too, and can pass it on in the same way. Both ends forget by one rule and in one order, so neither has to
tell the other. Each connection needs a new pair.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sized
from itertools import count
from typing import Any

from msgspec.structs import replace

from ..engine.request import Request

_PROMPT = "prompt"
_ITEM_BYTES = {"grammar": 1, "logit_bias": 120, "allowed_ids": 40, "bad_words": 120, _PROMPT: 40}  # in memory, roughly
_MIN_BYTES = 1024
_KEPT_BYTES = 32 << 20


class _Kept:
    """Values by number. The least recently used go first."""

    def __init__(self) -> None:
        self.values: OrderedDict[int, tuple[Any, int]] = OrderedDict()  # each with its bytes
        self._num_bytes = 0

    def use(self, number: int, name: str, value: Any) -> Any:
        """Returns the value with that number, which is `value` if the number is new."""
        if number not in self.values:
            self.values[number] = (value, _bytes_of(name, value))
            self._num_bytes += _bytes_of(name, value)
        self.values.move_to_end(number)
        return self.values[number][0]

    def trim(self) -> list[Any]:
        """Returns the values that went. The last request's always stay."""
        gone = []
        while self._num_bytes > _KEPT_BYTES and len(self.values) > len(_ITEM_BYTES):
            _, (value, num_bytes) = self.values.popitem(last=False)
            self._num_bytes -= num_bytes
            gone.append(value)
        return gone


class FieldSender:
    def __init__(self) -> None:
        self._kept = _Kept()  # which also keeps any other object from getting one of their identities
        self._numbers: dict[int, int] = {}  # by identity
        self._new_numbers = count()

    def pack(self, request: Request) -> Request:
        """Every result must be sent, in this order."""
        numbers = {}
        left_out: dict[str, Any] = {}
        for name, value in _large_fields(request):
            if id(value) in self._numbers:
                left_out[name] = value[:0]
            else:
                self._numbers[id(value)] = next(self._new_numbers)
            numbers[name] = self._numbers[id(value)]
            self._kept.use(numbers[name], name, value)
        if not numbers:
            return request
        for value in self._kept.trim():
            del self._numbers[id(value)]
        return _with_fields(request, left_out, numbers)


class FieldReceiver:
    def __init__(self) -> None:
        self._kept = _Kept()

    def unpack(self, request: Request) -> Request:
        if request.shared_fields is None:
            return request
        numbers = request.shared_fields.items()
        values = {name: self._kept.use(number, name, _field(request, name)) for name, number in numbers}
        self._kept.trim()
        return _with_fields(request, values, numbers=None)


def _large_fields(request: Request) -> Iterator[tuple[str, Any]]:
    for name in _ITEM_BYTES:
        value = _field(request, name)
        if value and _bytes_of(name, value) >= _MIN_BYTES and (name != _PROMPT or request.forks):
            yield name, value


def _field(request: Request, name: str) -> Any:
    return request.prompt if name == _PROMPT else getattr(request.sampling, name)


def _bytes_of(name: str, value: Sized) -> int:
    return len(value) * _ITEM_BYTES[name]


def _with_fields(request: Request, values: dict[str, Any], numbers: dict[str, int] | None) -> Request:
    prompt = values.pop(_PROMPT, request.prompt)
    return replace(request, prompt=prompt, sampling=replace(request.sampling, **values), shared_fields=numbers)
