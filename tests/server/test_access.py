"""Keys, origins, and what the log may hold."""

import logging

import pytest

from tests.server.harness import USER, until


def bearer(key):
    return {"Authorization": f"Bearer {key}".encode()}


def test_the_api_key_guards_every_route_but_two(served):
    served.service.reset(server={"api_key": "clé"})
    paths = [path.replace("{name}", served.model) for path in served.app.openapi()["paths"] if path != "/health"]
    for path in [*paths, "/openapi.json", "/a-later-route", "/health/"]:
        for method, headers in ("GET", {}), ("POST", bearer("wrong")):
            response = served.http.request(method, path, headers=headers)
            assert (response.status_code, response.json()["error"]["type"]) == (401, "authentication_error")
    assert served.http.get("/health").status_code == 200
    assert served.http.get("/").status_code != 401
    assert served.http.post("/").status_code == 401
    assert served.http.post("/ratio", json={"ratio": "3:1"}, headers=bearer("clé")).status_code == 200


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
