"""A real Chromium for tests, driven by Playwright.

Import the `browser` fixture into a test module, and open a context of your own from it.
"""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.services import require

PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
# Keeps Chromium from calling home, so that a test sees only the requests of its page.
QUIET_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
expect.set_options(timeout=60_000)


def follow(link):
    """Click a link and wait for the whole of the next page. A click waits only for its beginning."""
    with link.page.expect_navigation():
        link.click()


def find_chromium():
    return next(filter(None, map(shutil.which, PROGRAMS)), None)


# Playwright holds an event loop in the main thread, which would break later tests that run their own.
@pytest.fixture(scope="module")
def browser():
    program = find_chromium()
    require(program, "Chromium")
    with sync_playwright() as playwright:
        # Visitors' browsers have the back-forward cache, which Playwright turns off.
        chromium = playwright.chromium.launch(
            executable_path=program, args=QUIET_FLAGS, ignore_default_args=["--disable-back-forward-cache"]
        )
        yield chromium
        chromium.close()
