"""Fixed text in an llguidance grammar, whose strings never match added tokens: those are given by id."""

import json
import re
from collections.abc import Mapping

from llguidance import regex_to_lark

from .reasoning import CHANNELS, THINK_TAGS
from .tool_formats import CALL_ID_TAG, TOOL_TAGS

ANY_TEXT = "(?s:.*)"

_TAG = re.compile(f"({'|'.join(map(re.escape, (*TOOL_TAGS, *THINK_TAGS, *CHANNELS.tags)))})")
_CALL_ID = "/[a-zA-Z0-9]{9}/"


def literal(text: str, added_ids: Mapping[str, int]) -> str:
    """A call's id follows its tag."""
    terms = []
    for part in _TAG.split(text):
        if part in added_ids:
            terms.append(f"<[{added_ids[part]}]>")
        elif part:
            terms.append(json.dumps(part))
        if part == CALL_ID_TAG:
            terms.append(_CALL_ID)
    return " ".join(terms)


def is_plain(text: str, added_ids: Mapping[str, int]) -> bool:
    """Whether `text` has no added token in it.

    Free text runs on into plain text that follows it, as llguidance's lexer takes the longest match. So the two have to
    be one terminal, whereas an added token may be in none.
    """
    return not any(part in added_ids for part in _TAG.split(text))


def without(text: str) -> str:
    """A term to intersect with, which rules out whatever has `text` in it."""
    return f"~/{ANY_TEXT}{regex_to_lark(re.escape(text), '')}{ANY_TEXT}/"
