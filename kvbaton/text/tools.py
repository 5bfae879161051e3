"""Reading tool calls out of text as it arrives.

A call's arguments stream through as they are written. Text that is not a call to a known tool stays text, unless it is
the beginning of one that was cut off.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

from .arguments import ObjectReader, PairsReader, Read, Reader
from .bare_keys import BareKeysReader
from .conversation import Tool
from .scanner import Scanner
from .tool_formats import FRAME, BareKeys, Pairs, ToolFormat

_MAX_HEAD_CHARS = 512  # no head is longer, which bounds the search after each token
_LEADING_PUNCTUATION = re.compile(rf'(?:{FRAME}|"id":\s*"\w*"|[\s,;\[\]}}])*')
_FREE_PARTS = re.compile(r"\s|(?<=\[CALL_ID\])\w+")  # what may differ between two heads for one tool
_TRAILING_OPENER = re.compile(rf"(?:{FRAME})[\s\[]*$")


@dataclass(frozen=True)
class CallPiece:
    index: int  # which of the answer's calls this is a piece of
    name: str | None  # in a call's first piece only
    arguments: str


class ToolParser:
    """Splits an answer into content and calls to the given tools."""

    def __init__(
        self,
        tool_format: ToolFormat,
        tools: Iterable[Tool],
        *,
        parallel: bool,
        required: bool = False,
        start: str = "",
    ) -> None:
        """If calls are `required`, all else is their markup. `start` is what the prompt holds of the answer."""
        self.num_calls = 0
        self._format = tool_format
        self._tools = {tool.name: tool for tool in tools}
        self._parallel = parallel
        self._required = required
        self._unread_start = start
        self._num_start_chars = len(start)  # that have yet to come out as content, where they do not belong
        self._opener_scanner: Scanner | None = Scanner(tool_format.openers)  # None once the calls have begun
        self._held = ""  # the text since the opener, or since the last call's arguments
        self._arguments: Reader | None = None
        self._stopped = False

    @property
    def in_call(self) -> bool:
        return self._arguments is not None

    @property
    def done(self) -> bool:
        """Whether the model has made the only call that it may, or has said that it awaits the results."""
        return self._stopped or (not self._parallel and self.num_calls > 0 and not self.in_call)

    def feed(self, text: str, last: bool) -> tuple[str, list[CallPiece]]:
        """Return the new content and the new pieces of calls. A call that the prompt began is returned whole."""
        content, pieces = self._split(self._unread_start + text, last)
        self._unread_start = ""
        new_content = content[self._num_start_chars :]
        self._num_start_chars = 0 if self.num_calls else max(0, self._num_start_chars - len(content))
        return "" if self._required else new_content, pieces

    def _split(self, text: str, last: bool) -> tuple[str, list[CallPiece]]:
        content = ""
        if self._opener_scanner is not None:
            content, from_opener = self._opener_scanner.feed(text, last)
            if self._format.bare and content.strip():  # the answer began with prose, so all of it is prose
                held_back, _ = self._opener_scanner.feed("", last=True)
                self._opener_scanner = Scanner(())
                return content + (from_opener or "") + held_back, []
            if from_opener is None:
                return content, []
            self._opener_scanner = None
            text = from_opener

        prose, pieces = self._read_calls(text)
        content += prose
        if last or self._stopped:
            held_content, held_pieces = self._flush()
            return content + held_content, pieces + held_pieces
        return content, pieces

    def _flush(self) -> tuple[str, list[CallPiece]]:
        """Return the content and the pieces of calls that were held back for what might follow."""
        if self._arguments is not None:
            read = self._arguments.flush()
            return read.stray, self._pieces(None, read)
        pieces = self._take_unusual_calls()
        content = _prose(self._held) if self.num_calls else self._held
        if self._holds_cut_markup():
            content = ""
        self._held = ""
        return content, pieces

    def _holds_cut_markup(self) -> bool:
        """Whether the held text could have gone on to a call's arguments."""
        form = self._format
        if form.bare and not self.num_calls:  # it could as well have gone on to an answer in JSON
            return False
        lead = form.tail + form.between if self.num_calls else form.begin
        held = _FREE_PARTS.sub("", self._held)
        heads = (lead + form.head.replace("NAME", name) for name in self._tools)
        return any(_FREE_PARTS.sub("", head).startswith(held) for head in heads)

    def _read_calls(self, text: str) -> tuple[str, list[CallPiece]]:
        """Return the prose between calls, and the calls' pieces."""
        prose = ""
        pieces: list[CallPiece] = []
        while text and not self.done:
            name = None
            if self._arguments is None:
                search_from = max(0, len(self._held) - _MAX_HEAD_CHARS)
                self._held += text
                head = self._find_head(search_from)
                stop = self._find_stop(search_from, len(self._held) if head is None else head.start())
                if stop is not None:
                    self._held = self._held[:stop]
                    self._stopped = True
                    break
                if head is None:
                    break
                name = _tool_name(head)
                prose += _prose(self._held[: head.start()])
                text = self._held[head.end() :]
                self._held = ""
                self.num_calls += 1
                self._arguments = self._reader_for(self._tools[name])
            read = self._arguments.read(text)
            prose += read.stray
            pieces += self._pieces(name, read)
            if read.rest is not None:
                self._arguments = None
            text = read.rest or ""
        return prose, pieces

    def _pieces(self, name: str | None, read: Read) -> list[CallPiece]:
        return [CallPiece(self.num_calls - 1, name, read.arguments)] if name or read.arguments else []

    def _reader_for(self, tool: Tool) -> Reader:
        match self._format.notation:
            case Pairs() as pairs:
                return PairsReader(pairs, tool.parameters or {})
            case BareKeys() as bare_keys:
                return BareKeysReader(bare_keys)
            case None:
                return ObjectReader()

    def _find_stop(self, start: int, end: int) -> int | None:
        if self._format.stop is None or not self.num_calls:
            return None
        place = self._held.find(self._format.stop, start, end)
        return None if place < 0 else place

    def _find_head(self, start: int) -> re.Match[str] | None:
        for head in self._format.head_pattern.finditer(self._held, start):
            if _tool_name(head) in self._tools:
                return head
        return None

    def _take_unusual_calls(self) -> list[CallPiece]:
        """Take from the held text the calls that could not stream: with the name last, or with no arguments."""
        pieces = []
        while not self.done:
            rest = _skip_punctuation(self._held)
            try:
                call, num_chars = json.JSONDecoder().raw_decode(rest)
            except (ValueError, RecursionError):
                break
            name = call.get("name") if isinstance(call, dict) else None
            if not isinstance(name, str) or name not in self._tools:
                break
            arguments = call.get("arguments", call.get("parameters", {}))
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments)
            arguments = arguments.encode(errors="replace").decode()  # an escape may have made half a surrogate pair
            pieces.append(CallPiece(self.num_calls, name, arguments))
            self._held = rest[num_chars:]
            self.num_calls += 1
        return pieces


def _tool_name(head: re.Match[str]) -> str:
    return next(filter(None, head.groups()))


def _skip_punctuation(text: str) -> str:
    return _LEADING_PUNCTUATION.sub("", text, count=1)


def _prose(text: str) -> str:
    """What the model said between calls, without the tags and brackets that frame them."""
    return _TRAILING_OPENER.sub("", _skip_punctuation(text))
