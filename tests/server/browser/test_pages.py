"""The overview and its ways in, in Chromium, behind a proxy that strips a prefix and says nothing of it."""

import pytest
from fastapi import FastAPI, Request, Response
from playwright.sync_api import expect

from quantab_platform import Platform
from quantab_platform.server import create_app
from tests.support.browser import follow
from tests.support.collector import call, running
from tests.support.monitored import Watched

LONG = "a/b?" + "very_long_key_" * 8


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The proxy's address for the pages, and a read key."""
    with Platform(f"sqlite:///{tmp_path_factory.mktemp('pages')}/quantab.db") as platform:
        Watched(platform, "checkout", description="One page, not three").feed(50, slowdown=3)
        platform.check("checkout")
        for key in (LONG, *(f"old-{number}" for number in range(7))):
            platform.experiments.create(key, {"a": 1, "b": 1}, ["checkout:p50"])
            if key != LONG:
                platform.experiments.stop(key)
        proxy = FastAPI()
        with running(create_app(platform)) as behind, running(proxy) as url:

            @proxy.get("/tools/ab/{path:path}")
            def forward(request: Request):
                path = request.scope["raw_path"].decode().removeprefix("/tools/ab")
                reply = call(behind, f"{path}?{request.url.query}", headers=dict(request.headers))
                return Response(reply.content, reply.status, dict(reply.headers))

            yield f"{url}/tools/ab/", platform.keys.create("reader", scope="read").secret


@pytest.fixture
def visit(browser, served):
    url, key = served
    errors = []

    def open_page(path="", password=key, **options):
        credentials = {"username": "anyone", "password": password}
        page = browser.new_context(http_credentials=credentials, **options).new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Security Policy" in message.text and errors.append(message.text))
        page.goto(url + path)
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert errors == []


def test_signing_in_and_every_way_on_hold_under_the_prefix(visit, served):
    url, _ = served
    refused = visit("experiments/checkout", password="mistyped")
    assert refused.inner_text("h1") == "That key does not open this page"
    follow(refused.locator("text=API reference"))
    assert f"curl '{url[:-1]}'/v1/events" in refused.inner_text("#example")

    page = visit("experiments/chekout")
    assert "checkout" in page.inner_text("main")
    follow(page.locator("text=All experiments"))
    assert (page.url, "checkout is still running" in page.inner_text("#now")) == (url, True)
    follow(page.get_by_role("link", name=LONG))
    assert LONG in page.inner_text("h1")
    follow(page.locator("a[href='../']"))
    assert page.url == url


def test_the_filter_asks_the_server_nothing_and_a_phone_needs_no_sideways_scroll(visit):
    page, asked = visit(viewport={"width": 390, "height": 800}), []
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.on("request", lambda request: asked.append(request))
    for words, keys in {"THREE breached": ["checkout"], "old-0": ["old-0"], "nothing-such": []}.items():
        page.fill("#filter", words)
        assert page.locator(".who a:visible").all_inner_texts() == keys
    assert asked == []
    page.reload()
    assert page.inner_text("#matches") == "Showing 0 of 9."


def test_in_print_nothing_is_cut_short_or_folded_away(visit):
    page = visit(viewport={"width": 720, "height": 1000})
    page.emulate_media(media="print")
    parts = page.locator(".who a, .what .brief, #now p, #running .unfolded, #jobs .entry")
    is_whole = "part => part.checkVisibility() && part.scrollWidth <= part.clientWidth + 1"
    assert set(parts.evaluate_all(f"parts => parts.map({is_whole})")) == {True}
    assert not page.is_visible("#filter")


def test_the_overview_is_whole_without_javascript(visit):
    page = visit(java_script_enabled=False)
    assert not page.is_visible("#filter")
    page.click("text=2 more experiments")
    expect(page.locator(".who a:visible")).to_have_count(9)
