"""A job may use adapters, and never gets answers from two contents under one name."""

import pytest

from kvbaton import UnavailableError
from kvbaton.cli import main
from tests.jobs.harness import WINDOW, batch_line, completed, create_batch, download, records
from tests.server.harness import until

ITEMS = [f"item {index}" for index in range(3 * WINDOW)]


def adapters_run(head):
    return {stream.request.adapter for stream in head.service.streams}


def test_items_choose_their_adapters(head, tmp_path):
    head.service.adapters = {"a": "A", "b": "B"}
    lines = ['"first"', '{"prompt": "second", "model": "b"}', '{"prompt": "third", "model": "absent"}']
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    flags = ["--model", "a", "--max-tokens", "1", "-o", str(tmp_path / "out.jsonl"), "--url", head.url]
    main(["submit", str(tmp_path / "in.jsonl"), *flags])
    first, second, third = records(tmp_path / "out.jsonl")
    assert [record["response"]["body"]["model"] for record in (first, second)] == ["a", "b"]
    assert "'absent' is not served" in third["error"]["message"]
    assert adapters_run(head) == {"A", "B"}


@pytest.mark.parametrize(("served", "reason"), [({"a": "other"}, "'a' has changed"), ({}, "does not serve")])
def test_a_resumed_job_waits_for_the_content_that_it_began_with(start, served, reason):
    first = start(allowance=2)
    first.service.adapters = {"a": "A", "unused": "U"}
    job = first.client.submit(ITEMS, model="a", max_tokens=1)
    until(lambda: job.progress().succeeded == 2)
    first.stop()

    second = start()
    second.service.adapters = served
    job = second.client.job(job.id)
    with pytest.raises(UnavailableError, match=reason):
        list(job.results())
    assert not second.service.streams

    second.service.adapters = {"a": "A"}
    assert [result.error for result in job.results()] == [None] * len(ITEMS)
    assert adapters_run(second) == {"A"}


@pytest.mark.parametrize("served", [{"a": "other"}, {}], ids=["replaced", "removed"])
def test_a_running_batch_finishes_what_it_has_started_and_pauses(start, served):
    head = start(allowance=0)
    head.service.adapters = {"a": "A"}
    batch = create_batch(head.openai, [batch_line(item, prompt=item, model="a", max_tokens=1) for item in ITEMS])
    until(lambda: len(head.service.in_flight) == WINDOW)
    head.service.adapters = served
    head.service.allowance = float("inf")
    job = head.client.job(batch.id)
    until(lambda: job.progress().state == "paused")
    assert (job.progress().succeeded, job.progress().failed) == (WINDOW, 0)

    head.service.adapters = {"a": "A"}
    lines = download(head.openai, completed(head.openai, batch).output_file_id)
    assert [line["response"]["body"]["model"] for line in lines] == ["a"] * len(ITEMS)
    assert adapters_run(head) == {"A"}


def test_an_item_that_the_cluster_has_not_let_in_goes_back_to_the_queue(head):
    head.service.adapters = {"a": "A"}
    head.service.refusals = [UnavailableError("not now")] * 1000
    job = head.client.submit(ITEMS[:1], model="a", max_tokens=1)
    until(lambda: head.service.num_opens)
    head.service.adapters = {}
    until(lambda: job.progress().state == "paused")

    head.service.refusals = []
    head.service.adapters = {"a": "A"}
    assert [result.error for result in job.results()] == [None]
