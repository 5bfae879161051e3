"""The page in headless Chromium. Tests wind its clock forward rather than wait for a poll."""

import shutil

import pytest

api = pytest.importorskip("playwright.sync_api", reason="the page's tests need playwright")
expect = api.expect

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def tab():
    if (path := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("the page's tests need chromium on PATH")
    with api.sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=OFFLINE) as browser:
        tab = browser.new_page()
        tab.clock.install()
        tab.problems = []
        tab.on("pageerror", lambda error: tab.problems.append(error))
        tab.on("console", lambda said: said.text.startswith("Failed to load") or tab.problems.append(said.text))
        yield tab


@pytest.fixture
def page(tab):
    """Fails the test on any script error, and on anything that the security policy had to block."""
    tab.problems.clear()
    yield tab
    tab.goto("about:blank")
    assert tab.problems == []


def unlock(page, label, key):
    page.get_by_label(label).fill(key)
    page.get_by_role("button", name="Unlock").click()


def choose(page, ratio):
    page.get_by_label("Ratio").select_option(ratio)
    page.get_by_role("button", name="Apply").click()


def test_it_shows_the_cluster_and_follows_it(served, page):
    page.goto(served.url)
    expect(page.locator("#workers .pill")).to_have_text(["prefill", "decode", "decode", "decode"])
    expect(page.locator("#gap_ms b")).to_have_text(["–"] * 3)  # noqa: RUF001
    served.service.pretend_traffic()
    page.clock.fast_forward(1000)
    expect(page.locator("#gap_ms b")).to_have_text(["40 ms", "150 ms", "150 ms"])
    expect(page.locator("#gap_ms .over")).to_have_count(2)
    expect(page.locator("#cache .figure")).to_have_text("25")
    expect(page.locator("#transfer")).to_contain_text("90 blocks moved by")
    assert 0 < float(page.locator("#transfer .figure").inner_text()) <= 90
    expect(page.locator("#workers tr").first.locator("td")).to_contain_text(["3", "7", "2", "250 used · 500 cached"])
    assert page.locator("#workers i").first.get_attribute("style") == "width: 25%;"


def test_a_chosen_ratio_survives_polls_and_is_applied(served, page):
    page.goto(served.url)
    expect(page.get_by_role("button", name="Apply")).to_be_disabled()
    page.get_by_label("Ratio").select_option("3:1")
    served.service.pretend_traffic()
    page.clock.fast_forward(1000)
    expect(page.locator("#cache .figure")).to_have_text("25")
    page.get_by_role("button", name="Apply").click()
    expect(page.locator("#workers .prefill")).to_have_count(3)
    choose(page, "colocated")
    expect(page.locator("#workers .colocated")).to_have_count(4)
    choose(page, "auto")
    expect(page.locator("#workers .prefill")).to_have_count(2)
    expect(page.get_by_label("Ratio")).to_have_value("auto")
    expect(page.locator("#balance")).to_contain_text("streams 0.4 · last change: ratio 2:2 -> 1:3")


def test_it_is_empty_until_given_the_key_and_asks_for_the_admin_key_when_needed(served, page):
    served.service.reset(server={"api_key": "clé", "admin_key": "admin"})
    page.goto(served.url)
    unlock(page, "API key", "wrong")
    expect(page.locator("#reason")).to_have_text("That key was not accepted.")
    expect(page.locator("main")).to_be_hidden()
    unlock(page, "API key", "clé")
    choose(page, "2:2")
    unlock(page, "Admin key", "wrong")
    expect(page.locator("#reason")).to_have_text("That is not the admin key.")
    expect(page.locator("main")).to_be_visible()
    assert served.service.config.ratio == "1:3"
    unlock(page, "Admin key", "admin")
    expect(page.locator("#workers .prefill")).to_have_count(2)
    expect(page.locator("#login")).to_be_hidden()


def test_the_servers_text_stays_text(served, page):
    markup = "<img src=x onerror=alert(1)></script>"
    served.service.reset(backend=markup, served_model_name=markup)
    page.goto(served.url)
    expect(page.locator("#model")).to_have_text(markup)
    expect(page.locator("#workers")).to_contain_text(markup)
    expect(page.locator("img")).to_have_count(0)


def test_it_says_when_the_cluster_is_unreachable_and_recovers(served, page):
    served.service.pretend_traffic()
    page.goto(served.url)
    expect(page.locator("#state")).to_have_text("serving")
    served.crash()
    try:
        page.clock.fast_forward(1000)
        expect(page.locator("#notice")).to_contain_text("unreachable")
    finally:
        served.service.reset(workers=5)
        served.start()
    page.clock.fast_forward(1000)
    expect(page.locator("#state")).to_have_text("4 of 5 workers")
    expect(page.locator("#notice")).to_be_hidden()
    expect(page.locator("#transfer .figure")).not_to_contain_text("-")  # the new router counts from zero
