"""`model` picks an adapter in every dialect."""

import pytest

from kvbaton import Client, NotFoundError
from tests.server.harness import USER

BODIES = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 2, "n": 2},
    "/v1/chat/completions": {"messages": USER, "max_tokens": 2},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 2},
    "/v1/messages": {"messages": USER, "max_tokens": 2},
}


@pytest.fixture
def served(served):
    served.service.adapters = {"sql": "first digest", "team/Chat": "second digest"}
    return served


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(("model", "digest"), [("team/Chat", "second digest"), ("org/tiny", None), (None, None)])
def test_requests_get_the_digest_and_responses_the_name(served, path, model, digest):
    body = BODIES[path] | {"model": model}
    name = model or served.model
    assert served.http.post(path, json=body).json()["model"] == name
    assert f'"model":"{name}"' in served.http.post(path, json=body | {"stream": True}).text
    assert {stream.request.adapter for stream in served.service.streams} == {digest}


@pytest.mark.parametrize("path", BODIES)
def test_an_unknown_name_is_refused_with_those_that_are_served(served, path):
    response = served.http.post(path, json=BODIES[path] | {"model": "SQL"})
    assert response.status_code == 404
    assert "has 'org/tiny', 'sql', 'team/Chat'" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"prompt": "Hello"}),
        ("/tokenize", {"messages": USER}),
        ("/detokenize", {"tokens": [40]}),
        ("/v1/messages/count_tokens", {"messages": USER}),
    ],
)
def test_an_adapter_has_the_models_tokens(served, path, body):
    response = served.http.post(path, json=body | {"model": "sql"})
    assert (response.status_code, response.json()) == (200, served.http.post(path, json=body).json())


def test_the_list_of_models_follows_the_adapters(served):
    assert [model.id for model in served.openai.models.list()] == ["org/tiny", "sql", "team/Chat"]
    assert served.openai.models.retrieve("team/Chat").parent == "org/tiny"
    served.service.adapters = {}
    assert [model.id for model in served.openai.models.list()] == ["org/tiny"]
    assert served.http.get("/v1/models/sql").status_code == 404


def test_the_client_chooses_one(served):
    with Client(served.url) as client:
        client.generate("Hello", model="sql", max_tokens=2)
        assert served.service.last.adapter == "first digest"
        with pytest.raises(NotFoundError):
            client.generate("Hello", model="absent")
