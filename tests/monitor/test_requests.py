from urllib.parse import quote

import pytest

from tests.server.harness import FAIL


def find(served, any_id):
    return served.http.get(f"/requests/{quote(any_id, safe='')}")


@pytest.mark.parametrize("stream", [False, True])
def test_a_clients_id_is_kept_as_text_and_finds_the_request(served, stream):
    given = f"</b> a/b?c=%41 é' finish=forged {stream}"
    cursor = served.http.get("/logs").json()["cursor"]
    body = {"prompt": "a secret", "max_tokens": 2, "stream": stream}
    response = served.http.post("/v1/completions", json=body, headers={"X-Request-Id": given.encode()})
    assert (b"x-request-id", given.encode()) in response.headers.raw

    [line] = served.http.get("/logs", params={"after": cursor}).json()["lines"]
    assert (
        line["message"].endswith(f"request_id={given!r}") and "queue_ms=1 prefill_ms=2 handoff_ms=3" in line["message"]
    )
    record = find(served, given).json()
    assert (record["request_id"], record["outcome"], record["completion_tokens"]) == (given, "length", 2)
    assert (record["queue_ms"], record["prefill_ms"], record["handoff_ms"], record["link"]) == (1, 2, 3, "shm")
    assert record["response_id"] in response.text and find(served, record["response_id"]).json() == record
    assert served.http.get("/requests").json()["requests"][0] == record and "secret" not in str(record)


def test_a_refusal_and_a_failure_have_their_reasons(served):
    num_before = served.records.refusals["context_length"]
    refusal = served.post(prompt="x" * 5000)
    record = find(served, refusal.headers["x-request-id"]).json()
    assert (record["outcome"], record["reason"]) == ("refused", "context_length")

    served.service.script = [FAIL]
    failure = served.post(prompt="x")
    record = find(served, failure.headers["x-request-id"]).json()
    assert (failure.status_code, record["outcome"], record["reason"]) == (500, "error", "internal")
    assert served.records.refusals["context_length"] == num_before + 1


def test_an_unknown_id_is_not_found(served):
    response = find(served, "nobody")
    assert response.status_code == 404 and "'nobody'" in response.json()["error"]["message"]
