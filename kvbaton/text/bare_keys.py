"""Reading Gemma 4's arguments as they arrive, and passing them on as JSON.

    {city:<|"|>Oslo<|"|>,days:[1,2]}  ->  {"city": "Oslo", "days": [1, 2]}

Nothing is repaired and nothing is dropped: arguments that are cut off or unbalanced come out as JSON that is so too.
"""

from .arguments import Read, as_json, escaped, quoted
from .scanner import Scanner
from .tool_formats import BareKeys

_CLOSER_OF = {"{": "}", "[": "]"}


class BareKeysReader:
    """Strings stream. A key, a number or any other bare word is held to its end."""

    def __init__(self, notation: BareKeys) -> None:
        self._notation = notation
        self._tags = Scanner([notation.quote, notation.end])
        self._closers: list[str] = []  # of the brackets that are open, the innermost last
        self._at_key = False
        self._word = ""
        self._in_string = False
        self._in_json_string = False  # the model lapses into these
        self._after_backslash = False

    def read(self, text: str) -> Read:
        arguments = ""
        while True:
            plain, from_tag = self._tags.feed(text, last=False)
            read = self._read_plain(plain)
            arguments += read.arguments
            if read.rest is not None:
                held_back, _ = self._tags.feed("", last=True)
                return Read(arguments, read.rest + (from_tag or held_back))
            if from_tag is None:
                return Read(arguments, None)

            if from_tag.startswith(self._notation.quote):
                arguments += self._take_quote()
                text = from_tag.removeprefix(self._notation.quote)
            elif self._in_string:
                arguments += escaped(self._notation.end)
                text = from_tag.removeprefix(self._notation.end)
            else:
                return Read(arguments + self._end_word(), from_tag)

    def flush(self) -> Read:
        held_back, _ = self._tags.feed("", last=True)
        return Read(self._read_plain(held_back).arguments + self._end_word(), None)

    def _read_plain(self, text: str) -> Read:
        """`text` has no tag in it."""
        if self._in_string:
            return Read(escaped(text), None)
        arguments = ""
        for num_chars, char in enumerate(text, start=1):
            arguments += self._take_in_json_string(char) if self._in_json_string else self._take(char)
            if not self._closers:
                return Read(arguments, text[num_chars:])
        return Read(arguments, None)

    def _take_quote(self) -> str:
        self._in_string = not self._in_string and not self._in_json_string
        self._in_json_string = False
        self._after_backslash = False
        return self._end_word() + '"'

    def _take_in_json_string(self, char: str) -> str:
        self._in_json_string = self._after_backslash or char != '"'
        self._after_backslash = char == "\\" and not self._after_backslash
        return char

    def _take(self, char: str) -> str:
        if not self._word and char == '"':
            self._in_json_string = True
            return char
        if not self._word and not self._at_key and char in _CLOSER_OF:
            self._closers.append(_CLOSER_OF[char])
            self._at_key = char == "{"
            return char
        if char == self._closers[-1]:
            word = self._end_word()
            self._closers.pop()
            self._at_key = False
            return word + char
        if char == (":" if self._at_key else ","):
            word = self._end_word()
            self._at_key = char == "," and self._closers[-1] == "}"
            return f"{word}{char} "
        if self._word or not char.isspace():
            self._word += char
        return ""

    def _end_word(self) -> str:
        word = self._word.rstrip()
        self._word = ""
        if not word:
            return ""
        return quoted(word) if self._at_key else as_json(word)
