"""A real headless Chromium, for tests of pages."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, Page, sync_playwright

PHONE = {"width": 360, "height": 667}
DESKTOP = {"width": 1280, "height": 800}
FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    # Names under .test lead to loopback and all others lead nowhere, so no page can reach outside.
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextmanager
def chromium() -> Iterator[Browser]:
    """A browser with a new profile. Each `browser.new_page(viewport=PHONE)` has cookies of its own."""
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program, headless=True, args=list(FLAGS), chromium_sandbox=os.geteuid() != 0
        )
        try:
            yield browser
        finally:
            browser.close()


def overflowing(page: Page) -> list[str]:
    """The page and each of its cards, if what it holds is wider than it is."""
    too_wide = "all => all.filter(e => e.scrollWidth > e.clientWidth).map(e => `${e.tagName} ${e.id}`)"
    return page.locator("html, header, section, .tile, .warnings").evaluate_all(too_wide)
