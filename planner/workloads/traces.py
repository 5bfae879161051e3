"""Reads Mooncake's JSONL and Azure's CSV. A line that cannot be read is an error that names it: none is dropped."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Annotated, NamedTuple

import msgspec

from ...engine.errors import RequestError
from .numbers import COMMA, POINT, Cell, only_reading, read_numbers
from .timestamps import read_times
from .workload import Arrival, Workload

_MOONCAKE_SEGMENT_TOKENS = 512
_AZURE_COLUMNS = ("timestamp", "contexttokens", "generatedtokens")
_DELIMITERS = ",;\t|"
_MAX_TOKENS = 10**9
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _MooncakeLine(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]  # in milliseconds
    input_length: _Count
    output_length: _Count
    hash_ids: tuple[_Count, ...] | None = None


@dataclass(frozen=True)
class _AzureHeader:
    delimiter: str
    indices: list[int]  # where in a row each of `_AZURE_COLUMNS` is


class _AzureRow(NamedTuple):
    time: Cell
    prompt_tokens: Cell
    output_tokens: Cell


def is_trace(text: str) -> bool:
    """Whether it is meant as one, be it readable or not."""
    return bool(re.search(r'(?i)[{,]\s*"input_length"\s*:', text)) or any(map(_read_header, text.splitlines()))


def read_trace(text: str) -> Workload:
    """A trace in either format, told apart by content, with its requests in order of time."""
    text = text.replace("\ufeff", "")  # files that were joined have a byte order mark each
    lines = re.split(r"\r\n|\r|\n", text)
    is_json = any(line.lstrip().startswith("{") for line in lines)
    workload = _read_mooncake(lines) if is_json else _read_azure(lines)
    if not workload.arrivals:
        raise RequestError("the trace has no requests")
    ordered = sorted(workload.arrivals, key=lambda arrival: arrival.at_s)
    start_s = ordered[0].at_s
    return replace(workload, arrivals=tuple(replace(arrival, at_s=arrival.at_s - start_s) for arrival in ordered))


def _read_mooncake(lines: list[str]) -> Workload:
    decoder = msgspec.json.Decoder(_MooncakeLine, strict=False)
    arrivals = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            row = decoder.decode(line.encode(errors="replace"))  # a bad byte does no harm in a field that is not read
        except msgspec.DecodeError as error:
            raise RequestError(f"line {number} is not one request of a Mooncake trace: {error}") from None
        arrivals.append(Arrival(row.timestamp / 1000, row.input_length, row.output_length, row.hash_ids or ()))
    return Workload(tuple(arrivals), _MOONCAKE_SEGMENT_TOKENS)


def _read_azure(lines: list[str]) -> Workload:
    """The header may be anywhere and may repeat. What is above the first one is a title."""
    header = None
    rows = []
    for number, line in enumerate(lines, start=1):
        new_header = _read_header(line)
        if new_header:
            header = new_header
        elif header and not _is_comment(line, header.delimiter):
            row = _read_row(number, line, header)
            if any(cell.text for cell in row):
                rows.append(row)
    if header is None:
        raise RequestError("a trace is Mooncake's JSONL, or CSV with columns TIMESTAMP, ContextTokens, GeneratedTokens")
    if not rows:
        return Workload(())

    times = read_times([row.time for row in rows], header.delimiter)
    counts = _read_counts(rows, header.delimiter)
    arrivals = map(Arrival, times.seconds, counts[0::2], counts[1::2])
    return Workload(tuple(arrivals), notes=times.notes)


def _read_header(line: str) -> _AzureHeader | None:
    if "tokens" not in line.lower():  # this spares most lines four parses
        return None
    for delimiter in _DELIMITERS:
        names = [re.sub(r"[\W_]", "", text.lower()) for text in _split(line, delimiter)]
        if set(names).issuperset(_AZURE_COLUMNS):
            return _AzureHeader(delimiter, [names.index(column) for column in _AZURE_COLUMNS])
    return None


def _is_comment(line: str, delimiter: str) -> bool:
    """A row whose first cell is a spreadsheet's error, such as #DIV/0! or ####, is a bad row and not a comment."""
    starts_with_error = re.match(rf"#[A-Z#][A-Z#/0!?]*[{delimiter}]", line)
    return line.startswith("#") and not starts_with_error


def _read_row(number: int, line: str, header: _AzureHeader) -> _AzureRow:
    """A cell that the line is too short to have is empty."""
    texts = dict(enumerate(_split(line, header.delimiter)))
    return _AzureRow(*(Cell(number, texts.get(index, "")) for index in header.indices))


def _split(line: str, delimiter: str) -> list[str]:
    row = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])
    return [text.strip() for text in row]


def _read_counts(rows: Sequence[_AzureRow], delimiter: str) -> list[int]:
    """Each row's prompt tokens and then its output tokens.

    A count is whole, so the only doubt is over a cell such as 128.000, which is 128 or 128,000.
    """
    cells = [cell for row in rows for cell in (row.prompt_tokens, row.output_tokens)]
    readings = read_numbers(cells, _is_count, expected="a number of tokens")
    has_three_decimals = [cell.text.endswith(".000") for cell in cells]
    columns = (cells[0::2], cells[1::2])
    if not any(_all_end_in_three_zeros(column) for column in columns):
        # Decimals would be on a whole column, so these are thousands, which is the larger reading.
        counts = max(readings.values())
    elif delimiter == COMMA and POINT in readings and (all(has_three_decimals) or not any(has_three_decimals)):
        counts = readings[POINT]
    else:
        counts = only_reading(cells, readings)
    return [int(count) for count in counts]


def _is_count(number: Decimal) -> bool:
    return number < _MAX_TOKENS and number == int(number)


def _all_end_in_three_zeros(column: Sequence[Cell]) -> bool:
    return all(cell.text.endswith((".000", ",000")) for cell in column)
