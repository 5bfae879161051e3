"""`/v1/responses`, over scripted tokens."""

import logging

import openai
import pydantic
import pytest

from kvbaton.cluster.head import records
from kvbaton.engine.errors import RequestError
from tests.server.dialects.wire import RESPONSES_TOOLS, chat_request, response_events, whole_response, without
from tests.server.harness import FAIL, USER, until
from tests.server.test_tools import ARGUMENTS, CALLS, CITY, TOOLS, TWO_CALLS, schema_format

THOUGHT = "<think>\nHm, é.\n</think>\n\n"


def text_of(item):
    return item["arguments"] if item["type"] == "function_call" else item["content"][0]["text"]


def both_ways(served, **body):
    """The unstreamed response, once the events have been shown to build the same one, item after item."""
    body = {"input": "Hello", "seed": 1} | body
    whole = whole_response(served.http, body)
    created, in_progress, *events, last = response_events(served.http, body)
    assert (created["type"], in_progress["type"]) == ("response.created", "response.in_progress")
    assert (last["type"], last["response"]["usage"]) == (f"response.{whole['status']}", whole["usage"])
    assert [event["output_index"] for event in events] == sorted(event["output_index"] for event in events)
    for index, (item, whole_item) in enumerate(zip(last["response"]["output"], whole["output"], strict=True)):
        added, *between, done = (event for event in events if event["output_index"] == index)
        assert (added["item"]["id"], done["item"]) == (item["id"], item)
        assert {event["item_id"] for event in between} == {item["id"]}
        assert "".join(event.get("delta", "") for event in between) == text_of(item)
        assert without(item, "id", "call_id") == without(whole_item, "id", "call_id")
    return whole


def test_text_and_usage(served):
    served.say("né\n\u2028")
    response = both_ways(served, instructions="Be brief.", metadata={"a": "b"}, temperature=0.5, max_output_tokens=40)
    request = served.service.last
    messages = [{"role": "system", "content": "Be brief."}, *USER]
    assert request == chat_request(served, messages=messages, temperature=0.5, max_tokens=40)
    assert [text_of(item) for item in response["output"]] == ["né\n\u2028"]
    assert (response["status"], response["metadata"], response["kvbaton"]["link"]) == ("completed", {"a": "b"}, "shm")
    usage = response["usage"]
    assert (usage["input_tokens"], usage["output_tokens"]) == (len(request.prompt), len(served.service.script))
    assert usage["input_tokens_details"]["cached_tokens"] == 4


def test_an_empty_answer_has_a_message(served):
    served.say("")
    assert [text_of(item) for item in both_ways(served)["output"]] == [""]


def test_reasoning_text_and_calls_are_items_that_can_be_sent_back(servers):
    served = servers("qwen")
    served.say(f"{THOUGHT}Wait.{TWO_CALLS['qwen']}")
    response = both_ways(served, tools=RESPONSES_TOOLS)
    output = response["output"]
    assert [item["type"] for item in output] == ["reasoning", "message", "function_call", "function_call"]
    assert [text_of(item) for item in output] == ["Hm, é.", "Wait.", ARGUMENTS, "{}"]
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == len(served.ids(THOUGHT.rstrip()))

    calls = [{"id": item["call_id"], "function": without(item, "id", "call_id", "type")} for item in output[2:]]
    answer = {"role": "assistant", "content": "Wait.", "reasoning": "Hm, é.", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Fine"} for call in calls]
    expected = chat_request(served, messages=[*USER, answer, *results], tools=TOOLS)
    results = [{"type": "function_call_output", "call_id": call["id"], "output": "Fine"} for call in calls]
    for history in (
        {"input": [*USER, *output, *results]},
        {"input": [*USER, *({"id": item["id"]} for item in output), *results]},
        {"input": results, "previous_response_id": response["id"]},
    ):
        whole_response(served.http, history | {"tools": RESPONSES_TOOLS, "seed": 1})
        assert served.service.last == expected


@pytest.mark.parametrize("family", TWO_CALLS)
def test_calls_in_each_format(servers, family):
    served = servers(family)
    served.say(TWO_CALLS[family])
    output = both_ways(served, tools=RESPONSES_TOOLS, tool_choice="required")["output"]
    assert [(item["name"], item["arguments"]) for item in output] == CALLS
    assert len({item["call_id"] for item in output}) == 2


@pytest.mark.parametrize("max_tokens", [1, 4, 15, 30, 55, 70])
def test_an_answer_that_is_cut_anywhere_is_incomplete_and_can_be_gone_on_from(servers, max_tokens):
    served = servers("qwen")
    served.say(f"{THOUGHT}Wait.{TWO_CALLS['qwen']}")
    response = both_ways(served, tools=RESPONSES_TOOLS, max_output_tokens=max_tokens)
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert response["output"][-1]["status"] == "incomplete"
    whole_response(served.http, {"input": "Go on.", "previous_response_id": response["id"], "seed": 1})
    stored = served.service.last
    whole_response(
        served.http, {"input": [*USER, *response["output"], {"role": "user", "content": "Go on."}], "seed": 1}
    )
    assert served.service.last == stored


@pytest.mark.parametrize(
    ("fields", "chat_fields"),
    [
        ({"tool_choice": "none"}, {"tool_choice": "none"}),
        ({"tool_choice": "required", "parallel_tool_calls": False},) * 2,
        ({"tool_choice": {"type": "function", "name": "clock"}}, {"tool_choice": TOOLS[1]}),
        (
            {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": RESPONSES_TOOLS[1:]}},
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}},
        ),
        ({"text": {"format": {"type": "json_object"}}}, {"response_format": {"type": "json_object"}}),
        ({"text": {"format": {"type": "json_schema", "schema": CITY}}}, {"response_format": schema_format(CITY)}),
        ({"reasoning": {"effort": "none"}}, {"chat_template_kwargs": {"enable_thinking": False}}),
        (
            {"reasoning": {"effort": "low"}, "chat_template_kwargs": {"enable_thinking": False}},
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
        ),
        ({"top_k": 5, "top_p": 0.5, "cache_salt": "s", "priority": -1, "chat_template_kwargs": {"think_first": True}},)
        * 2,
        (
            {"instructions": "A", "input": [{"role": "developer", "content": [{"type": "input_text", "text": "B"}]}]},
            {"messages": [{"role": "system", "content": "A\n\nB"}]},
        ),
    ],
)
def test_a_field_asks_what_its_like_asks_in_a_chat(servers, fields, chat_fields):
    served = servers("qwen")
    both_ways(served, **{"tools": RESPONSES_TOOLS, "max_output_tokens": 3} | fields)
    request = served.service.last
    assert request == chat_request(served, **{"messages": USER, "tools": TOOLS, "max_tokens": 3} | chat_fields)


def test_the_package_parses_structured_output_and_can_send_it_back(served):
    class Place(pydantic.BaseModel):
        city: str

    served.say('{"city": "Oslo"}')
    with served.openai.responses.stream(model=served.model, input="Where?", text_format=Place) as stream:
        response = stream.get_final_response()
    assert response.output_parsed == Place(city="Oslo")
    served.openai.responses.create(model=served.model, input=[*USER, *response.output, *USER])
    assert 'assistant\n{"city": "Oslo"}<|im_end|>' in served.prompt_text()


def test_fields_that_change_nothing_are_accepted(served):
    served.say("x")
    neutral = {
        "access_programs": {"cyber": "standard"},
        "background": False,
        "background_options": {},
        "context_management": [],
        "image": {"context_compression": "auto"},
        "include": ["reasoning.encrypted_content"],
        "max_tool_calls": 1,
        "prompt_cache_key": "k",
        "prompt_cache_options": {"mode": "implicit"},
        "prompt_cache_retention": "24h",
        "reasoning": {"summary": "auto", "effort": "low", "context": "auto"},
        "safety_identifier": "s",
        "service_tier": "auto",
        "storage_routing": {},
        "stream_options": {"include_obfuscation": False},
        "text": {"format": {"type": "text"}, "verbosity": "medium"},
        "tools": [],
        "top_logprobs": 0,
        "truncation": "disabled",
        "user": "u",
    }
    nulls = dict.fromkeys(openai.types.responses.response_create_params.ResponseCreateParamsBase.__annotations__)
    for fields in neutral, without(nulls, "input"):
        both_ways(served, **fields)
        assert served.service.last == chat_request(served, messages=USER)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"vector_store_ids": [], "type": "file_search"}]}, "tool type 'file_search'"),
        ({"tools": [RESPONSES_TOOLS[0] | {"defer_loading": True}]}, "`defer_loading`"),
        ({"tool_choice": {"type": "web_search_preview"}}, "not support the value 'web_search_preview'"),
        ({"tool_choice": "required"}, "not in `tools`"),
        ({"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": RESPONSES_TOOLS[1:]}}, "not in `tools`"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "not support the value 'input_image'"),
        ({"input": [{"type": "web_search_call"}]}, "not support the value 'web_search_call'"),
        ({"input": []}, "`input`"),
        ({"input": [7]}, "`input[0]`"),
        ({"input": [{"id": "msg_1_0"}] * 2}, "`item_reference`"),
        ({"background": True}, "`background`"),
        ({"conversation": "conv_1"}, "`conversation`"),
        ({"prompt": {"id": "pmpt_1"}}, "`prompt`"),
        ({"truncation": "auto"}, "`truncation: auto`"),
        ({"context_management": [{"type": "compaction"}]}, "`context_management`"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"max_output_tokens": 1024}, "maximum context length"),
    ],
)
def test_refusals_name_their_cause(served, fields, words):
    response = served.http.post("/v1/responses", json={"input": "Hello", "stream": True} | fields)
    assert (response.status_code, served.service.streams) == (400, [])
    assert words in response.json()["error"]["message"]


def test_an_input_that_is_too_long_has_openais_code(served):
    response = served.http.post("/v1/responses", json={"input": "x" * 2000})
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize("start", ["", "xy"])
def test_a_stream_that_fails_says_so_and_is_not_stored(served, start):
    served.service.script = [*served.ids(start), FAIL]
    created, *_, error, failed = response_events(served.http, {"input": "Hello"})
    assert [event["type"] for event in (created, error, failed)] == ["response.created", "error", "response.failed"]
    assert served.http.get(f"/v1/responses/{created['response']['id']}").status_code == 404
    with pytest.raises(openai.APIError, match="killing workers"):
        list(served.openai.responses.create(model=served.model, input="Hello", stream=True))


def test_a_chain_keeps_its_items_but_not_its_instructions(served):
    served.say("x")
    responses = served.openai.responses
    first = responses.create(model=served.model, input="One", instructions="Be brief.")
    *_, last = responses.create(model=served.model, input="Two", previous_response_id=first.id, stream=True)
    assert responses.retrieve(last.response.id) == last.response
    responses.delete(first.id)
    responses.create(model=served.model, input="Three", previous_response_id=last.response.id)
    prompt = served.service.last.prompt
    turns = zip(["user", "assistant"] * 3, ["One", "x", "Two", "x", "Three"], strict=False)
    assert prompt == chat_request(served, messages=[{"role": role, "content": text} for role, text in turns]).prompt

    unstored = responses.create(model=served.model, input="One", store=False)
    for response_id in first.id, unstored.id, "resp_never":
        with pytest.raises(openai.NotFoundError, match=f"{response_id}.* is not stored"):
            responses.create(model=served.model, input="Two", previous_response_id=response_id)
        for method in "GET", "DELETE":
            assert served.http.request(method, f"/v1/responses/{response_id}").status_code == 404
    assert (
        served.http.post("/v1/responses", json={"input": [{"id": last.response.output[0].id + "9"}]}).status_code == 404
    )


@pytest.mark.parametrize(("bound", "value"), [("MAX_RESPONSES", 2), ("MAX_BYTES", 25_000)])
def test_the_least_recently_used_response_leaves_a_full_store(served, monkeypatch, bound, value):
    monkeypatch.setattr(records, bound, value)
    served.say("x")

    def create(num_bytes=10_000):
        return whole_response(served.http, {"input": "Hello", "metadata": {"filler": "." * num_bytes}})["id"]

    def is_stored(response_id):
        return served.http.get(f"/v1/responses/{response_id}").is_success

    first, second = create(), create()
    assert is_stored(first)
    third = create()
    if bound == "MAX_BYTES":
        assert not is_stored(create(value))
    assert [is_stored(response_id) for response_id in (first, second, third)] == [True, False, True]


def test_the_log_does_not_give_a_stored_response_away(served, caplog):
    served.say("x")
    with caplog.at_level(logging.INFO, "kvbaton"):
        response = served.http.post("/v1/responses", json={"input": "Hello"})
        until(lambda: response.headers["x-request-id"] in caplog.text)
    assert response.json()["id"].startswith(response.headers["x-request-id"])
    assert response.json()["id"] not in caplog.text


def test_a_job_neither_fills_the_store_nor_reads_it(served):
    served.say("x")
    api = served.app.state.api
    parsed = served.on_loop(api.prepare("/v1/responses", {"input": "Hello"}))
    for _ in range(2):  # an item is run again after a fault of the cluster's
        response = served.on_loop(api.run(parsed, background=True))
        assert [text_of(item) for item in response["output"]] == ["x"]
    assert served.http.get(f"/v1/responses/{response['id']}").status_code == 404
    with pytest.raises(RequestError, match="previous_response_id"):
        served.on_loop(api.prepare("/v1/responses", {"input": "Hello", "previous_response_id": "resp_1"}))
