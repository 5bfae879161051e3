"""Tool calls and reasoning read the same however the text is split, and untidy text is not lost."""

import json
import random

import pytest

from kvbaton.text.conversation import Tool
from kvbaton.text.reasoning import GEMMA_THOUGHT, THINK_AND_RESPOND, ReasoningParser, Thinking
from kvbaton.text.tool_formats import DEEPSEEK, DEEPSEEK_FENCED, FUNCTOOLS, GEMMA, GLM, QWEN_XML, detect_tool_format
from kvbaton.text.tools import ToolParser
from tests.text.stand_ins import CALL_BEGIN, CALL_END, CALLS_BEGIN, CALLS_END, SEPARATOR

TOOLS = [Tool("get"), Tool("get-all.v2"), Tool("function")]
Q = '<|"|>'
GET = "<|tool_call>call:get"
NO_ARGUMENTS = [("get", "{}")]


def splits(text):
    """The text whole, by characters, in two at every place, and at random."""
    rng = random.Random(0)
    places = range(len(text) + 1)
    some = [sorted(rng.choices(places, k=rng.randrange(2, 12))) for _ in range(20)]
    for cuts in [], places, *([place] for place in places), *some:
        yield [(text[start:end], end is None) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def read_calls(form, text):
    """The content and the calls, once every split has given the same."""
    results = set()
    for split in splits(text):
        parser = ToolParser(form, TOOLS, parallel=True)
        read = [parser.feed(*each) for each in split]
        pieces = [piece for _, new in read for piece in new]
        calls = [(p.name, "".join(q.arguments for q in pieces if q.index == p.index)) for p in pieces if p.name]
        results.add(("".join(content for content, _ in read), tuple(calls)))
    [(content, calls)] = results
    return content, list(calls)


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("{}", {}),
        ("{a:1,b:-2.5e-07,c:true,d:null,e:None}", {"a": 1, "b": -2.5e-7, "c": True, "d": None, "e": None}),
        (f"{{a:{Q}7{Q},b:{Q}{Q}}}", {"a": "7", "b": ""}),
        (f'{{a:{Q} "x",\n\\ {{b:[<| 🦙{Q}}}', {"a": ' "x",\n\\ {b:[<| 🦙'}),
        (f"{{a:{Q}<tool_call|><|tool_response>{Q}}}", {"a": "<tool_call|><|tool_response>"}),
        (f"{{a:[{{b:[1,[]],c:{{}}}},{Q}x{Q},2],d:3}}", {"a": [{"b": [1, []], "c": {}}, "x", 2], "d": 3}),
        (
            f"{{max-age:1,first name:2,page[size]:3,7:4,{Q}a:b{Q}:5}}",
            {"max-age": 1, "first name": 2, "page[size]": 3, "7": 4, "a:b": 5},
        ),
        ("{ a : [ 1 , 2 ] ,\n b : 3 }", {"a": [1, 2], "b": 3}),
        ("{a:New York,b:12:30,c:NaN,d:x[0]}", {"a": "New York", "b": "12:30", "c": "NaN", "d": "x[0]"}),
        ('{"a": "x, \\"y}\\\\", b: ["z"]}', {"a": 'x, "y}\\', "b": ["z"]}),
        (f'{{a:"x{Q},b:1}}', {"a": "x", "b": 1}),
    ],
)
def test_gemma_s_arguments_become_json(written, value):
    content, [(name, arguments)] = read_calls(GEMMA, f"<|tool_call>call:get-all.v2{written}<tool_call|>")
    assert (content, name, json.loads(arguments)) == ("", "get-all.v2", value)


@pytest.mark.parametrize("template", ["tools ipython <tool_calls>", "tools <tool_call> <invoke name="])
def test_a_template_with_a_known_sign_among_unknown_ones_has_no_format(template):
    assert detect_tool_format(template, added_tokens=()) is None


def test_gemma_s_strings_stream():
    parser = ToolParser(GEMMA, TOOLS, parallel=True)
    pieces = [parser.feed(text, last=False)[1] for text in (f"{GET}{{a:[{Q}one", " two")]
    assert [piece.arguments for [piece] in pieces] == ['{"a": ["one', " two"]


@pytest.mark.parametrize(
    ("form", "said", "content", "calls"),
    [
        (GEMMA, f"So. {GET}{{}}<tool_call|>Done.", "So. Done.", NO_ARGUMENTS),
        (GEMMA, f"{GET}{{}}<tool_call|>Wait.<|tool_response>Made up.{GET}{{}}", "Wait.", NO_ARGUMENTS),
        (GEMMA, f"{GET}{{}}{GET}{{}}<|tool_response>", "", NO_ARGUMENTS * 2),
        (GEMMA, f"{GET}{{a:[1<tool_call|>{GET}{{}}", "", [("get", '{"a": [1'), *NO_ARGUMENTS]),
        (GEMMA, f"{GET}{{a:{Q}cut <|", "", [("get", '{"a": "cut <|')]),
        (GEMMA, f"{GET}{{a:12", "", [("get", '{"a": 12')]),
        (GEMMA, f"{GET}{{some words}}<tool_call|>", "", [("get", '{"some words"}')]),
        (GEMMA, "<|tool_call>call:other{a:1}<tool_call|>", None, []),
        (GEMMA, f"{GET}(a=1)<tool_call|>", None, []),
        (DEEPSEEK, f"So.{CALL_BEGIN}get{SEPARATOR} {{}}{CALL_END}Done.", "So.Done.", NO_ARGUMENTS),
        (DEEPSEEK, f"{CALLS_BEGIN}{CALL_BEGIN}function{SEPARATOR}{{}}{CALL_END}", "", [("function", "{}")]),
        (DEEPSEEK, f"{CALL_BEGIN}function{SEPARATOR}get\n```json\n{{}}\n```{CALL_END}", "", NO_ARGUMENTS),
        (DEEPSEEK, f'{CALLS_BEGIN}{CALL_BEGIN}get{SEPARATOR}{{"a": "cu', "", [("get", '{"a": "cu')]),
        (DEEPSEEK, f"{CALLS_BEGIN}{CALL_BEGIN}other{SEPARATOR}{{}}{CALL_END}{CALLS_END}", None, []),
        (DEEPSEEK, f"{CALLS_BEGIN}{CALL_BEGIN}get{SEPARATOR}a=1{CALL_END}{CALLS_END}", None, []),
        (DEEPSEEK_FENCED, f"{CALL_BEGIN}function{SEPARATOR}get\n{{}}{CALL_END}```py", "```py", NO_ARGUMENTS),
        (DEEPSEEK_FENCED, f"{CALL_BEGIN}function{SEPARATOR}get\n```\n{{}}\n```\n{CALL_END}", "", NO_ARGUMENTS),
        (FUNCTOOLS, 'So. functools[{"name": "get", "arguments": {"a": [1]}}]', "So. ", [("get", '{"a": [1]}')]),
        (FUNCTOOLS, 'functools[{"arguments": {}, "name": "get"}]', "", NO_ARGUMENTS),
        (FUNCTOOLS, "import functools; functools[0]", None, []),
        (GLM, "<tool_call>get\n<arg_key>a</arg_key><arg_value>[1, 2", "", [("get", '{"a": [1, 2')]),
        (QWEN_XML, '<tool_call>\n<function=get>\n{"a": 1}\n</function>\n</tool_call>', '{"a": 1}', NO_ARGUMENTS),
        (QWEN_XML, "<tool_call><function=get>Hm.<parameter=a>1</parameter> No.", "Hm.No.", [("get", '{"a": 1')]),
    ],
)
def test_untidy_calls_lose_no_text(form, said, content, calls):
    assert read_calls(form, said) == (said if content is None else content, calls)


@pytest.mark.parametrize(
    ("form", "said", "reasoning", "answer"),
    [
        (GEMMA_THOUGHT, "<|channel>thought\nHm,\nso.\n<channel|>Yes.", "Hm,\nso.", "Yes."),
        (GEMMA_THOUGHT, "<|channel>thought\n<channel|>Yes.", "", "Yes."),
        (GEMMA_THOUGHT, "<|channel>thought\nNever done", "Never done", ""),
        (THINK_AND_RESPOND, "<think>Hm.</think> <response>Yes.</response>\n", "Hm.", "Yes."),
        (THINK_AND_RESPOND, "<think>Hm.</think>Yes.", "Hm.", "Yes."),
        (THINK_AND_RESPOND, "<response><response>1</response> </response>", "", "<response>1</response> "),
        (THINK_AND_RESPOND, "<think>Hm.</think><response>a </b", "Hm.", "a </b"),
        (THINK_AND_RESPOND, "<response>a </res", "", "a </res"),
        (THINK_AND_RESPOND, "<result>", "", "<result>"),
    ],
)
def test_reasoning_and_answer_lose_only_their_tags(form, said, reasoning, answer):
    for split in splits(said):
        parser = ReasoningParser(form, Thinking.POSSIBLE)
        read = [parser.feed(*each) for each in split]
        assert tuple(map("".join, zip(*read, strict=True))) == (reasoning, answer), split
