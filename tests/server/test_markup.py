"""Families that do not write arguments as JSON or reasoning between <think> tags."""

import json

import pytest

from tests.server.harness import USER, calls_of
from tests.server.test_tools import ARGUMENTS, CALLS, CITY, STRICT, TOOLS, schema_format, tool

WRITE = {
    "glm": "<tool_call>save\n<arg_key>it</arg_key>\n<arg_value>{}</arg_value>\n</tool_call>",
    "qwen-xml": "<tool_call>\n<function=save>\n<parameter=it>\n{}\n</parameter>\n</function>\n</tool_call>",
}
OPTIONAL_TEXT = {"anyOf": [{"type": "string"}, {"type": "null"}]}
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}"


def saving(schema, strict):
    save = tool("save", it=schema)
    save["function"]["strict"] = strict
    save["function"]["parameters"]["$defs"] = {"unit": {"enum": ["1", "km"]}, "loop": {"$ref": "#/$defs/loop"}}
    return [save]


@pytest.mark.parametrize("family", WRITE)
@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "7", "7"),
        ({"type": "string"}, '  if a < b:\n    say("\\")\n', '  if a < b:\n    say("\\")\n'),
        ({"type": "string"}, "", ""),
        ({"type": "string", "pattern": "^[a-z/]+$", "maxLength": 3}, "a/b", "a/b"),
        ({"type": "number"}, "7", 7),
        ({"type": "array", "items": {"$ref": "#/$defs/unit"}}, '["km", "1"]', ["km", "1"]),
        ({"$ref": "#/$defs/unit"}, "1", "1"),
        (OPTIONAL_TEXT, "null", None),
        (OPTIONAL_TEXT, "7", "7"),
        ({"type": ["integer", "string"]}, "7", 7),
        ({}, '{"a": true}', {"a": True}),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(servers, family, schema, written, value):
    served = servers(family)
    served.say(WRITE[family].format(written))
    for strict in (False, True):
        [(_, arguments)] = calls_of(served.both_ways(messages=USER, tools=saving(schema, strict)))
        assert json.loads(arguments) == {"it": value}


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [({"type": "boolean"}, "True", True), ({"type": "number"}, "NaN", "NaN"), ({"$ref": "#/$defs/loop"}, "1", 1)],
)
def test_a_value_that_is_not_as_asked_is_still_json(servers, schema, written, value):
    served = servers("qwen-xml")
    served.say(WRITE["qwen-xml"].format(written))
    [(_, arguments)] = calls_of(served.both_ways(messages=USER, tools=saving(schema, strict=False)))
    assert json.loads(arguments) == {"it": value}


@pytest.mark.parametrize("family", WRITE)
@pytest.mark.parametrize(
    ("schema", "written"),
    [
        ({"type": "string", "maxLength": 2}, "abc"),
        ({"type": "string", "minLength": 4}, "abc"),
        ({"type": "string", "pattern": "^[a-z]+$"}, "ab1"),
        ({"$ref": "#/$defs/unit"}, "miles"),
        ({"type": "integer", "maximum": 3}, "4"),
    ],
)
def test_a_strict_tool_forbids_other_values(servers, family, schema, written):
    served = servers(family)
    served.say(WRITE[family].format(written))
    assert "error" in served.post(messages=USER, tools=saving(schema, strict=True)).json()


def test_a_strict_tool_is_refused_for_what_cannot_be_enforced(servers):
    response = servers("glm").post(messages=USER, tools=saving({"type": "string", "format": "date"}, strict=True))
    assert response.status_code == 400 and "`format`" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("family", "said"),
    [("mistral-think", "[THINK]Hm.[/THINK]"), ("harmony", ANALYSIS + "<|channel|>final<|message|>")],
)
def test_reasoning_comes_apart_from_an_answer(servers, family, said):
    served = servers(family)
    served.say(said + ARGUMENTS)
    for fields in (
        {},
        {"response_format": schema_format(CITY)},
        {"tools": STRICT, "response_format": schema_format(CITY)},
    ):
        message = served.both_ways(messages=USER, **fields)["message"]
        assert (message["reasoning"], message["content"]) == ("Hm.", ARGUMENTS)


@pytest.mark.parametrize(
    ("said", "content", "fields"),
    [
        (CALL, None, {"tools": TOOLS}),
        (CALL, None, {"tools": STRICT}),
        (CALL, None, {"tools": TOOLS, "tool_choice": "required"}),
        (f" to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}", None, {"tools": TOOLS}),
        (f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{CALL}", "Wait.", {"tools": TOOLS}),
    ],
)
def test_harmony_calls(servers, said, content, fields):
    served = servers("harmony")
    served.say(ANALYSIS + said)
    choice = served.both_ways(messages=USER, **fields)
    assert (calls_of(choice), choice["finish_reason"]) == (CALLS[:1], "tool_calls")
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == ("Hm.", content)


def test_harmony_that_is_cut_short_or_has_no_header_leaves_no_markup(servers):
    served = servers("harmony")
    served.say(ANALYSIS + CALL)
    for max_tokens in range(1, len(served.service.script), 2):
        [choice] = served.post(messages=USER, tools=TOOLS, max_tokens=max_tokens).json()["choices"]
        assert not choice["message"]["content"], max_tokens
    served.say("to be")
    assert served.both_ways(messages=USER)["message"]["content"] == "to be"


@pytest.mark.parametrize(
    ("family", "shown"),
    [
        ("granite", f'assistant <|tool_call|>[{{"name": "weather", "arguments": {ARGUMENTS}}}]'),
        ("harmony", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant to=functions.weather"),
    ],
)
def test_a_past_call_is_shown_as_the_model_wrote_it(servers, family, shown):
    served = servers(family)
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    asked = {"role": "assistant", "reasoning": "Hm.", "tool_calls": [call]}
    served.post(messages=[*USER, asked, {"role": "tool", "tool_call_id": "1", "content": "Sunny"}], tools=TOOLS)
    assert shown in served.prompt_text()
