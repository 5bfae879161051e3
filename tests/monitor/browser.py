"""Headless Chromium, which can reach nothing but this machine."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

__all__ = ["chromium", "expect", "watched_page"]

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


@contextmanager
def chromium():
    if (path := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("the page's tests need chromium on PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=OFFLINE) as browser:
        yield browser


@contextmanager
def watched_page(browser, **options):
    """Fails the test on any script error, and on anything that the security policy had to block."""
    problems = []
    with browser.new_page(**options) as page:
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda said: said.text.startswith("Failed to load") or problems.append(said.text))
        yield page
    assert problems == []
