"""Restarts, shared folders, changed models, full disks and the stored format."""

import dataclasses
import shutil
import sqlite3
import stat
from contextlib import closing, suppress
from pathlib import Path

import pytest

from kvbaton import Client, RequestError, UnavailableError
from tests.jobs.harness import WINDOW, create_batch, numbered_lines
from tests.server.harness import until

PROMPTS = [f"item {index}" for index in range(40)]


def half_done(head):
    head.service.allowance = 20
    job = head.client.submit(PROMPTS, max_tokens=1)
    until(lambda: job.progress().succeeded == 20 and len(head.service.in_flight) == WINDOW)
    return job


def seeds(head):
    return dict(zip(head.prompts(), (stream.request.sampling.seed for stream in head.service.streams), strict=True))


def test_the_folder_is_made_with_the_first_job_and_is_private(start, tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_data_dir", lambda name: tmp_path / "data" / name)
    head = start(state_dir=None)
    assert head.client.jobs() == [] and not (tmp_path / "data").exists()
    head.client.submit(["a"])
    assert stat.S_IMODE((tmp_path / "data/kvbaton/jobs").stat().st_mode) == 0o700


def test_a_state_dir_that_cannot_be_used_stops_only_jobs(start, tmp_path):
    (tmp_path / "state").write_text("a file")
    head = start()
    assert head.client.generate("Hi", max_tokens=1).finish_reason
    with pytest.raises(UnavailableError, match="state_dir"):
        head.client.submit(["a"])


def test_a_job_goes_on_unasked_after_a_restart_and_its_reader_follows(start):
    first = start()
    job_id = half_done(first).id
    with Client(first.url) as client:
        results = client.job(job_id).results(ordered=False)
        indexes = [next(results).index]
        first.stop()
        second = start(port=first.port)
        until(lambda: len(second.service.streams) == 20)
        assert sorted(indexes + [result.index for result in results]) == list(range(40))
    assert len(seeds(first).items() & seeds(second).items()) == WINDOW  # those cut off have the seeds that they had


def test_of_two_clusters_one_runs_a_job_and_the_other_takes_over(start):
    first = start()
    job_id = half_done(first).id
    second = start()
    job = second.client.job(job_id)
    assert len(list(second.client.submit(["its own"], max_tokens=1).results())) == 1
    assert (job.progress().state, second.prompts()) == ("running", ["its own"])
    first.stop()
    assert [result.error for result in job.results()] == [None] * 40
    assert len(second.service.streams) == 21


def test_a_job_can_be_cancelled_through_another_cluster(start, tiny):
    first = start()
    job_id = half_done(first).id
    job = start(dataclasses.replace(tiny[0], folder=None, revision="abc")).client.job(job_id)
    assert job.progress().state == "running"
    job.cancel()
    until(lambda: not first.service.in_flight)


def test_another_revision_pauses_a_job(start, tiny):
    old, new = (dataclasses.replace(tiny[0], name="org/tiny", folder=None, revision=name) for name in ("abc", "def"))
    first = start(old)
    job_id = half_done(first).id
    first.stop()
    second = start(new)
    job, results = second.client.job(job_id), []
    with pytest.raises(UnavailableError, match=r"paused.*org/tiny@abc.*org/tiny@def"):
        results.extend(job.results(ordered=False))
    assert len(results) == 20 and not second.service.streams
    start(old)
    until(lambda: job.progress().state == "done")


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer_config.json"])
def test_changed_files_pause_a_job_until_they_are_put_back(start, tiny, tmp_path, file):
    checkpoint = dataclasses.replace(tiny[0], folder=str(shutil.copytree(tiny[0].folder, tmp_path / "model")))
    first, idle = start(checkpoint), start(checkpoint, state_dir=tmp_path / "other")
    job_ids = {tmp_path / "state": half_done(first).id}
    path = tmp_path / "model" / file
    original = path.read_bytes()
    path.write_bytes(original[:-1] + bytes([original[-1] ^ 1]))
    job_ids[tmp_path / "other"] = half_done(idle).id  # on the model that it loaded, whose files are gone
    first.stop()
    idle.stop()
    for state_dir, job_id in job_ids.items():
        head = start(checkpoint, state_dir=state_dir)
        progress = head.client.job(job_id).progress()
        assert progress.state == "paused" and "have changed" in progress.reason and not head.service.streams
    path.write_bytes(original)
    assert len(list(start(checkpoint).client.job(job_ids[tmp_path / "state"]).results())) == 40


def test_a_full_disk_pauses_a_job_and_loses_nothing(small_disk, start):
    head = start(state_dir=small_disk)
    spare = head.client.submit([])
    job = half_done(head)
    with suppress(OSError):
        (small_disk / "filler").write_bytes(bytes(2 << 20))
    head.service.allowance = float("inf")
    until(lambda: job.progress().state == "paused" and not head.service.in_flight)
    assert "is full" in job.progress().reason
    results = []
    with pytest.raises(UnavailableError, match="is full"):
        results.extend(job.results(ordered=False))
    with pytest.raises(UnavailableError, match="is full"):
        head.client.submit(["more"])
    assert len(results) == 20 and len(head.service.streams) == 20 + WINDOW
    spare.delete()
    (small_disk / "filler").unlink()
    until(lambda: job.progress().state == "done")
    assert [result.error for result in job.results()] == [None] * 40 and len(head.service.streams) == 40
    assert [listed.id for listed in head.client.jobs()] == [job.id]


def test_on_a_full_disk_a_submit_is_refused_once_and_a_job_can_be_cancelled(small_disk, start):
    head = start(state_dir=small_disk)
    job = half_done(head)
    batch = create_batch(head.openai, numbered_lines(3))
    with suppress(OSError):
        (small_disk / "filler").write_bytes(bytes(2 << 20))
    stored = sorted(small_disk.rglob("*.sqlite"))
    with Client(head.url, retry_s=3600) as patient, pytest.raises(UnavailableError, match="is full"):
        patient.submit(["more"])
    assert sorted(small_disk.rglob("*.sqlite")) == stored
    job.cancel()
    assert job.progress().state == "cancelled"
    assert head.openai.batches.cancel(batch.id).status in ("cancelling", "cancelled")


def restore_version_1(tmp_path, job_id="job-0123456789abcdef"):
    path = tmp_path / f"state/jobs/{job_id}.sqlite"
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as db:
        db.executescript(Path(__file__).with_name("version_1.sql").read_text())
    return path


def test_a_job_in_format_1_opens_and_goes_on(start, tiny, tmp_path):
    job_id = restore_version_1(tmp_path).stem
    head = start(dataclasses.replace(tiny[0], name="org/tiny", folder=None, revision="abc"))
    done, broken, left = head.client.job(job_id).results()
    assert (done.id, done.text, done.usage.completion_tokens, done.finish_reason) == ("done", "Hi", 2, "length")
    assert (broken.record["line"], type(broken.error)) == (3, RequestError)
    assert (left.id, left.error, left.usage.completion_tokens) == ("left", None, 2)
    [prompt] = head.prompts()
    assert "Be brief" in prompt and "Bye" in prompt and head.service.last.sampling.seed == 1002


def test_a_newer_or_damaged_file_is_refused_and_harms_no_other_job(start, tmp_path):
    newer, damaged = (restore_version_1(tmp_path, "job-" + digit * 16) for digit in "12")
    with closing(sqlite3.connect(newer)) as db:
        db.execute("PRAGMA user_version = 2")
    content = newer.read_bytes()
    damaged.write_bytes(b"not a database" * 100)
    head = start()
    assert len(list(head.client.submit(["a"], max_tokens=1).results())) == 1
    assert [job.progress().state for job in head.client.jobs()] == ["unreadable", "unreadable", "done"]
    with pytest.raises(RequestError, match=r"format 2.*upgrade"):
        head.client.job(newer.stem).retry()
    with pytest.raises(RequestError, match="damaged"):
        list(head.client.job(damaged.stem).results())
    head.client.job(damaged.stem).delete()
    assert newer.read_bytes() == content and not damaged.exists()
