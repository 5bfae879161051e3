"""A front end that does not run the jobs answers for them just as the one that does."""

import pytest

from tests.jobs.harness import completed, create_batch, download, numbered_lines


@pytest.fixture
def other(start, head):
    return start(owner_url=head.url)


def test_jobs_batches_and_files_run_at_the_owner_alone(head, other):
    job = other.client.submit(["a", "b"], max_tokens=2)
    assert [len(result.token_ids) for result in job.results()] == [2, 2]
    batch = completed(other.openai, create_batch(other.openai, numbered_lines(3)))
    assert download(other.openai, batch.output_file_id) == download(head.openai, batch.output_file_id)
    assert (len(head.service.streams), len(other.service.streams)) == (5, 0)


def test_every_route_and_refusal_is_the_owner_s(head, other):
    described = head.http.get("/openapi.json").json()
    assert other.http.get("/openapi.json").json() == described
    calls = [
        (method, path)
        for path, methods in described["paths"].items()
        if "job" in path or "file" in path or "batch" in path
        for method in methods
    ]
    for method, path in [*calls, ("patch", "/jobs"), ("get", "/jobs/a%2Fb%20c"), ("get", "/v1/batches?limit=0")]:
        direct, forwarded = (each.http.request(method, path) for each in (head, other))
        assert (forwarded.status_code, forwarded.json()) == (direct.status_code, direct.json()), path
    head.stop()
    assert {other.http.request(method, path).status_code for method, path in calls} == {503}


def test_keys_and_limits_hold(head, other):
    for each in head, other:
        each.service.reset(server={"api_key": "key"}, limits={"body_size": 100})
    key = {"authorization": "Bearer key"}
    assert [other.http.get("/jobs", headers=headers).status_code for headers in ({}, key)] == [401, 200]
    assert other.http.post("/jobs", content=iter([b" " * 101]), headers=key).status_code == 413
