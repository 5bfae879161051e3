"""The page in headless Chromium, over a scripted cluster. Tests wind its clock forward rather than wait for a poll."""

import pytest

from kvbaton.engine.errors import ConfigError
from tests.monitor.browser import chromium, expect, watched_page


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with watched_page(browser) as page:
        page.clock.install()
        yield page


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
    expect(page.locator("#workers tbody tr").first.locator("td")).to_contain_text(
        ["3", "7", "2", "250 used · 500 cached"]
    )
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
    expect(page.locator("#admin-reason")).to_have_text("That is not the admin key.")
    expect(page.locator("main")).to_be_visible()
    assert served.service.config.ratio == "1:3"
    unlock(page, "Admin key", "admin")
    expect(page.locator("#workers .prefill")).to_have_count(2)
    expect(page.get_by_role("dialog")).to_be_hidden()
    expect(page.get_by_role("button", name="Apply")).to_be_focused()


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
        expect(page.locator("#notice")).to_contain_text("unreachable: there is no connection")
    finally:
        served.service.reset(workers=5)
        served.start()
    page.clock.fast_forward(1000)
    expect(page.locator("#state")).to_have_text("degraded")
    expect(page.locator("#notice")).to_have_text("4 of 5 workers can serve.")
    expect(page.locator("#transfer .figure")).not_to_contain_text("-")  # the new router counts from zero


@pytest.mark.parametrize("way", ["button", "Escape"])
def test_a_change_that_is_abandoned_stays_so(served, page, way):
    served.service.reset(server={"admin_key": "admin"})
    page.goto(served.url)
    choose(page, "2:2")
    expect(page.get_by_label("Admin key")).to_be_focused()
    if way == "button":
        page.get_by_role("button", name="Cancel").click()
    else:
        page.keyboard.press(way)
    expect(page.get_by_label("Ratio")).to_have_value("1:3")
    choose(page, "3:1")
    unlock(page, "Admin key", "admin")
    expect(page.locator("#workers .prefill")).to_have_count(3)


def test_a_403_that_no_key_would_mend_asks_for_none(served, page):
    def from_another_site(route):
        route.fulfill(response=route.fetch(headers=route.request.headers | {"origin": "http://other.invalid"}))

    page.route("**/ratio", from_another_site)
    page.goto(served.url)
    choose(page, "2:2")
    expect(page.locator("#refusal")).to_contain_text("Could not change the ratio")
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_a_ratio_error_goes_when_it_is_no_longer_true(served, page, monkeypatch):
    async def refuse(changes):
        raise ConfigError("not now")

    page.goto(served.url)
    with monkeypatch.context() as patch:
        patch.setattr(served.service, "apply", refuse)
        choose(page, "2:2")
        expect(page.locator("#refusal")).to_have_text("Could not change the ratio: not now.")
    choose(page, "colocated")
    expect(page.locator("#workers .colocated")).to_have_count(4)
    expect(page.locator("#refusal")).to_be_empty()

    page.route("**/ratio", lambda route: route.fetch() and route.abort())  # it applies, and the answer is lost
    choose(page, "3:1")
    expect(page.locator("#workers .prefill")).to_have_count(3)
    expect(page.locator("#refusal")).to_be_empty()


def test_a_selection_outlasts_a_poll(served, page):
    page.goto(served.url)
    page.get_by_text("pid 101").select_text()
    served.service.pretend_traffic()
    page.clock.fast_forward(1000)
    expect(page.locator("#cache .figure")).to_have_text("25")
    assert page.evaluate("getSelection().toString()") == "cpu · pid 101"


# The least contrast of any visible text with what is behind it, by WCAG's formula.
LEAST_CONTRAST = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
    const linear = (byte) => (byte <= 10 ? byte / 255 / 12.92 : ((byte / 255 + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map(linear);
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
  };
  const behind = (each) => (each ? [...behind(each.parentElement), getComputedStyle(each).backgroundColor] : []);
  const hasText = (each) => [...each.childNodes].some((node) => node.data?.trim()) && each.checkVisibility();
  return Math.min(...[...document.querySelectorAll("body *")].filter(hasText).map((each) => {
    const ratio = luminance([getComputedStyle(each).color]) / luminance(behind(each));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_enough_contrast(served, page, scheme):
    served.service.reset(workers=5)
    served.service.pretend_traffic()
    page.emulate_media(color_scheme=scheme)
    page.goto(served.url)
    expect(page.locator("#gap_ms .over")).to_have_count(2)
    assert 4.5 <= page.evaluate(LEAST_CONTRAST) < 21
