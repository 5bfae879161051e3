"""How each family writes tool calls, and which way a chat template teaches."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

CALL_ID_TAG = "[CALL_ID]"  # the model follows it with an id of its own choosing
# DeepSeek's tags have full-width bars.
_CALLS_BEGIN = "<\uff5ctool▁calls▁begin\uff5c>"
_CALLS_END = "<\uff5ctool▁calls▁end\uff5c>"
_CALL_BEGIN = "<\uff5ctool▁call▁begin\uff5c>"
_CALL_END = "<\uff5ctool▁call▁end\uff5c>"
_SEPARATOR = "<\uff5ctool▁sep\uff5c>"
TOOL_TAGS = (
    *("<tool_call>", "</tool_call>", "<|python_tag|>", "<|tool_call|>"),
    *("[TOOL_CALLS]", CALL_ID_TAG, "[ARGS]"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
    *(_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR),
)
# A pattern for what frames a call in any format, brackets and commas aside.
FRAME = "|".join([*map(re.escape, TOOL_TAGS), r"functools(?=\[)", rf"```(?=\s*{_CALL_END})"])

# The head of a call whose arguments are JSON, up to their brace. Models mix these up, so each may write any.
_JSON_HEAD = re.compile(
    r'(?:\{\s*(?:"type":\s*"function",\s*)?"name":\s*"([^"]+)",\s*"(?:arguments|parameters)":'
    r"|\[TOOL_CALLS\]([^\[]+)(?:\[CALL_ID\][^\[]*)?\[ARGS\])\s*(?=\{)"
)
_DEEPSEEK_HEAD = re.compile(
    rf"{_CALL_BEGIN}(?:function{_SEPARATOR}([^\s<`{{]+)\s*(?:```(?:json)?)?|([^\s<]+){_SEPARATOR})\s*(?=\{{)"
)


@dataclass(frozen=True)
class Pairs:
    """Arguments that read `(key VALUE value_end)* end`. A string is written bare, and any other value as JSON."""

    key: str  # KEY in it is the argument's name
    key_pattern: re.Pattern[str]  # finds that, however it is spaced
    value_end: str
    end: str
    python_constants: bool = False  # the template shows the model `True` for `true`, and so on


@dataclass(frozen=True)
class BareKeys:
    """Arguments that nest as JSON does, but whose keys have no quotes and whose strings have no escapes."""

    quote: str  # at both ends of a string
    end: str  # follows the arguments, so it ends them even if a bracket was left open


@dataclass(frozen=True)
class ToolFormat:
    """Calls read `begin head ARGUMENTS tail (between head ARGUMENTS tail)* end`. NAME in `head` is the tool's."""

    openers: tuple[str, ...]  # what shows that calls have begun
    begin: str = ""
    head: str = '{"name": "NAME", "arguments": '
    tail: str = "}"
    between: str = ""
    end: str = ""
    bare: bool = False  # a call has no tag, so it is one only at the very start of the answer
    head_pattern: re.Pattern[str] = _JSON_HEAD  # finds a head. The one group that matches is the name
    notation: Pairs | BareKeys | None = None  # in place of a JSON object
    single: bool = False  # a call ends the answer
    stop: str | None = None  # follows the last call, and ends the answer even if it is no EOS token


QWEN = ToolFormat(("<tool_call>",), "<tool_call>\n", between="\n</tool_call>\n<tool_call>\n", end="\n</tool_call>")
QWEN_XML = replace(
    QWEN,
    head="<function=NAME>",
    tail="",
    head_pattern=re.compile(r"<function=([^<>]+)>"),
    notation=Pairs(
        key="\n<parameter=KEY>\n",
        key_pattern=re.compile(r"<parameter=([^<>]*)>(?:\n|(?=[^\n]))"),
        value_end="\n</parameter>",
        end="\n</function>",
        python_constants=True,
    ),
)
LLAMA = ToolFormat(("<|python_tag|>", "{"), head='{"name": "NAME", "parameters": ', between="; ", bare=True)
MISTRAL = ToolFormat(("[TOOL_CALLS]",), "[TOOL_CALLS][", between=", ", end="]")
MISTRAL_ARGS = ToolFormat(("[TOOL_CALLS]",), head="[TOOL_CALLS]NAME[ARGS]", tail="")
MISTRAL_CALL_ID = ToolFormat(("[TOOL_CALLS]",), head=f"[TOOL_CALLS]NAME{CALL_ID_TAG}[ARGS]", tail="")
GRANITE = ToolFormat(("<|tool_call|>", "<tool_call>"), "<|tool_call|>[", between=", ", end="]")
HARMONY = ToolFormat(
    ("<|channel|>",),
    head="<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
    tail="",
    head_pattern=re.compile(r"<\|channel\|>commentary to=functions\.(\S+) <\|constrain\|>json<\|message\|>\s*(?=\{)"),
    single=True,
)
FUNCTOOLS = ToolFormat(("functools[",), "functools[", between=", ", end="]")
GEMMA = ToolFormat(
    ("<|tool_call>",),
    head="<|tool_call>call:NAME",
    tail="<tool_call|>",
    head_pattern=re.compile(r"<\|tool_call>\s*call:([^\s<{]+)\s*(?=\{)"),
    notation=BareKeys(quote='<|"|>', end="<tool_call|>"),
    stop="<|tool_response>",
)
DEEPSEEK = ToolFormat(
    (_CALLS_BEGIN, _CALL_BEGIN),
    begin=_CALLS_BEGIN,
    head=f"{_CALL_BEGIN}NAME{_SEPARATOR}",
    tail=_CALL_END,
    end=_CALLS_END,
    head_pattern=_DEEPSEEK_HEAD,
)
DEEPSEEK_FENCED = replace(
    DEEPSEEK,
    head=f"{_CALL_BEGIN}function{_SEPARATOR}NAME\n```json\n",
    tail=f"\n```{_CALL_END}",
    between="\n",
)


def _glm(line_break: str) -> ToolFormat:
    pairs = Pairs(
        key=f"{line_break}<arg_key>KEY</arg_key>{line_break}<arg_value>",
        key_pattern=re.compile(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>"),
        value_end="</arg_value>",
        end=f"{line_break}</tool_call>",
    )
    head_pattern = re.compile(r"<tool_call>\s*([^<\s]+)(?=\s*<)")
    return ToolFormat(
        ("<tool_call>",), head="<tool_call>NAME", tail="", between=line_break, head_pattern=head_pattern, notation=pairs
    )


GLM = _glm(line_break="\n")
GLM_ON_ONE_LINE = _glm(line_break="")

# The first entry whose signs a chat template has, all of them, decides its format.
_FORMAT_OF_SIGNS = {
    ("<|channel|>", "functions."): HARMONY,
    ("<|tool_call>", '<|"|>'): GEMMA,
    (_CALLS_BEGIN, "```json"): DEEPSEEK_FENCED,
    (_CALLS_BEGIN,): DEEPSEEK,
    ("functools[",): FUNCTOOLS,
    ("<tool_call>", "</arg_key><arg_value>"): GLM_ON_ONE_LINE,
    ("<tool_call>", "<arg_key>"): GLM,
    ("<tool_call>", "<function=", "<parameter="): QWEN_XML,
    ("<function=",): None,
    ("<invoke name=",): None,
    ("<tool_calls>",): None,
    (CALL_ID_TAG,): MISTRAL_CALL_ID,
    ("[ARGS]",): MISTRAL_ARGS,
    ("[TOOL_CALLS]",): MISTRAL,
    ("<tool_call>",): QWEN,
    ("<|tool_call|>", "<|start_of_role|>"): GRANITE,
    ("ipython",): LLAMA,
}


def detect_tool_format(template: str, added_tokens: Collection[str]) -> ToolFormat | None:
    """The format that a chat template teaches its model, if it is one of ours."""
    # DeepSeek's templates read no `tools`. Its distilled models have the same templates, but not the tags' tokens.
    if "tools" not in template and _CALLS_BEGIN not in added_tokens:
        return None
    for signs, tool_format in _FORMAT_OF_SIGNS.items():
        if all(sign in template for sign in signs):
            return tool_format
    return None
