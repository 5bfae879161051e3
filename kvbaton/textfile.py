"""Opens text files as people's editors and shells save them: UTF-8 or UTF-16, with or without a byte order mark."""

import io
import json
from typing import BinaryIO, TextIO, cast

UNREADABLE = "\N{REPLACEMENT CHARACTER}"


def decode(file: BinaryIO) -> TextIO:
    """Bytes that do not decode become `UNREADABLE`, so that the caller can name the line and go on."""
    reader = io.BufferedReader(cast(io.RawIOBase, file))
    return io.TextIOWrapper(reader, json.detect_encoding(reader.peek(4)[:4]), errors="replace")
