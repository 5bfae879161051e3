"""Uploads that are repeated, cut short or wrong."""

import numpy
import pytest

from kvbaton import AuthenticationError, Client, RequestError, UnavailableError


def breaking(count):
    yield from (f"item {index}" for index in range(count))
    raise KeyboardInterrupt


def test_a_key_finds_its_job_and_runs_nothing_twice(head):
    first = head.client.submit(["a", "b"], idempotency_key="nightly", max_tokens=1)
    results = list(first.results())
    again = head.client.submit(["a", "b"], idempotency_key="nightly", max_tokens=1)
    assert again.id == first.id and list(again.results()) == results
    for items, max_tokens in ((["a", "c"], 1), (["a"], 1), (["a", "b", "c"], 1), (["a", "b"], 2)):
        with pytest.raises(RequestError, match="another idempotency key"):
            head.client.submit(items, idempotency_key="nightly", max_tokens=max_tokens)
    assert list(first.results()) == results and len(head.service.streams) == 2


def test_an_interrupted_upload_is_removed(head):
    with pytest.raises(KeyboardInterrupt):
        head.client.submit(breaking(1500))
    assert head.client.jobs() == [] and not head.service.streams


def test_an_interrupted_upload_with_a_key_says_so_and_can_be_finished(head):
    head.service.allowance = 0
    with pytest.raises(KeyboardInterrupt):
        head.client.submit(breaking(1500), idempotency_key="k")
    [job] = head.client.jobs()
    assert (job.progress().state, job.progress().total) == ("uploading", 1000) and not head.service.streams
    with pytest.raises(UnavailableError, match="uploading"):
        list(job.results())
    with pytest.raises(RequestError, match="upload"):
        job.retry()
    head.client.submit((f"item {index}" for index in range(2000)), idempotency_key="k")
    assert (job.progress().state, job.progress().total) == ("running", 2000)


def test_pieces_may_repeat_and_overlap_but_not_go_missing(head):
    path = f"/jobs/{head.http.post('/jobs', json={'settings': {'max_tokens': 1}}).json()['id']}"
    pieces = [(0, '"a"\n\n'), (0, '"a"\n\n'), (3, '"c"\n'), (1, '\n"b"\n"c"')]
    statuses = [head.http.put(f"{path}/items?start={start}", content=text).status_code for start, text in pieces]
    assert statuses == [200, 200, 400, 200]
    assert [head.http.post(f"{path}/start", json={"lines": n}).status_code for n in (5, 4, 4)] == [400, 200, 200]
    assert [result.record["line"] for result in head.client.jobs()[0].results()] == [1, 3, 4]


def test_pieces_fit_the_body_limit_and_a_longer_line_fails_alone(start):
    head = start(limits={"body_size": 400})
    items = ["x" * size for size in (150, 150, 150, 397, 398, 5000, 1)]
    errors = [result.error for result in head.client.submit(items, max_tokens=1).results()]
    assert ["limits.body_size" in str(error) for error in errors] == [False] * 4 + [True, True, False]


def test_numpy_values_are_items(head):
    [result] = head.client.submit([{"id": numpy.int64(4), "prompt": numpy.arange(3, 8)}], max_tokens=1).results()
    assert (result.id, result.usage.prompt_tokens) == (4, 5)


@pytest.mark.parametrize(
    ("items", "settings", "cause"),
    [
        ("one text", {}, "list"),
        ({"prompt": "a"}, {}, "list"),
        (["a", object()], {}, "item 1"),
        ([b'"a"\n"b"'], {}, "more than one line"),
        (["a"], {"max_token": 3}, "max_token"),
        (["a"], {"temperature": -1}, "temperature"),
        (["a"], {"prompt": "b"}, "each item"),
    ],
)
def test_a_mistake_in_the_call_leaves_no_job(head, items, settings, cause):
    with pytest.raises(RequestError, match=cause):
        head.client.submit(items, **settings)
    assert head.client.jobs() == []


def test_each_bad_item_names_its_cause(head):
    causes = {
        b"7": "an item is one",
        b"[]": "an item is one",
        b'[{"prompt": "a"}, {"prompt": "b"}]': "own line",
        b"{}": "either `prompt` or `messages`",
        b'{"prompt": "a", "Prompt": "b"}': "letter case",
        b'{"prompt": "a", "label": 1}': "label",
        b'{"prompt": "a", "model": "another"}': "not served here",
        b'{"prompt": "a", "temperature": NaN}': "JSON",
        b'{"prompt": "\\ud800"}': "JSON",
        b'{"prompt": "caf\xe9"}': "UTF-8",
        b'{"prompt": [5], "system": "s"}': "one text",
        b'{"messages": 3, "system": "s"}': "messages",
        b'{"messages": [{"role": []}], "system": 3}': "messages",
        b'{"url": "/v1/embeddings", "body": {"input": "a"}}': "`url`",
        b'{"method": "GET", "body": {"prompt": "a"}}': "POST",
        b'{"body": []}': "`body`",
        b'{"id": ' + b"[" * 99 + b"]" * 99 + b"}": "json_depth",
        b"[" * 100_000: "JSON",
    }
    results = list(head.client.submit(list(causes), max_tokens=1).results())
    assert [
        (r.index, r.error) for r, cause in zip(results, causes.values(), strict=True) if cause not in str(r.error)
    ] == []


def test_no_input_gives_a_server_error(head):
    job = head.client.submit(["a"], max_tokens=1)
    bodies = [b"", b"\xff\x00", b"[]", b'{"lines": 1e99}', b'{"lines": 99999999999999999999}', b'{"settings": 1}']
    bodies += [
        b'{"idempotency_key": "\\u0000", "system": "\\u0000"}',
        b"1\n" * 20_000,
        b'{"id": 1' + b"0" * 5000 + b"}",
    ]
    calls = [("POST", "/jobs")]
    for job_id in (job.id, "job-" + "0" * 16, "%00", "%2e%2e", "x" * 5000):
        calls += [("POST", f"/jobs/{job_id}/{action}") for action in ("start", "cancel", "retry")]
        for number in ("0", "-1", "x", str(2**53), "9" * 30):
            calls += [("PUT", f"/jobs/{job_id}/items?start={number}")]
            assert head.http.get(f"/jobs/{job_id}/results?cursor={number}").status_code < 500
    for method, path in calls:
        for body in bodies if job.id in path or path == "/jobs" else [b'{"lines": 0}']:
            assert head.http.request(method, path, content=body).status_code < 500, (path, body[:50])


def test_jobs_need_the_api_key_but_not_the_admin_key(start):
    head = start(server={"api_key": "user", "admin_key": "admin"})
    with pytest.raises(AuthenticationError):
        head.client.jobs()
    with Client(head.url, "user") as client:
        client.submit(["a"], max_tokens=1).delete()
        assert client.jobs() == []
