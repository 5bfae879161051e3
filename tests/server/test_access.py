"""Keys, origins, and what the log may hold."""

import logging

import pytest

from kvbaton.engine.model.checkpoint import open_checkpoint
from kvbaton.server.app import create_app
from tests.checkpoints import tiny_checkpoint
from tests.server.harness import USER, Served, until

PAGE = {"Origin": "https://chat.example"}
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-api-key"}


def bearer(key):
    return {"Authorization": f"Bearer {key}".encode()}


def test_the_api_key_guards_every_route_but_two(served):
    served.service.reset(server={"api_key": "clé"})
    paths = [path.replace("{name}", served.model) for path in served.app.openapi()["paths"] if path != "/health"]
    for path in [*paths, "/openapi.json", "/a-later-route", "/health/"]:
        for method, headers in ("GET", {}), ("POST", bearer("wrong")), ("POST", {"x-api-key": "wrong"}):
            response = served.http.request(method, path, headers=headers)
            assert (response.status_code, response.json()["error"]["type"]) == (401, "authentication_error")
    assert served.http.get("/health").status_code == 200
    assert served.http.get("/").status_code != 401
    assert served.http.post("/").status_code == 401
    assert served.http.post("/ratio", json={"ratio": "3:1"}, headers=bearer("clé")).status_code == 200


def test_a_key_may_come_as_x_api_key(served):
    served.service.reset(server={"api_key": "user", "admin_key": "admin"})
    assert served.http.get("/status", headers={"x-api-key": "user"} | bearer("another")).status_code == 200
    assert served.http.get("/status", headers={"x-api-key": "another"} | bearer("user")).status_code == 200
    for key, status in ("user", 403), ("admin", 200):
        assert served.http.post("/ratio", json={"ratio": "3:1"}, headers={"x-api-key": key}).status_code == status


@pytest.mark.parametrize("api_key", ["user", None])
def test_changes_need_the_admin_key(served, api_key):
    served.service.reset(server={"api_key": api_key, "admin_key": "admin"})
    for path in "/ratio", "/apply":
        assert served.http.post(path, json={"ratio": "3:1"}, headers=bearer("user")).status_code == 403
    for key in "user", "admin":
        assert served.http.get("/status", headers=bearer(key)).json()["ratio"] is None
    assert served.http.post("/apply", json={"ratio": "3:1"}, headers=bearer("admin")).json()["ratio"] == "3:1"


@pytest.mark.parametrize(
    ("server", "headers", "status"),
    [
        ({}, {"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({}, {"Host": "[::1]:1"}, 200),
        ({}, {"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({}, {"Origin": "https://other.example"}, 403),
        ({}, {"Origin": "null"}, 403),
        ({}, {"Host": "rebound.example:1", "Origin": "http://rebound.example:1"}, 403),
        ({}, {"Host": "127.0.0.1.rebound.example"}, 403),
        ({}, {"Host": "["}, 403),
        ({"allow_keyless": True}, {"Host": "head:1"}, 200),
        ({"allow_keyless": True}, {"Host": "rebound.example"}, 403),
        ({"api_key": "key"}, {"Host": "llm.example", **bearer("key")}, 200),
    ],
)
def test_a_keyless_cluster_answers_no_other_origin(served, server, headers, status):
    served.service.reset(server=server)
    assert served.http.post("/ratio", content='{"ratio": "3:1"}', headers=headers).status_code == status
    assert served.service.config.ratio == ("3:1" if status == 200 else None)


@pytest.fixture(scope="module")
def serve_with(tmp_path_factory):
    """Restarts one server with other `server` settings, since `cors_origins` is read at the start."""
    served = Served(*open_checkpoint(str(tiny_checkpoint(tmp_path_factory.mktemp("model")))))

    def restart(**server):
        served.crash()
        served.service.reset(server=server)
        served.app = create_app(served.service, served.records, served.checkpoint, served.tokenizer, created=0)
        served.start()
        return served

    yield restart
    served.crash()


def test_a_listed_origin_can_read_answers_streams_and_refusals(serve_with):
    http = serve_with(api_key="key", cors_origins=["https://Chat.example/"]).http
    preflight = http.options("/v1/messages", headers=PAGE | PREFLIGHT)
    assert preflight.headers["access-control-allow-headers"] == "authorization, x-api-key"
    body = {"messages": USER, "max_tokens": 2}
    responses = [
        preflight,
        http.post("/v1/messages", json=body, headers=PAGE | bearer("key")),
        http.post("/v1/messages", json=body | {"stream": True}, headers=PAGE | bearer("key")),
        http.post("/v1/messages", json={}, headers=PAGE | bearer("key")),
        http.get("/nowhere", headers=PAGE | bearer("key")),
        http.post("/v1/messages", json=body, headers=PAGE),
    ]
    assert [response.status_code for response in responses] == [200, 200, 200, 400, 404, 401]
    assert {response.headers["access-control-allow-origin"] for response in responses} == {PAGE["Origin"]}
    assert "X-Request-Id" in responses[-1].headers["access-control-expose-headers"]
    assert http.options("/v1/messages", headers=PAGE).status_code == 401  # not a preflight


@pytest.mark.parametrize(
    ("origins", "welcome"), [([], []), (["https://chat.example"], ["https://chat.example"]), ("*", None)]
)
def test_a_keyless_cluster_answers_the_listed_origins_alone(serve_with, origins, welcome):
    http = serve_with(cors_origins=origins).http
    for origin in "https://chat.example", "http://chat.example", "https://chat.example.org", "null":
        is_welcome = welcome is None or origin in welcome
        response = http.get("/status", headers={"Origin": origin})
        assert response.status_code == (200 if is_welcome else 403)
        assert ("access-control-allow-origin" in response.headers) == is_welcome
        assert http.options("/status", headers={"Origin": origin} | PREFLIGHT).is_success == is_welcome
    assert http.get("/status", headers=PAGE | {"Host": "rebound.example"}).status_code == 403
    assert ("vary" in http.get("/status").headers) == bool(origins)


def test_the_log_has_ids_and_no_text(served, caplog):
    served.say("private")
    with caplog.at_level(logging.INFO, "kvbaton"):
        answered = served.post(messages=[{"role": "user", "content": "private"}])
        refused = served.post(messages=USER, private=1)
        until(lambda: len(caplog.messages) == 2)
    assert caplog.messages[0].startswith(f"{answered.json()['id']} finish=stop prompt_tokens=")
    assert caplog.messages[1].startswith(f"{refused.headers['x-request-id']} status=400")
    assert answered.headers["x-request-id"] == answered.json()["id"]
    assert "private" not in caplog.text
