"""Fixed text in an llguidance grammar, whose strings never match added tokens: those are given by id."""

import json
import re
from collections.abc import Mapping

from .reasoning import CHANNELS, MISTRAL_THINK, THINK
from .tool_formats import CALL_ID_TAG, TOOL_TAGS

ANY_TEXT = "(?s:.*)"

_TAG = re.compile(f"({'|'.join(map(re.escape, (*TOOL_TAGS, *THINK.tags, *MISTRAL_THINK.tags, *CHANNELS.tags)))})")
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
