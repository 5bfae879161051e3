"""Heavy requests at the front end: each is refused with its limit, or its work is done once."""

import json
import socket
import threading

import pytest

from kvbaton.engine.sampling.grammar import Grammars
from kvbaton.server.preprocessor import Preprocessor
from tests.server.harness import USER, until


def with_schema(schema, **fields):
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return {"messages": USER, "max_tokens": 2, "response_format": response_format} | fields


def optional(count):
    return {"type": "object", "properties": {f"p{number}": {"type": "null"} for number in range(count)}}


REFUSED = {
    "pattern": (lambda: with_schema({"type": "string", "pattern": "a" * 1_000_000}), "limit of 16384"),
    "const": (lambda: with_schema({"const": "a" * 1_000_000}), "limit of 16384"),
    "enum": (lambda: with_schema({"enum": [f"{n:0200}" for n in range(6000)]}), "limit of 1048576"),
    "optional": (lambda: with_schema(optional(1500)), "optional properties in a row, over the limit of 490"),
    "keys": (lambda: {"messages": USER, "metadata": dict.fromkeys(range(300_001), 1)}, "more than 300000 keys"),
    "values": (lambda: {"prompt": [5] * 2_000_002}, "more than 2000000 values"),
    "messages": (lambda: {"messages": USER * 1025}, "there are 1025 messages"),
    "logprobs": (lambda: {"prompt": [5] * 900, "echo": True, "logprobs": 5, "n": 128}, "limit of 500000"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_with_the_limit_before_any_work(served, name):
    body, limit = REFUSED[name]
    response = served.post(**body())
    assert response.status_code == 400 and limit in response.json()["error"]["message"]
    assert not served.service.streams


def test_the_most_optional_properties_have_a_first_mask(served):
    assert served.post(**with_schema(optional(490))).json()["choices"][0]["finish_reason"] in ("stop", "length")


def test_marks_inside_strings_count_against_no_limit(served):
    assert served.post(prompt="x", max_tokens=1, user='\\":,[' * 400_000).status_code == 200


def test_equal_grammars_are_checked_once_and_shared_without_their_descriptions(served, monkeypatch):
    checked, check = [], Grammars.check
    monkeypatch.setattr(
        Grammars, "check", lambda grammars, grammar: checked.append(grammar) or check(grammars, grammar)
    )
    for letter in "ab":
        schema = {"properties": {"description": {"enum": ["once"]}}, "description": letter * 1_000_000}
        assert served.post(**with_schema(schema, n=4)).status_code == 200
    [grammar] = checked
    assert len(grammar) < 1000 and "description" in grammar  # the property
    assert all(stream.request.sampling.grammar is grammar for stream in served.service.streams)


def test_a_prompt_is_scored_once_for_all_its_choices(served):
    choices = served.post(prompt=["abc", "defg"], max_tokens=1, echo=True, logprobs=2, n=3).json()["choices"]
    assert [stream.request.score_prompt for stream in served.service.streams] == [True, False, False] * 2
    assert [choice["text"][:3] for choice in choices] == ["abc"] * 3 + ["def"] * 3
    assert len({tuple(choice["logprobs"]["token_logprobs"][:3]) for choice in choices}) == 2


def test_a_large_body_whose_client_has_left_is_not_parsed(served, monkeypatch):
    may_go_on, parsed, parse = threading.Event(), [], Preprocessor.from_conversation

    def held(*arguments, **options):
        parsed.append(None)
        may_go_on.wait(30)
        return parse(*arguments, **options)

    monkeypatch.setattr(Preprocessor, "from_conversation", held)
    fields = {"messages": USER, "max_tokens": 1, "user": "x" * 600_000}
    body = json.dumps(fields).encode()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n" % len(body)
    for _ in range(4):
        with socket.create_connection(("127.0.0.1", served.port)) as connection:
            connection.sendall(head + body)
            until(lambda: parsed)
            served.http.get("/health")
    until(lambda: not served._server.server_state.tasks)
    may_go_on.set()
    assert served.post(**fields).status_code == 200
    assert len(parsed) == 2 and len(served.service.streams) == 1
