"""Tool calls and structured output. The scripted cluster enforces grammars with the workers' own code."""

import json
import random

import jsonschema
import openai
import pydantic
import pytest

from kvbaton.text.conversation import Tool
from kvbaton.text.tool_formats import GLM, GRANITE, LLAMA, MISTRAL, QWEN, QWEN_XML
from kvbaton.text.tools import ToolParser
from tests.server.harness import USER, calls_of

CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 9}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The sky now", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]
STRICT = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
ARGUMENTS = '{"city": "}\\"é{"}'
CALLS = [("weather", ARGUMENTS), ("clock", "{}")]
WEATHER, CLOCK = (f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in CALLS)
A_IS_1 = ("clock", '{"a": 1}')
TWO_CALLS = {
    "qwen": f"<tool_call>\n{WEATHER}\n</tool_call>\n<tool_call>\n{CLOCK}\n</tool_call>",
    "llama": f"{WEATHER}; {CLOCK}".replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS][{WEATHER}, {CLOCK}]",
    "mistral-args": f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]clock[ARGS]{{}}",
    "mistral-call-id": f"[TOOL_CALLS]weather[CALL_ID]k3Tz81Qpa[ARGS]{ARGUMENTS}"
    "[TOOL_CALLS]clock[CALL_ID]000000001[ARGS]{}",
    "granite": f"<|tool_call|>[{WEATHER}, {CLOCK}]",
    "glm": '<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>}"é{</arg_value>\n</tool_call>\n'
    "<tool_call>clock\n</tool_call>",
    "glm-one-line": '<tool_call>weather<arg_key>city</arg_key><arg_value>}"é{</arg_value></tool_call>'
    "<tool_call>clock</tool_call>",
    "qwen-xml": '<tool_call>\n<function=weather>\n<parameter=city>\n}"é{\n</parameter>\n</function>\n</tool_call>\n'
    "<tool_call>\n<function=clock>\n</function>\n</tool_call>",
}
TWO_CALLS["plain"] = TWO_CALLS["qwen"]


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.mark.parametrize("family", TWO_CALLS)
def test_calls_in_each_format(servers, family):
    served = servers(family)
    served.say(TWO_CALLS[family])
    for fields in {"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "required"}, {"tools": STRICT}:
        choice = served.both_ways(messages=USER, **fields)
        assert (calls_of(choice), choice["message"]["content"], choice["finish_reason"]) == (CALLS, None, "tool_calls")
        assert "The sky now" in served.prompt_text()
    assert calls_of(served.both_ways(messages=USER, tools=TOOLS, parallel_tool_calls=False)) == CALLS[:1]
    assert calls_of(served.both_ways(messages=USER, tools=TOOLS, tool_choice="none")) == []
    served.say('No: {"name": "clock", "parameters": {}} <tool')
    for tools in TOOLS, STRICT:
        choice = served.both_ways(messages=USER, tools=tools)
        assert choice["message"]["content"] == 'No: {"name": "clock", "parameters": {}} <tool'
        assert choice["finish_reason"] == "stop"
    served.say(TWO_CALLS[family].replace("city", "town"))
    assert "error" in served.post(messages=USER, tools=STRICT).json()  # the grammar forbade the script


@pytest.mark.parametrize("family", sorted(TWO_CALLS.keys() - {"qwen"}))
def test_a_named_tool_is_called_whatever_the_model_would_say(servers, family):
    served = servers(family)
    for seed in range(3):
        named = {"type": "function", "function": {"name": "weather"}}
        [(name, arguments)] = calls_of(served.both_ways(messages=USER, tools=TOOLS, tool_choice=named, seed=seed))
        assert name == "weather"
        jsonschema.validate(json.loads(arguments), CITY)


@pytest.mark.parametrize(
    ("form", "said", "content", "calls"),
    [
        (QWEN, f"Wait.<tool_call>{CLOCK}</tool_call> Done.", "Wait.Done.", [("clock", "{}")]),
        (QWEN, '<tool_call>{"arguments": {"a": 1}, "name": "clock"}</tool_call>', "", [("clock", '{"a": 1}')]),
        (QWEN, '<tool_call>{"name": "clock"}</tool_call>', "", [("clock", "{}")]),
        (QWEN, '<tool_call>{"name": "clock", "arguments": {"cut', "", [("clock", '{"cut')]),
        (QWEN, "<tool_call>{broken</tool_call>", None, []),
        (LLAMA, '{"name": "Ada", "parameters": {}}', None, []),
        (LLAMA, '<|python_tag|>{"type": "function", "name": "clock", "parameters": {}}', "", [("clock", "{}")]),
        (MISTRAL, '[TOOL_CALLS] [{"name": "clock", "arguments": {}, "id": "abc123xyz"}]', "", [("clock", "{}")]),
        (GRANITE, '<|tool_call|>[{"arguments": {"a": 1}, "name": "clock"}]', "", [("clock", '{"a": 1}')]),
        (GLM, "<tool_call>clockwork\n</tool_call>", None, []),
        (GLM, "So.<tool_call>clock <arg_key>a</arg_key><arg_value>1</arg_value></tool_call>", "So.", [A_IS_1]),
        (QWEN_XML, "<tool_call><function=clock><parameter=a>1</parameter></function></tool_call>", "", [A_IS_1]),
        (QWEN_XML, "<tool_call>\n<function=other>\n</function>\n</tool_call>", None, []),
    ],
)
def test_untidy_calls_read_the_same_however_they_are_cut(form, said, content, calls):
    rng = random.Random(0)
    for _ in range(30):
        cuts = sorted(rng.choices(range(len(said)), k=rng.randrange(40)))
        parser = ToolParser(form, [Tool("clock", None, None)], parallel=True)
        read = [parser.feed(said[a:b], b is None) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        pieces = [piece for _, new in read for piece in new]
        assert "".join(text for text, _ in read) == (said if content is None else content)
        assert [(p.name, "".join(q.arguments for q in pieces if q.index == p.index)) for p in pieces if p.name] == calls


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters | {"additionalProperties": False}}}


@pytest.mark.parametrize("family", TWO_CALLS)
@pytest.mark.parametrize("tool_choice", ["required", "auto"])
def test_a_cut_call_leaves_no_markup_in_the_content(servers, family, tool_choice):
    served = servers(family)
    served.say(TWO_CALLS[family])
    # Left to choose, a model might yet have meant its first characters as prose, or as an answer in JSON.
    num_in_doubt = {"plain": 10, "llama": 35}.get(family, 0) if tool_choice == "auto" else 0
    for max_tokens in range(1 + num_in_doubt, len(served.service.script), 2):
        response = served.post(messages=USER, tools=TOOLS, tool_choice=tool_choice, max_tokens=max_tokens)
        [choice] = response.json()["choices"]
        assert (choice["message"]["content"] or "", choice["finish_reason"]) == ("", "length"), max_tokens


@pytest.mark.parametrize(
    ("folder", "value"),
    [
        ({"type": "string", "pattern": "^(?!tmp)[a-z]{1,8}$"}, "docs"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 7),
        ({"type": "array", "items": {"anyOf": [{"type": "number", "maximum": 1.7e308}]}}, [7]),
        ({"type": "object", "properties": {"pattern": {"type": "string", "pattern": r"(a)\1"}}}, {"pattern": "aa"}),
    ],
)
def test_a_loose_tool_loses_only_the_keywords_that_cannot_be_enforced(served, folder, value):
    tools = [tool("open", folder=folder, depth={"type": "integer", "maximum": 3})]

    def call(arguments, **fields):
        served.say(f'<tool_call>\n{{"name": "open", "arguments": {json.dumps(arguments)}}}\n</tool_call>')
        return served.post(messages=USER, **fields).json()

    for fields in {"tools": tools, "tool_choice": "required"}, {"tools": tools + STRICT}:
        good = {"folder": value, "depth": 3}
        assert calls_of(call(good, **fields)["choices"][0]) == [("open", json.dumps(good))]
        assert "error" in call(good | {"depth": 4}, **fields)
        assert "error" in call(good | {"folder": None}, **fields)
    tools[0]["function"]["strict"] = True
    assert "the grammar is invalid" in call({}, tools=tools)["error"]["message"]


def test_a_loose_tool_whose_schema_cannot_be_read_still_gets_an_object(served):
    served.say('<tool_call>\n{"name": "open", "arguments": {"folder": 7}}\n</tool_call>')
    tools = [tool("open", folder={"$ref": "#/$defs/missing"})]
    assert calls_of(served.both_ways(messages=USER, tools=tools, tool_choice="required")) == [("open", '{"folder": 7}')]


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_shows_all_and_lets_some_be_called(served, mode):
    allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "clock"}}]}
    body = {"messages": USER, "tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    served.say(f"<tool_call>\n{CLOCK}\n</tool_call>")
    assert calls_of(served.both_ways(**body)) == [("clock", "{}")]
    assert "The sky now" in served.prompt_text()
    served.say(f"<tool_call>\n{WEATHER}\n</tool_call>")
    assert "error" in served.post(**body).json()
    served.say("No.")
    assert ("error" in served.post(**body).json()) == (mode == "required")
    assert "tool_choice" in served.post(**body | {"tools": TOOLS[:1]}).json()["error"]["message"]


def test_functions_are_tools_by_their_older_name(served):
    served.say(TWO_CALLS["plain"])
    served.post(messages=USER, tools=TOOLS)
    prompt, functions = served.service.last.prompt, [each["function"] for each in TOOLS]
    for fields in {}, {"function_call": {"name": "weather"}}:
        choice = served.both_ways(messages=USER, functions=functions, **fields)
        assert (calls_of(choice), served.service.last.prompt) == (CALLS[:1], prompt)
        assert choice["message"]["function_call"] == {"name": "weather", "arguments": ARGUMENTS}
    asked = {"role": "assistant", "function_call": choice["message"]["function_call"]}
    history = [*USER, asked, {"role": "function", "name": "weather", "content": "Sunny"}]
    served.post(messages=history, functions=functions, function_call="none", max_tokens=1)
    assert WEATHER in served.prompt_text() and "<tool_response>\nSunny" in served.prompt_text()
    assert "The sky now" not in served.prompt_text()


def test_a_two_turn_tool_loop_on_a_template_that_knows_no_tools(servers):
    smol = servers("smol")
    create = smol.openai.chat.completions.create
    message = create(model=smol.model, messages=USER, tools=TOOLS[:1], tool_choice="required").choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Sunny"} for call in message.tool_calls]
    smol.say("It is sunny.")
    answer = create(model=smol.model, messages=[*USER, message, *results], tools=TOOLS[:1])
    assert answer.choices[0].message.content == "It is sunny."
    assert '<|im_start|>assistant\n<tool_call>\n{"name": "weather", "arguments": {"city": ' in smol.prompt_text()
    assert "<|im_start|>user\n<tool_response>\nSunny\n</tool_response>" in smol.prompt_text()


def test_mistral_templates_get_objects_and_nine_character_ids(servers):
    mistral = servers("mistral")
    call = {"id": "call_with-any-id", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    history = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call["id"]}]
    mistral.post(messages=history, max_tokens=1)
    asked, answered = json.loads(mistral.prompt_text().removeprefix("null"))
    assert asked["tool_calls"][0]["function"]["arguments"] == json.loads(ARGUMENTS)
    assert asked["tool_calls"][0]["id"] == answered["tool_call_id"]
    assert answered["tool_call_id"].isalnum() and len(answered["tool_call_id"]) == 9


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=8)
    legs: int = pydantic.Field(ge=0, le=8)


class Home(pydantic.BaseModel):
    pets: list[Pet] = pydantic.Field(max_length=2)


def test_even_random_tokens_end_in_a_parsed_answer(served):
    for seed in range(10):
        answer = served.openai.chat.completions.parse(model="org/tiny", messages=USER, response_format=Home, seed=seed)
        assert isinstance(answer.choices[0].message.parsed, Home)
    tools = [openai.pydantic_function_tool(Home)]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "seed": 0}
    message = served.openai.chat.completions.parse(model="org/tiny", messages=USER, **fields).choices[0].message
    assert isinstance(message.tool_calls[0].function.parsed_arguments, Home)
    assert served.post(messages=[*USER, message.model_dump()], max_tokens=1).status_code == 200


@pytest.mark.parametrize("form", [{"type": "json_object"}, schema_format(CITY)])
def test_a_grammar_leaves_room_to_reason_but_not_to_pad(servers, form):
    qwen = servers("qwen")
    for start, variables in ("<think>\n", {}), ("", {"think_first": True}):
        qwen.say(f"{start}hm\n</think>\n\n{ARGUMENTS}")
        message = qwen.both_ways(messages=USER, response_format=form, chat_template_kwargs=variables)["message"]
        assert (message["reasoning_content"], message["content"]) == ("hm", ARGUMENTS)
    for said in '{"city":   "x"}', "[]":
        qwen.say(said)
        assert "error" in qwen.post(messages=USER, response_format=form).json()


def test_a_stream_resumes_exactly_from_any_token(servers):
    qwen = servers("qwen")
    qwen.say(f"<think>\n🦙\n</think>\n\nSTO<tool_call>\n{WEATHER}\n</tool_call>STOP")
    body = {"messages": USER, "tools": TOOLS, "stop": "STOP", "return_token_ids": True, "logprobs": True}

    def choices(received):
        read = [chunk["choices"][0] for chunk in qwen.chunks(**body, resume_token_ids=received)]
        for delta in (choice["delta"] for choice in read):
            delta.pop("role", None)
            delta.get("tool_calls", [{}])[0].pop("id", None)
        return read

    whole = choices([])
    for num_received in range(1, len(whole)):
        assert choices(qwen.service.script[:num_received]) == whole[num_received:]
    assert qwen.post(**body, resume_token_ids=qwen.service.script[: len(whole)]).status_code == 400
