import logging

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvbaton.cluster.head.logs import MAX_CHARACTERS, MAX_LINES, LineHandler, LogRing


def scrape(served):
    families = text_string_to_metric_families(served.http.get("/metrics").text)
    return {(s.name, *(s.labels[key] for key in sorted(s.labels))): s.value for f in families for s in f.samples}


def test_metrics_follow_the_status(served):
    assert scrape(served)["kvbaton_requests_total",] == 0
    served.service.pretend_traffic()
    metrics = scrape(served)
    assert metrics["kvbaton_requests_total",] == 12
    assert metrics["kvbaton_worker_requests", "waiting", "0"] == 7
    assert metrics["kvbaton_worker_blocks", "used", "0"] == 250
    assert metrics["kvbaton_worker_preemptions_total", "0"] == 2
    assert metrics["kvbaton_worker_info", "cpu", "127.0.0.1", "prefill", "0"] == 1
    assert metrics["kvbaton_worker_tier_blocks", "disk", "0"] == 40
    assert metrics["kvbaton_worker_tier_moves_total", "loaded", "disk", "0"] == 9
    assert metrics["kvbaton_load_workers", "prefill"] == 2.5
    buckets = [metrics["kvbaton_token_gap_seconds_bucket", bound] for bound in ("0.01", "0.02", "0.1", "+Inf")]
    assert buckets == [0, 1, 2, 3]
    assert metrics["kvbaton_token_gap_seconds_sum",] == pytest.approx(0.21)


def test_metrics_before_any_worker_has_joined(served):
    served.service.router.workers.clear()
    served.service.ready = False
    assert scrape(served)["kvbaton_ready",] == 0


def test_a_label_cannot_add_a_metric(served):
    backend = 'x"} 1\nforged 1\\'
    served.service.reset(backend=backend)
    assert ("kvbaton_worker_info", backend, "127.0.0.1", "prefill", "0") in scrape(served)


def test_only_the_empty_page_is_open(served):
    served.service.reset(server={"api_key": "key"})
    for path in ("/metrics", "/logs", "/requests"):
        assert served.http.get(path).status_code == 401
        assert served.http.get(path, headers={"authorization": "Bearer key"}).status_code == 200
    page = served.http.get("/")
    assert page.status_code == served.http.head("/").status_code == 200
    assert served.model not in page.text
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy


def test_logs_have_a_request_once_and_without_its_prompt(served):
    cursor = served.http.get("/logs").json()["cursor"]
    request_id = served.post(model=served.model, prompt="a secret", max_tokens=2).json()["id"]
    excerpt = served.http.get("/logs", params={"after": cursor}).json()
    [line] = excerpt["lines"]
    assert request_id in line["message"] and "secret" not in line["message"]
    assert served.http.get("/logs", params={"after": excerpt["cursor"]}).json()["lines"] == []


def test_the_ring_is_bounded_and_counts_what_a_reader_missed():
    ring = LogRing()
    cursor = ring.read("").cursor
    for number in range(MAX_LINES + 2):
        LineHandler(ring.add).handle(logging.makeLogRecord({"msg": str(number), "levelname": "INFO"}))
    LineHandler(ring.add).handle(logging.makeLogRecord({"msg": "x" * 100_000, "levelname": "INFO"}))
    excerpt = ring.read(cursor)
    assert (excerpt.missed, len(excerpt.lines), excerpt.lines[0].message) == (3, MAX_LINES, "3")
    assert len(excerpt.lines[-1].message) == MAX_CHARACTERS


def test_a_cursor_from_before_a_restart_reads_from_the_start():
    old, new = LogRing(), LogRing()
    for ring in (old, old, new):
        LineHandler(ring.add).handle(logging.makeLogRecord({"msg": "line", "levelname": "INFO"}))
    for cursor in (old.read("").cursor, "nonsense", new.read("").cursor + "²"):
        assert len(new.read(cursor).lines) == 1
