"""A dialect that is nothing like OpenAI's needs only its own definition and an entry in the table."""

import json

import pytest

from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.server.dialects.dialect import Dialect, Parsed
from kvbaton.server.dialects.table import DIALECTS
from kvbaton.server.generation import GenerationOptions
from kvbaton.server.json_body import Closed, parse_object, validate
from kvbaton.text.conversation import Conversation, Turn
from tests.checkpoints import tiny_checkpoint
from tests.server.harness import FAIL, USER, Served


class Question(Closed):
    ask: str
    live: bool = False


class Reply:
    id = response_id = "reply-1"

    def __init__(self, streamed):
        self.streamed = streamed

    def response(self, choices, progress):
        return {"reply": choices[0].text, "length": progress.usage().num_output_tokens}

    def events(self, index, delta, progress):
        return f"event: text\ndata: {delta.text}\n\n".encode() if delta.text else b""

    def closing_events(self, progress):
        return f"event: end\ndata: {progress.trace(0).link}\n\n".encode()

    def error_events(self, error):
        return f"event: fault\ndata: {error.status}\n\n".encode()


def parse(raw, preprocessor, max_model_len):
    question = validate(parse_object(raw, preprocessor.limits.json_depth), Question)
    conversation = Conversation([Turn("user", question.ask)])
    generation = preprocessor.from_conversation(conversation, GenerationOptions(seed=1), max_model_len)
    return Parsed(generation, Reply(question.live))


@pytest.fixture
def served(tmp_path, monkeypatch):
    monkeypatch.setitem(
        DIALECTS, "/ask", Dialect("/ask", "ask", Question, parse, lambda error: {"fault": error.status})
    )
    served = Served(*open_checkpoint(str(tiny_checkpoint(tmp_path))))
    yield served
    served.crash()


def test_it_has_its_own_response_and_events_over_the_same_request(served):
    served.say("xy")
    whole = served.http.post("/ask", json={"ask": "Hello"})
    assert (whole.json(), whole.headers["x-request-id"]) == ({"reply": "xy", "length": 3}, "reply-1")
    events = served.http.post("/ask", json={"ask": "Hello", "live": True}).text
    assert events == "event: text\ndata: x\n\nevent: text\ndata: y\n\nevent: end\ndata: shm\n\n"
    served.post(messages=USER, seed=1)
    assert [stream.request for stream in served.service.streams] == [served.service.last] * 3
    assert '"title": "Question"' in json.dumps(served.http.get("/openapi.json").json()["paths"]["/ask"])


def test_it_shapes_its_errors_whichever_layer_finds_them(served):
    assert served.http.post("/ask", json={"prompt": "x"}).json() == {"fault": 400}
    assert served.http.get("/ask").json() == {"fault": 405}
    served.service.script = [*served.ids("x"), FAIL]
    assert served.http.post("/ask", json={"ask": "x"}).json() == {"fault": 500}
    events = served.http.post("/ask", json={"ask": "x", "live": True}).text
    assert events == "event: text\ndata: x\n\nevent: fault\ndata: 500\n\n"
    served.service.reset(server={"api_key": "key"})
    assert served.http.post("/ask", json={"ask": "x"}).json() == {"fault": 401}
    assert served.post(prompt="x").json()["error"]["code"] == "AuthenticationError"
