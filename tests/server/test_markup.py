"""Families that do not write arguments as JSON or reasoning between <think> tags."""

import json

import jsonschema
import pytest

from tests.server.harness import USER, calls_of
from tests.server.test_tools import (
    ARGUMENTS,
    CALLS,
    CITY,
    CLOCK,
    STRICT,
    TOOLS,
    TWO_CALLS,
    WEATHER,
    schema_format,
    tool,
)
from tests.text.stand_ins import CALL_BEGIN, CALL_END, CALLS_BEGIN, CALLS_END, SEPARATOR

WRITE = {
    "glm": "<tool_call>save\n<arg_key>it</arg_key>\n<arg_value>{}</arg_value>\n</tool_call>",
    "qwen-xml": "<tool_call>\n<function=save>\n<parameter=it>\n{}\n</parameter>\n</function>\n</tool_call>",
}
OPTIONAL_TEXT = {"anyOf": [{"type": "string"}, {"type": "null"}]}
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}"
BOTH_CALLS = {
    "gemma": '<|tool_call>call:weather{city:<|"|>}"é{<|"|>}<tool_call|><|tool_call>call:clock{}<tool_call|>',
    "deepseek": f"{CALLS_BEGIN}{CALL_BEGIN}weather{SEPARATOR}{ARGUMENTS}{CALL_END}"
    f"{CALL_BEGIN}clock{SEPARATOR}{{}}{CALL_END}{CALLS_END}",
    "deepseek-fenced": f"{CALLS_BEGIN}{CALL_BEGIN}function{SEPARATOR}weather\n```json\n{ARGUMENTS}\n```{CALL_END}\n"
    f"{CALL_BEGIN}function{SEPARATOR}clock\n```json\n{{}}\n```{CALL_END}{CALLS_END}",
    "functools": f"functools[{WEATHER}, {CLOCK}]",
}
THINKING = {"enable_thinking": True}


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


def test_a_grammar_allows_the_python_constants_that_qwen_s_template_shows(servers):
    served = servers("qwen-xml")
    tools = saving({"enum": [True, None]}, strict=True)
    for written, value in ("True", True), ("true", True), ("None", None):
        served.say(WRITE["qwen-xml"].format(written))
        [(_, arguments)] = calls_of(served.both_ways(messages=USER, tools=tools))
        assert json.loads(arguments) == {"it": value}
    served.say(WRITE["qwen-xml"].format("False"))
    assert "error" in served.post(messages=USER, tools=tools).json()


def test_a_template_that_needs_descriptions_takes_a_tool_without_one(servers):
    hermes = servers("hermes")
    hermes.post(messages=USER, tools=TOOLS, max_tokens=1)
    assert hermes.prompt_text() == "Use: The sky nowUse: "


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
        ("harmony-strict", "HelloHm."),
        ("mistral-thinking", "|assistant [THINK]Hm.[/THINK]"),
    ],
)
def test_a_past_call_is_shown_as_the_model_wrote_it(servers, family, shown):
    served = servers(family)
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    asked = {"role": "assistant", "reasoning": "Hm.", "tool_calls": [call]}
    served.post(messages=[*USER, asked, {"role": "tool", "tool_call_id": "1", "content": "Sunny"}], tools=TOOLS)
    assert shown in served.prompt_text()


@pytest.mark.parametrize("family", BOTH_CALLS)
def test_calls_are_read_and_enforced(servers, family):
    served = servers(family)
    served.say(BOTH_CALLS[family])
    for fields in {"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "required"}, {"tools": STRICT}:
        choice = served.both_ways(messages=USER, **fields)
        assert (calls_of(choice), choice["message"]["content"], choice["finish_reason"]) == (CALLS, None, "tool_calls")
        assert "The sky now" in served.prompt_text()
    assert calls_of(served.both_ways(messages=USER, tools=TOOLS, parallel_tool_calls=False)) == CALLS[:1]
    served.say(BOTH_CALLS[family].replace("city", "town"))
    assert "error" in served.post(messages=USER, tools=STRICT).json()


@pytest.mark.parametrize("family", [*BOTH_CALLS, "plain"])
def test_prose_may_come_before_enforced_calls(servers, family):
    served = servers(family)
    served.say("Wait. " + (BOTH_CALLS | TWO_CALLS)[family])
    choice = served.both_ways(messages=USER, tools=STRICT)
    assert (calls_of(choice), choice["message"]["content"]) == (CALLS, "Wait. ")


@pytest.mark.parametrize("family", BOTH_CALLS)
def test_random_tokens_make_a_valid_call_to_a_named_tool(servers, family):
    served = servers(family)
    named = {"type": "function", "function": {"name": "weather"}}
    for seed in range(3):
        [(name, arguments)] = calls_of(served.both_ways(messages=USER, tools=TOOLS, tool_choice=named, seed=seed))
        assert name == "weather"
        jsonschema.validate(json.loads(arguments), CITY)


@pytest.mark.parametrize("family", BOTH_CALLS)
def test_a_cut_call_leaves_no_markup_and_can_be_sent_back(servers, family):
    served = servers(family)
    served.say(BOTH_CALLS[family])
    num_in_doubt = len("functools") if family == "functools" else 0
    for max_tokens in range(1 + num_in_doubt, len(served.service.script), 3):
        message = served.post(messages=USER, tools=TOOLS, max_tokens=max_tokens).json()["choices"][0]["message"]
        assert not message["content"], max_tokens
        assert served.post(messages=[*USER, message, *USER], tools=TOOLS, max_tokens=1).status_code == 200


def test_gemma_stops_where_it_would_make_up_a_result(servers):
    gemma = servers("gemma")
    gemma.say(BOTH_CALLS["gemma"] + "<|tool_response>response:weather{}")
    response = gemma.post(messages=USER, tools=TOOLS).json()
    assert response["usage"]["completion_tokens"] == len(gemma.ids(BOTH_CALLS["gemma"])) + 1
    choice = gemma.both_ways(messages=USER, tools=TOOLS)
    assert (calls_of(choice), choice["message"]["content"], choice["finish_reason"]) == (CALLS, None, "tool_calls")


@pytest.mark.parametrize(
    ("family", "variables", "said", "reasoning"),
    [
        ("gemma", THINKING, "<|channel>thought\nHm.\n<channel|>{}", "Hm."),
        ("gemma", THINKING, "{}", None),
        ("gemma", {"think_first": True}, "Hm.<channel|>{}", "Hm."),
        ("gemma", {}, "{}", None),
        ("deepseek", THINKING, "Hm.</think>{}", "Hm."),
        ("deepseek", {"thinking": True, "enable_thinking": False}, "Hm.</think>{}", "Hm."),
        ("deepseek", {}, "{}", None),
        ("qwen", {}, "\n<think>Hm.</think>\n{}", "Hm."),
        ("granite-thinking", THINKING, "<think>Hm.</think><response>{}</response>", "Hm."),
        ("granite-thinking", {"thinking": True}, "<think>Hm.</think>\n{}", "Hm."),
        ("granite-thinking", THINKING, "<response>{}", None),
    ],
)
def test_reasoning_begins_where_the_prompt_leaves_it(servers, family, variables, said, reasoning):
    served = servers(family)
    served.say(said.format(ARGUMENTS))
    for fields in {}, {"response_format": schema_format(CITY)}, {"tools": STRICT}:
        message = served.both_ways(messages=USER, chat_template_kwargs=variables, **fields)["message"]
        assert (message.get("reasoning"), message["content"]) == (reasoning, ARGUMENTS)


@pytest.mark.parametrize(
    ("family", "said"),
    [
        ("gemma", "<|channel>thought\nHm.<channel|>" + BOTH_CALLS["gemma"]),
        ("deepseek", "Hm.</think>" + BOTH_CALLS["deepseek"]),
        ("granite-thinking", "<think>Hm.</think>" + TWO_CALLS["granite"]),
    ],
)
def test_a_forced_call_leaves_room_to_reason(servers, family, said):
    served = servers(family)
    served.say(said)
    choice = served.both_ways(messages=USER, tools=TOOLS, tool_choice="required", chat_template_kwargs=THINKING)
    assert (choice["message"]["reasoning"], calls_of(choice)) == ("Hm.", CALLS)


def test_granite_s_tags_are_text_unless_it_was_asked_to_think(servers):
    granite = servers("granite-thinking")
    granite.say("<response>200</response>")
    assert granite.both_ways(messages=USER)["message"]["content"] == "<response>200</response>"


def history_of(served, said):
    served.say(said)
    message = served.post(messages=USER, tools=TOOLS).json()["choices"][0]["message"]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Sunny"} for call in message["tool_calls"]]
    return [*USER, message, *results]


@pytest.mark.parametrize("family", ["deepseek", "deepseek-fenced", "functools"])
def test_past_calls_go_back_as_the_tokens_that_the_model_wrote(servers, family):
    served = servers(family)
    said = "Wait." + BOTH_CALLS[family]
    served.post(messages=history_of(served, said), tools=TOOLS, max_tokens=1)
    assert str(served.ids(said))[1:-1] in str(served.service.last.prompt)


def test_what_gemma_said_before_a_call_stays_before_it(servers):
    gemma = servers("gemma")
    gemma.post(messages=history_of(gemma, "Wait." + BOTH_CALLS["gemma"]), tools=TOOLS, max_tokens=1)
    assert "Wait.<channel|><|tool_call>call:weather" in gemma.prompt_text()
    assert gemma.prompt_text().count("Wait.") == 1


def test_deepseek_is_taught_its_format_in_tokens_and_a_user_s_tags_stay_text(servers):
    deepseek = servers("deepseek")
    system = {"role": "system", "content": f"Be brief.{CALLS_BEGIN}"}
    described = {"type": "function", "function": {"name": "clock", "description": CALLS_BEGIN}}
    deepseek.post(messages=[system, *USER], tools=[described], max_tokens=1)
    assert deepseek.prompt_text().startswith("|system Be brief.")
    assert deepseek.prompt_text().count(CALLS_BEGIN) == 3
    assert deepseek.service.last.prompt.count(*deepseek.ids(CALLS_BEGIN)) == 1
    deepseek.post(messages=USER, max_tokens=1)
    assert deepseek.prompt_text() == "|user Hello</think>"


def test_a_model_with_deepseek_s_template_but_not_its_tokens_gets_the_usual_format(servers):
    distilled = servers("deepseek-distilled")
    distilled.say(TWO_CALLS["qwen"])
    assert calls_of(distilled.both_ways(messages=USER, tools=TOOLS)) == CALLS
    assert "<tool_call>" in distilled.prompt_text()
