"""The page over a real cluster, on a desk and on a phone at once."""

import psutil
import pytest

from kvbaton import Cluster
from tests.checkpoints import tiny_checkpoint
from tests.cluster.conftest import EXACT, at_rest, tokens
from tests.monitor.browser import chromium, expect, watched_page

MARKUP = "<img/src=x/onerror=alert(1)></script>" + "W" * 80
PATIENCE_MS = 60_000


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("model") / "<img src=x onerror=alert(1)>").mkdir()
    settings = {
        "model": tiny_checkpoint(folder, max_position_embeddings=65536),
        "served_model_name": MARKUP,
        "device": "cpu",
        "local_prefill": "never",
        "kv": {"memory": "64MiB"},
        "timeouts": {"silence_s": 60},
        "state_dir": tmp_path_factory.mktemp("state"),
    }
    with Cluster.start(**settings) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def pages(browser, cluster):
    """Afterwards neither may have run any markup, or be wider than its screen."""
    at_rest(cluster.client, 2)
    with watched_page(browser) as desk, watched_page(browser, viewport={"width": 360, "height": 700}) as phone:
        for page in (desk, phone):
            page.goto(cluster.url)
        expect_state((desk, phone), "serving")
        yield desk, phone
        for page in (desk, phone):
            expect(page.locator("img")).to_have_count(0)
            assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
            for pool in page.locator("#workers .bar").all():
                box = pool.bounding_box()
                assert 0 <= box["x"] < box["x"] + box["width"] <= page.viewport_size["width"]


def expect_state(pages, state):
    for page in pages:
        expect(page.get_by_role("status")).to_have_text(state, timeout=PATIENCE_MS)


def test_a_prompt_shows_its_route_and_keeps_the_focus(pages):
    for page in pages:
        page.get_by_label("Prompt").fill(MARKUP)
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#answer")).to_contain_text("worker 0 → 1", timeout=PATIENCE_MS)
        expect(page.locator("#answer")).to_contain_text("prefill")
        expect(page.get_by_role("button", name="Send")).to_be_focused()


def test_an_answer_stays_text(pages):
    def forcing_markup(route):
        body = route.request.post_data_json | {"structured_outputs": {"choice": [MARKUP]}}
        route.continue_(post_data=body)

    for page in pages:
        page.route("**/chat/completions", forcing_markup)
        page.get_by_label("Prompt").fill("Hello")
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#answer .text")).to_have_text(MARKUP, timeout=PATIENCE_MS)


def test_requests_are_listed_and_looked_up(cluster, pages):
    for page in pages:
        page.request.get(f"{cluster.url}/{MARKUP}")
        page.request.post(f"{cluster.url}/v1/completions", data={"prompt": "x"}, headers={"x-request-id": MARKUP})
        expect(page.locator("#requests")).to_contain_text(f"/v1/completions · {MARKUP}")
        expect(page.locator("#requests")).to_contain_text(f"/{MARKUP[:50]}")
        for looked_up, shown in ((MARKUP, "1 in,"), (f"{MARKUP}?", f"has the id '{MARKUP}?'")):
            page.get_by_label("Request id").fill(looked_up)
            page.get_by_role("button", name="Look up").click()
            expect(page.locator("#found")).to_contain_text(shown)


def test_a_job_shows_its_progress_and_can_be_cancelled(cluster, pages):
    for page in pages:
        job = cluster.client.submit([{"prompt": "x", "max_tokens": 1}, "y"], max_tokens=60_000, **EXACT)
        row = page.locator("#jobs tr", has_text=job.id)
        expect(row).to_contain_text("1 of 2", timeout=PATIENCE_MS)
        expect(row).to_contain_text("<img src=x onerror=alert(1)>")
        row.get_by_role("button").click()
        expect(row.locator(".pill")).to_have_text("cancelled")
        assert job.progress().state == "cancelled"


def test_a_frozen_worker_a_total_outage_and_a_lost_worker(cluster, pages):
    first, second = (psutil.Process(worker["pid"]) for worker in cluster.client.status()["workers"])
    first.suspend()
    expect_state(pages, "degraded")
    second.suspend()
    expect_state(pages, "down")
    for page in pages:
        expect(page.locator("#workers .pill")).to_have_text(["prefill, silent", "decode, silent"])
        expect(page.get_by_role("alert").first).to_contain_text("No worker can serve")
    second.resume()
    first.kill()
    for page in pages:
        expect(page.locator("#events")).to_contain_text("worker 0 is out: its connection closed · 0 requests replayed")
    expect_state(pages, "serving")


def test_a_drain(cluster, pages):
    """This ends the cluster."""
    stream = cluster.client.stream(tokens(1, 10), max_tokens=60_000, **EXACT)
    next(stream)
    psutil.Process(cluster._daemon.pid).terminate()
    expect_state(pages, "draining")
    stream.close()
    expect_state(pages, "unreachable")
